#include "antialias.h"

#include <string.h>

#include "vector.h"

enum { WIDE_TAPS = 16, LARGEST_SHIFT = 21 };

/* Along one axis. Each result is a weighted sum of `taps` stored samples, from its `first` on. */
typedef struct {
    int taps, shift; /* The weights have `shift` bits of fraction. */
    int *first;
    int16_t *weights;
} Filter;

struct Antialias {
    Output *output;
    const Rows *input;
    Filter along, between;
    /* Unless the axis is sparse, for each vector of results along a row: the places of the first
     * two samples of each, and then the weights of each two. */
    Vector *groups;
    /* What the first pass gives: a row, or for an image on its side, those under the filter. */
    Rows halfway;
    const uint8_t **window; /* The rows under the filter. */
};

typedef struct {
    double scale, radius, inverse;
} Triangle;

static inline double centre_of(Triangle t, int result) { return (result + 0.5) * t.scale - 0.5; }

static inline double height_at(Triangle t, double centre, int sample)
{
    double height = 1 - __builtin_fabs((sample - centre) * t.inverse);
    return height > 0 ? height : 0;
}

/* Sets what each result's heights add up to, and returns the shift with which the largest weight
 * just fits in 16 bits. */
static int set_sums(Triangle t, Axis axis, double *sums)
{
    double largest = 0;
    for (int i = 0; i < axis.count; i++) {
        double centre = centre_of(t, i), sum = 0, highest = 0;
        int end = least((int)(centre + t.radius) + 2, axis.length);
        for (int sample = most((int)(centre - t.radius), 0); sample < end; sample++) {
            double height = height_at(t, centre, sample);
            highest = height > highest ? height : highest;
            sum += height;
        }
        sums[i] = sum;
        largest = highest / sum > largest ? highest / sum : largest;
    }
    int shift = 0;
    while (shift < LARGEST_SHIFT && (int)(largest * (2 << shift) + 0.5) <= INT16_MAX)
        shift++;
    return shift;
}

/* The taps are a multiple of `unit`, and the results are padded to `padded` with zero weights. */
static bool set_filter(Arena *arena, Filter *f, Axis axis, int unit, int padded)
{
    const double scale = (double)axis.length / axis.count, radius = scale > 1 ? scale : 1;
    const Triangle t = {scale, radius, 1 / radius};
    const int taps = round_up(least((int)__builtin_ceil(2 * radius), axis.length), unit);
    const size_t weight_bytes = (size_t)padded * (size_t)taps * sizeof *f->weights;
    double *sums = allocate(arena, (size_t)axis.count * sizeof *sums);
    *f = (Filter){taps, 0, allocate(arena, (size_t)padded * sizeof *f->first),
                  allocate(arena, weight_bytes)};
    if (!sums || !f->first || !f->weights)
        return false;
    f->shift = set_sums(t, axis, sums);
    memset(f->weights, 0, weight_bytes);
    const double one = 1 << f->shift;
    for (int i = 0; i < axis.count; i++) {
        const int upright = axis.is_reversed ? axis.count - 1 - i : i;
        const double centre = centre_of(t, upright);
        int first = centre < radius ? 0 : (int)(centre - radius) + 1;
        first = axis.is_reversed ? axis.length - first - taps : first;
        f->first[i] = first = most(least(first, axis.length - taps), 0);
        int16_t *weights = f->weights + (ptrdiff_t)i * taps;
        for (int k = 0; k < least(taps, axis.length); k++) {
            int sample = axis.is_reversed ? axis.length - 1 - (first + k) : first + k;
            weights[k] = (int16_t)(height_at(t, centre, sample) / sums[upright] * one + 0.5);
        }
    }
    for (int i = axis.count; i < padded; i++)
        f->first[i] = f->first[i - 1];
    return true;
}

