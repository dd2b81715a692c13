#include "resize.h"

#include <string.h>

#include "antialias.h"
#include "linear.h"

/* It has at most one filter. With none, the rows go straight to the output. */
struct Resizer {
    Output output;
    Rows input;
    Linear *linear;
    Antialias *antialias;
};

/* From the upright image's part of an axis of `side` samples. False if it lies outside. */
static bool set_axis(Axis *axis, int start, int length, int count, int side, bool is_reversed)
{
    if (start < 0 || length < 1 || length > side - start || count < 1)
        return false;
    *axis = (Axis){is_reversed ? side - start - length : start, length, count, is_reversed};
    return true;
}

Resizer *resizer_create(Arena *arena, const Request *q, int width, int height, int planes)
{
    const int turn = q->orientation;
    const bool transposed = turn >= 5;
    const bool mirrored = turn == 2 || turn == 3 || turn == 6 || turn == 7;
    const bool upside_down = turn == 3 || turn == 4 || turn == 7 || turn == 8;
    Mapping m = {.is_transposed = transposed, .planes = planes};
    if (!set_axis(transposed ? &m.y : &m.x, q->left, q->width, q->into.width,
                  transposed ? height : width, mirrored) ||
        !set_axis(transposed ? &m.x : &m.y, q->top, q->height, q->into.height,
                  transposed ? width : height, upside_down))
        return NULL;
    Resizer *r = allocate(arena, sizeof *r);
    if (!r || !output_create(arena, &r->output, &q->into, &m))
        return NULL;
    r->linear = NULL;
    r->antialias = NULL;
    if (m.x.length == m.x.count && m.y.length == m.y.count)
        return r;
    if (q->antialias)
        r->antialias = antialias_create(arena, &r->output, &r->input);
    else
        r->linear = linear_create(arena, &r->output, &r->input);
    return r->antialias || r->linear ? r : NULL;
}

Mapping resizer_mapping(const Resizer *r) { return r->output.m; }

bool resizer_wants(const Resizer *r, int y, uint8_t *planes[3])
{
    if (r->linear && !linear_wants(r->linear, y))
        return false;
    for (int c = 0; c < r->output.m.planes; c++)
        planes[c] =
            r->linear || r->antialias ? row_of(&r->input, y, c) : output_line(&r->output, c);
    return true;
}

void resizer_take(Resizer *r, int y)
{
    if (r->linear)
        linear_take(r->linear, y);
    else if (r->antialias)
        antialias_take(r->antialias, y);
    else
        output_add_line(&r->output);
}

/* The compiler makes vector code of this. */
static void deinterleave(const uint8_t *restrict from, ptrdiff_t length, uint8_t *restrict blue,
                         uint8_t *restrict green, uint8_t *restrict red)
{
    for (ptrdiff_t x = 0; x < length; x++) {
        blue[x] = from[3 * x];
        green[x] = from[3 * x + 1];
        red[x] = from[3 * x + 2];
    }
}

static void copy_samples(const uint8_t *from, ptrdiff_t step, int length, uint8_t *to)
{
    if (step == 1)
        memcpy(to, from, (size_t)length);
    else
        for (int x = 0; x < length; x++)
            to[x] = from[x * step];
}

void resizer_take_image(Resizer *r, const Image *image)
{
    const Mapping m = r->output.m;
    const ptrdiff_t step = image->pixel_stride;
    for (int y = 0; y < m.y.length; y++) {
        const uint8_t *row = image->pixels + (m.y.start + y) * image->row_stride + m.x.start * step;
        uint8_t *planes[3];
        if (!resizer_wants(r, y, planes))
            continue;
        if (m.planes == 3 && step == 3 && image->channel_stride == 1)
            deinterleave(row, m.x.length, planes[0], planes[1], planes[2]);
        else
            for (int c = 0; c < m.planes; c++)
                copy_samples(row + c * image->channel_stride, step, m.x.length, planes[c]);
        resizer_take(r, y);
    }
}
