#include "linear.h"

#include <string.h>

#include "vector.h"

enum { WEIGHT_ONE = 2048 };

/* One result along an axis: the two stored places that it blends, in rising order. */
typedef struct {
    int32_t at[2];
    int16_t weight[2];
} Tap;

/* A vector of taps along a row. */
typedef struct {
    _Alignas(BYTES) uint16_t places[SHORTS];
    int16_t weights[SHORTS];
    int32_t windows[INTS / WINDOW];
} Group;

struct Linear {
    Output *output;
    const Rows *input;
    Tap *along, *lines;
    Group *groups;
    Rows packed;   /* Where the taps are sparse: only their samples, of two rows. */
    Rows narrowed; /* The last two rows, scaled along their length, in 16 bits. */
};

/* The float arithmetic is OpenCV's, as is that an edge changes the weights only across. */
static void set_taps(Tap *taps, Axis axis, bool is_across)
{
    const int last = axis.length - 1;
    const double scale = 1 / ((double)axis.count / axis.length);
    for (int i = 0; i < axis.count; i++) {
        float exact = (float)((i + 0.5) * scale - 0.5);
        int first = (int)exact - (exact < 0);
        float share = is_across && (first < 0 || first >= last) ? 0 : exact - (float)first;
        Tap *tap = &taps[axis.is_reversed ? axis.count - 1 - i : i];
        for (int n = 0; n < 2; n++) {
            int at = least(most(first + n, 0), last), which = n ^ axis.is_reversed;
            tap->at[which] = axis.is_reversed ? last - at : at;
            tap->weight[which] =
                (int16_t)_mm_cvtss_si32(_mm_set_ss((n ? share : 1 - share) * WEIGHT_ONE));
        }
    }
}

static void set_groups(Group *groups, const Tap *taps, Axis x, int padded)
{
    for (int i = 0; i < padded; i++) {
        Group *group = &groups[i / INTS];
        const int own = least(i, x.count - 1), in_group = i % INTS;
        for (int n = 0; n < 2; n++) {
            int at = is_sparse(x.length, x.count) ? 2 * own + n : taps[own].at[n];
            if (i % WINDOW == 0 && n == 0)
                group->windows[in_group / WINDOW] = at;
            group->places[2 * in_group + n] =
                (uint16_t)(0x8000 + at - group->windows[in_group / WINDOW]);
            group->weights[2 * in_group + n] = taps[own].weight[n];
        }
    }
}

Linear *linear_create(Arena *arena, Output *output, Rows *input)
{
    const Mapping m = output->m;
    const int padded = round_up(m.x.count, BYTES);
    Linear *l = allocate(arena, sizeof *l);
    Tap *taps = allocate(arena, ((size_t)m.x.count + (size_t)m.y.count) * sizeof *taps);
    Group *groups = allocate(arena, (size_t)(padded / INTS) * sizeof *groups);
    if (!l || !taps || !groups)
        return NULL;
    *l = (Linear){output, input, taps, taps + m.x.count, groups, {0}, {0}};
    set_taps(l->along, m.x, !m.is_transposed);
    set_taps(l->lines, m.y, m.is_transposed);
    set_groups(groups, l->along, m.x, padded);
    bool has_memory = rows_create(arena, input, m.x.length, m.is_transposed ? 2 : 1, m.planes) &&
                      rows_create(arena, &l->packed, 2 * padded, 2, m.planes) &&
                      rows_create(arena, &l->narrowed, 2 * padded, 2, m.planes);
    return has_memory ? l : NULL;
}

bool linear_wants(const Linear *l, int y)
{
    const int next = l->output->lines_done;
    return next < l->output->m.y.count && y >= l->lines[next].at[0];
}

/* A row's samples where the groups expect them. Sparse taps never lie at an edge, so the two
 * samples of each are neighbours. */
static const uint8_t *samples_of(const Linear *l, int y, int plane)
{
    const uint8_t *row = row_of(l->input, y, plane);
    const Axis x = l->output->m.x;
    if (!is_sparse(x.length, x.count))
        return row;
    const Tap *taps = l->along;
    uint8_t *packed = row_of(&l->packed, y, plane);
    for (ptrdiff_t i = 0; i < x.count; i++)
        memcpy(packed + 2 * i, row + taps[i].at[0], 2);
    return packed;
}