static Vector *groups_of(Arena *arena, const Filter *f, int padded)
{
    const ptrdiff_t pairs = f->taps / 2;
    Vector *groups = allocate(arena, (size_t)(padded / INTS * (1 + pairs)) * sizeof *groups);
    for (int i = 0; groups && i < padded; i++) {
        uint8_t *own = (uint8_t *)(groups + i / INTS * (1 + pairs)) + i % INTS * 4;
        uint32_t places =
            0x80018000 + (uint32_t)(f->first[i] - f->first[i / WINDOW * WINDOW]) * 0x10001;
        memcpy(own, &places, 4);
        for (ptrdiff_t k = 0; k < pairs; k++)
            memcpy(own + (1 + k) * BYTES, f->weights + 2 * (i * pairs + k), 4);
    }
    return groups;
}

Antialias *antialias_create(Arena *arena, Output *output, Rows *input)
{
    const Mapping m = output->m;
    const int padded = round_up(m.x.count, BYTES);
    Antialias *a = allocate(arena, sizeof *a);
    if (!a)
        return NULL;
    *a = (Antialias){.output = output, .input = input};
    const bool is_dense = !is_sparse(m.x.length, m.x.count);
    if (!set_filter(arena, &a->along, m.x, is_dense ? 2 : WIDE_TAPS, padded) ||
        !set_filter(arena, &a->between, m.y, 2, m.y.count) ||
        (is_dense && !(a->groups = groups_of(arena, &a->along, padded))))
        return NULL;
    const int taps = a->between.taps;
    bool has_memory = m.is_transposed ? rows_create(arena, input, m.x.length, 1, m.planes) &&
                                            rows_create(arena, &a->halfway, padded, taps, m.planes)
                                      : rows_create(arena, input, m.x.length, taps, m.planes) &&
                                            rows_create(arena, &a->halfway, m.x.length, 1, 1);
    a->window = allocate(arena, (size_t)taps * sizeof *a->window);
    return has_memory && a->window ? a : NULL;
}

INLINE Vector to_bytes(const Vector *sums, int shift)
{
    Vector v[4];
    for (int n = 0; n < 4; n++)
        v[n] = V(srav_epi32)(sums[n], V(set1_epi32)(shift));
    return V(packus_epi16)(V(packs_epi32)(v[0], v[1]), V(packs_epi32)(v[2], v[3]));
}

INLINE void blend_rows(const uint8_t *const *rows, ptrdiff_t offset, const int16_t *weights,
                       const int taps, int shift, int length, uint8_t *out)
{
    const Vector half = V(set1_epi32)(1 << (shift - 1)), zero = zeros();
    for (ptrdiff_t x = 0; x < length; x += BYTES) {
        Vector sums[4] = {half, half, half, half};
        for (int k = 0; k < taps; k += 2) {
            Vector both = V(broadcastd_epi32)(_mm_loadu_si32(weights + k));
            Vector upper = load(rows[k] + offset + x), lower = load(rows[k + 1] + offset + x);
            Vector left = V(unpacklo_epi8)(upper, lower);
            Vector right = V(unpackhi_epi8)(upper, lower);
            sums[0] = add_products(sums[0], V(unpacklo_epi8)(left, zero), both);
            sums[1] = add_products(sums[1], V(unpackhi_epi8)(left, zero), both);
            sums[2] = add_products(sums[2], V(unpacklo_epi8)(right, zero), both);
            sums[3] = add_products(sums[3], V(unpackhi_epi8)(right, zero), both);
        }
        store(out + x, to_bytes(sums, shift));
    }
}

/* One plane of the next line, from the window. The usual number of taps has its own copy. */
static void filter_between(const Antialias *a, ptrdiff_t offset, int length, uint8_t *out)
{
    const Filter *f = &a->between;
    const int16_t *weights = f->weights + (ptrdiff_t)a->output->lines_done * f->taps;
    if (f->taps == 4)
        blend_rows(a->window, offset, weights, 4, f->shift, length, out);
    else
        blend_rows(a->window, offset, weights, f->taps, f->shift, length, out);
}

/* Sums that share their loads. With four taps, one load has all their samples. */
INLINE Vector dense_sums(Vector sums, const uint8_t *row, const int *first, const Vector *group,
                         int taps)
{
    int32_t windows[INTS / WINDOW];
    for (int n = 0; n < INTS / WINDOW; n++)
        windows[n] = first[n * WINDOW];
    for (int k = 0; k < taps; k += 2) {
        int skipped = taps == 4 ? 0 : k;
        Vector places = V(add_epi16)(group[0], V(set1_epi16)((short)(k - skipped)));
        sums = add_products(sums, gather(row + skipped, windows, places), group[1 + k / 2]);
    }
    return sums;
}

