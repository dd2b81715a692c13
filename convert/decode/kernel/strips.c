#include "strips.h"

#include <string.h>

#include "colour.h"
#include "idct.h"
#include "resize.h"

enum { CHROMA_REACH = 2 }; /* A pixel's colour may depend on blocks so many pixels away. */

typedef struct {
    int first, end;
} Range;

struct Strips {
    Quantization quantization[3];
    const Header *h;
    Resizer *resizer;
    Mapping m;
    int side[3];                                /* The samples across each component's blocks. */
    int chroma_width, height;                   /* Once reduced. */
    bool doubles_across, doubles_down, filters; /* How chroma is brought to the size of luma. */
    Range columns, rows;                        /* The MCUs that the request needs. */
    int column, row;                            /* Of the next MCU. */
    int rows_done;                              /* Of the pixels that it needs. */
    Rows samples[3], chroma, sums;
};

static Range mcus_for(Axis axis, int mcu_side)
{
    return (Range){most(axis.start - CHROMA_REACH, 0) / mcu_side,
                   divide_up(axis.start + axis.length + CHROMA_REACH, mcu_side)};
}

Strips *strips_create(Arena *arena, const Header *h, const Request *request)
{
    const int reduction = request->reduction, side = 8 / reduction;
    /* In an image within one block, several scales give the same size, and simplejpeg chooses. */
    if (reduction > 1 && h->width < 8 && h->height < 8)
        return NULL;
    const int width = divide_up(h->width, reduction), height = divide_up(h->height, reduction);
    const int planes = least(request->into.channels, h->components);
    Strips *s = allocate(arena, sizeof *s);
    if (!s || !(s->resizer = resizer_create(arena, request, width, height, planes)))
        return NULL;
    s->h = h;
    s->m = resizer_mapping(s->resizer);
    s->chroma_width = divide_up(width, 2);
    s->height = height;
    /* As in libjpeg-turbo: 4:2:0 chroma is reduced less, which saves doubling it, and there is no
     * filter for the shortest rows or the smallest scale. */
    const bool reduces_less = h->down == 2 && reduction > 1;
    s->doubles_across = h->across == 2 && !reduces_less;
    s->doubles_down = h->down == 2 && !reduces_less;
    s->filters = s->chroma_width > 2 && side > 1;
    s->columns = mcus_for(s->m.x, side * h->across);
    s->rows = mcus_for(s->m.y, side * h->down);
    s->column = s->row = s->rows_done = 0;
    const int length = mcus_across(h) * side * h->across;
    for (int c = 0; c < planes; c++) {
        s->side[c] = c && reduces_less ? 2 * side : side;
        set_quantization(&s->quantization[c], h->quantization[h->component[c].quantization]);
        int held = s->side[c] * (c ? 1 : h->down) * (s->doubles_down ? 2 : 1);
        if (!rows_create(arena, &s->samples[c], length, held, 1))
            return NULL;
    }
    bool has_memory =
        rows_create(arena, &s->chroma, length, 1, 2) && rows_create(arena, &s->sums, length, 1, 1);
    return has_memory ? s : NULL;
}

/* From the first pixel that the request needs. */
static const uint8_t *chroma_row(Strips *s, int c, int y)
{
    const Axis x = s->m.x;
    if (!s->doubles_across)
        return row_of(&s->samples[c], y, 0) + x.start;
    int first = most(x.start / 2 - 1, 0);
    int count = least((x.start + x.length - 1) / 2 + 2, s->chroma_width) - first;
    const uint8_t *near = row_of(&s->samples[c], s->doubles_down ? y / 2 : y, 0) + first;
    const uint8_t *far = NULL;
    if (s->doubles_down) {
        int other = least(most(y % 2 ? y / 2 + 1 : y / 2 - 1, 0), (s->height - 1) / 2);
        far = row_of(&s->samples[c], other, 0) + first;
    }
    uint8_t *doubled = row_of(&s->chroma, 0, c - 1);
    if (s->filters)
        upsample(near, far, count, (int16_t *)s->sums.memory, doubled);
    else
        repeat_samples(near, count, doubled);
    return doubled + x.start - 2 * first;
}

/* After each strip. Its last row waits for the next one, if it needs that one's chroma. */
static void finish_rows(Strips *s)
{
    const Header *h = s->h;
    const Axis x = s->m.x, y = s->m.y;
    int ready = s->row < mcus_down(h) ? s->row * s->side[0] * h->down - s->doubles_down : s->height;
    for (; s->rows_done < least(ready - y.start, y.length); s->rows_done++) {
        uint8_t *planes[3];
        if (!resizer_wants(s->resizer, s->rows_done, planes))
            continue;
        int row = y.start + s->rows_done;
        const uint8_t *luma = row_of(&s->samples[0], row, 0) + x.start;
        if (s->m.planes == 3)
            to_bgr(luma, chroma_row(s, 1, row), chroma_row(s, 2, row), x.length, planes);
        else
            memcpy(planes[0], luma, (size_t)x.length);
        resizer_take(s->resizer, s->rows_done);
    }
}

/* Some MCUs of the current row, from this column on. */
static bool transform(Strips *s, int16_t *blocks, int column, int mcus)
{
    const Header *h = s->h;
    const ptrdiff_t period = 64 * mcu_blocks(h);
    bool valid = true;
    for (int c = 0; c < s->m.planes; c++) {
        const int across = c ? 1 : h->across, down = c ? 1 : h->down, side = s->side[c];
        for (int line = 0; line < down; line++) {
            int16_t *first = blocks + 64 * (first_block(h, c) + line * across);
            Blocks run = across == 2 ? (Blocks){first, 2 * mcus, 64, period}
                                     : (Blocks){first, mcus, period, 2 * period};
            uint8_t *to = row_of(&s->samples[c], (s->row * down + line) * side, 0);
            valid &= inverse_dct(run, &s->quantization[c], side, to + column * across * side,
                                 s->samples[c].row_stride);
        }
    }
    return valid;
}

bool strips_add(Strips *s, int16_t *blocks, int mcus)
{
    const Header *h = s->h;
    const int period = 64 * mcu_blocks(h), across = mcus_across(h);
    for (int count; mcus; mcus -= count, blocks += count * period) {
        const int column = s->column;
        const int edge = column < s->columns.first ? s->columns.first
                         : column < s->columns.end ? least(s->columns.end, across)
                                                   : across;
        const bool is_needed = column >= s->columns.first && column < s->columns.end &&
                               s->row >= s->rows.first && s->row < s->rows.end;
        count = least(mcus, edge - column);
        if (is_needed && !transform(s, blocks, column, count))
            return false;
        if (!is_needed || s->m.planes < h->components)
            memset(blocks, 0, (size_t)(count * period) * sizeof *blocks);
        if ((s->column += count) == across) {
            s->column = 0;
            s->row++;
            finish_rows(s);
        }
    }
    return true;
}