/* The two samples of each tap. */
INLINE Vector pairs_of(const Group *group, const uint8_t *row)
{
    return gather(row, group->windows, load(group->places));
}

/* OpenCV blends across the upright image first, and keeps seven bits of fraction. */
INLINE Vector blend_across(Vector pairs, Vector weights)
{
    return V(srai_epi32)(V(madd_epi16)(pairs, weights), 4);
}

/* Blending down leaves two. */
INLINE Vector rounded(Vector sums)
{
    return V(srai_epi16)(V(add_epi16)(sums, V(set1_epi16)(2)), 2);
}

/* All planes in one loop, as most of the loads are a group's own. The results stay in the order
 * that packing leaves, until two rows are blended. */
INLINE void narrow(const Linear *l, int y, const int planes)
{
    const uint8_t *rows[3];
    int16_t *out[3];
    for (int c = 0; c < planes; c++) {
        rows[c] = samples_of(l, y, c);
        out[c] = (int16_t *)row_of(&l->narrowed, y, c);
    }
    const Group *group = l->groups;
    for (int x = 0, count = l->output->m.x.count; x < count; x += SHORTS, group += 2) {
        Vector both[3];
        for (int c = 0; c < planes; c++)
            both[c] =
                V(packs_epi32)(blend_across(pairs_of(group, rows[c]), load(group[0].weights)),
                               blend_across(pairs_of(group + 1, rows[c]), load(group[1].weights)));
        for (int c = 0; c < planes; c++)
            store(out[c] + x, both[c]);
    }
}

static void blend_rows(const Linear *l, const Tap *line, int plane, uint8_t *out)
{
    const int16_t *first = (int16_t *)row_of(&l->narrowed, line->at[0], plane);
    const int16_t *second = (int16_t *)row_of(&l->narrowed, line->at[1], plane);
    const Vector of_first = V(set1_epi16)(line->weight[0]);
    const Vector of_second = V(set1_epi16)(line->weight[1]);
    for (int x = 0, count = l->output->m.x.count; x < count; x += BYTES) {
        Vector halves[2];
        for (int n = 0; n < 2; n++)
            halves[n] =
                rounded(V(add_epi16)(V(mulhi_epi16)(load(first + x + SHORTS * n), of_first),
                                     V(mulhi_epi16)(load(second + x + SHORTS * n), of_second)));
        Vector bytes = V(packus_epi16)(halves[0], halves[1]);
        store(out + x, four_in_order(bytes));
    }
}

/* Here, across the upright image is between two stored rows, and down is along them. */
static void blend_on_its_side(const Linear *l, const Tap *line, int plane, uint8_t *out)
{
    const uint8_t *first = samples_of(l, line->at[0], plane);
    const uint8_t *second = samples_of(l, line->at[1], plane);
    const Vector weights = factors(line->weight[0], line->weight[1]);
    const Group *group = l->groups;
    for (int x = 0, count = l->output->m.x.count; x < count; x += BYTES) {
        Vector terms[4];
        for (int n = 0; n < 4; n++, group++) {
            Vector a = pairs_of(group, first), b = pairs_of(group, second);
            Vector across = V(packs_epi32)(blend_across(V(unpacklo_epi16)(a, b), weights),
                                           blend_across(V(unpackhi_epi16)(a, b), weights));
            terms[n] = V(mulhi_epi16)(across, load(group->weights));
        }
        Vector bytes = V(packus_epi16)(rounded(sums_of_two(terms[0], terms[1])),
                                       rounded(sums_of_two(terms[2], terms[3])));
        store(out + x, four_in_order(bytes));
    }
}

void linear_take(Linear *l, int y)
{
    Output *o = l->output;
    if (!o->m.is_transposed && o->m.planes == 3)
        narrow(l, y, 3);
    else if (!o->m.is_transposed)
        narrow(l, y, 1);
    while (o->lines_done < o->m.y.count && l->lines[o->lines_done].at[1] <= y) {
        for (int c = 0; c < o->m.planes; c++)
            (o->m.is_transposed ? blend_on_its_side : blend_rows)(l, &l->lines[o->lines_done], c,
                                                                  output_line(o, c));
        output_add_line(o);
    }
}