/* Eight sums, each with loads of its own. */
INLINE __m256i eight_sums(const uint8_t *row, const int *first, const int16_t *weights,
                          ptrdiff_t taps)
{
    __m256i v[8] = {0};
    for (int k = 0; k < taps; k += WIDE_TAPS)
        for (int i = 0; i < 8; i++) {
            __m128i bytes = _mm_loadu_si128((const __m128i *)(row + first[i] + k));
            __m256i own = _mm256_loadu_si256((const __m256i *)(weights + i * taps + k));
            v[i] = _mm256_add_epi32(v[i], _mm256_madd_epi16(_mm256_cvtepu8_epi16(bytes), own));
        }
    __m256i low = _mm256_hadd_epi32(_mm256_hadd_epi32(v[0], v[1]), _mm256_hadd_epi32(v[2], v[3]));
    __m256i high = _mm256_hadd_epi32(_mm256_hadd_epi32(v[4], v[5]), _mm256_hadd_epi32(v[6], v[7]));
    return _mm256_add_epi32(_mm256_permute2x128_si256(low, high, 0x21),
                            _mm256_blend_epi32(low, high, 0xF0));
}

INLINE Vector sparse_sums(Vector sums, const uint8_t *row, const int *first, const int16_t *weights,
                          ptrdiff_t taps)
{
    __m256i parts[INTS / 8];
    for (int n = 0; n < INTS / 8; n++)
        parts[n] = eight_sums(row, first + 8 * n, weights + 8 * n * taps, taps);
    return V(add_epi32)(sums, joined(parts));
}

INLINE void narrow(const Antialias *a, const uint8_t *row, const int taps, const bool is_dense,
                   uint8_t *out)
{
    const Filter f = a->along;
    const Vector half = V(set1_epi32)(1 << (f.shift - 1)), *groups = a->groups;
    for (ptrdiff_t x = 0, count = a->output->m.x.count; x < count; x += BYTES) {
        Vector sums[4];
#pragma GCC unroll 4
        for (int n = 0; n < 4; n++) {
            const ptrdiff_t group = x / INTS + n, i = group * INTS;
            sums[n] =
                is_dense ? dense_sums(half, row, f.first + i, groups + group * (1 + taps / 2), taps)
                         : sparse_sums(half, row, f.first + i, f.weights + i * taps, taps);
        }
        store(out + x, four_in_order(to_bytes(sums, f.shift)));
    }
}

static void filter_along(const Antialias *a, const uint8_t *row, uint8_t *out)
{
    const int taps = a->along.taps;
    if (a->groups && taps == 4)
        narrow(a, row, 4, true, out);
    else if (a->groups)
        narrow(a, row, taps, true, out);
    else if (taps == WIDE_TAPS)
        narrow(a, row, WIDE_TAPS, false, out);
    else
        narrow(a, row, taps, false, out);
}

void antialias_take(Antialias *a, int y)
{
    Output *o = a->output;
    const Mapping *m = &o->m;
    const Filter *f = &a->between;
    const Rows *held = m->is_transposed ? &a->halfway : a->input;
    for (int c = 0; m->is_transposed && c < m->planes; c++)
        filter_along(a, row_of(a->input, y, c), row_of(held, y, c));
    while (o->lines_done < m->y.count &&
           least(f->first[o->lines_done] + f->taps, m->y.length) <= y + 1) {
        for (int k = 0; k < f->taps; k++)
            a->window[k] = row_of(held, f->first[o->lines_done] + k, 0);
        for (int c = 0; c < m->planes; c++) {
            if (m->is_transposed) {
                filter_between(a, c * held->plane_stride, m->x.count, output_line(o, c));
                continue;
            }
            filter_between(a, c * held->plane_stride, m->x.length, a->halfway.memory);
            filter_along(a, a->halfway.memory, output_line(o, c));
        }
        output_add_line(o);
    }
}
