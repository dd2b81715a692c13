#include "output.h"

#include <immintrin.h>
#include <string.h>

/* Lines that become columns are gathered in a band, which is transposed a tile at a time. */
enum { BAND = CACHE_LINE, TILE = 16 };

bool output_create(Arena *arena, Output *o, const Image *into, const Mapping *m)
{
    *o = (Output){.into = *into, .m = *m};
    if (m->is_transposed)
        return rows_create(arena, &o->band, m->x.count, BAND, m->planes) &&
               rows_create(arena, &o->turned, BAND, TILE, m->planes);
    return rows_create(arena, &o->band, m->x.count, 1, m->planes) &&
           rows_create(arena, &o->turned, m->x.count, 1, m->planes);
}

static int upright_place(Axis axis, int stored)
{
    return axis.is_reversed ? axis.count - 1 - stored : stored;
}

/* The upright columns of the band that has this line. Returns the first. */
static int band_columns(Axis y, int line, int *count)
{
    int first = line / BAND * BAND;
    *count = least(BAND, y.count - first);
    return y.is_reversed ? y.count - first - *count : first;
}

uint8_t *output_line(const Output *o, int plane)
{
    if (!o->m.is_transposed)
        return row_of(&o->band, 0, plane);
    int count, left = band_columns(o->m.y, o->lines_done, &count);
    return row_of(&o->band, upright_place(o->m.y, o->lines_done) - left, plane);
}

/* Sixteen pixels at a time. Returns how many it has written. */
static int interleave(const uint8_t *a, const uint8_t *b, const uint8_t *c, int count, uint8_t *out)
{
    /* Byte i of the 48 comes from pixel i / 3. Each plane is spread so that the three vectors can
     * be blended from the same three. */
    const __m128i spread[3] = {
        _mm_setr_epi8(0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15, 10, 5),
        _mm_setr_epi8(5, 0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15, 10),
        _mm_setr_epi8(10, 5, 0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15),
    };
    const __m128i ones = _mm_setr_epi8(0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0);
    const __m128i twos = _mm_slli_si128(ones, 1);
    int x = 0;
    for (; x + 16 <= count; x += 16) {
        __m128i v[3] = {
            _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(a + x)), spread[0]),
            _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(b + x)), spread[1]),
            _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(c + x)), spread[2]),
        };
        for (int n = 0; n < 3; n++) {
            __m128i mixed =
                _mm_blendv_epi8(_mm_blendv_epi8(v[n], v[(n + 1) % 3], ones), v[(n + 2) % 3], twos);
            _mm_storeu_si128((__m128i *)(out + 3 * x) + n, mixed);
        }
    }
    return x;
}

/* The output is seldom in the cache, so the next row is fetched while it is being decoded. */
static void copy_row(uint8_t *to, const uint8_t *from, int length, ptrdiff_t stride)
{
    memcpy(to, from, (size_t)length);
    for (int x = 0; x < length; x += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)to + (uintptr_t)(stride + x)), 1);
}

/* `length` pixels of the upright row `y`, from `x` on. The planes of `row` are `apart`. */
static void write_pixels(const Output *o, const uint8_t *row, ptrdiff_t apart, int x, int y,
                         int length)
{
    const Image *into = &o->into;
    const ptrdiff_t step = into->pixel_stride, next = o->m.planes == 3 ? apart : 0;
    uint8_t *out = into->pixels + y * into->row_stride + x * step;
    int done = 0;
    if (into->channels == 3 && step == 3 && into->channel_stride == 1)
        done = interleave(row, row + next, row + 2 * next, length, out);
    else if (into->channels == 3 && step == 3 && into->channel_stride == -1)
        done = interleave(row + 2 * next, row + next, row, length, out - 2);
    for (int c = 0; c < into->channels; c++, row += next) {
        uint8_t *to = out + c * into->channel_stride;
        if (step == 1)
            copy_row(to, row, length, into->row_stride);
        else
            for (int i = done; i < length; i++)
                to[i * step] = row[i];
    }
}

static void reverse(const uint8_t *restrict from, ptrdiff_t length, uint8_t *restrict to)
{
    for (ptrdiff_t x = 0; x < length; x++)
        to[x] = from[length - 1 - x];
}

/* From 32 rows of 16 bytes to 16 rows of 32. Four perfect shuffles transpose each half. */
static void transpose_tile(const uint8_t *from, ptrdiff_t from_stride, uint8_t *to,
                           ptrdiff_t to_stride)
{
    __m256i v[2][TILE];
    for (int i = 0; i < TILE; i++)
        v[0][i] = _mm256_loadu2_m128i((const __m128i *)(from + (TILE + i) * from_stride),
                                      (const __m128i *)(from + i * from_stride));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++)
        for (int i = 0; i < TILE / 2; i++) {
            const __m256i *in = v[round % 2];
            v[1 - round % 2][2 * i] = _mm256_unpacklo_epi8(in[i], in[i + TILE / 2]);
            v[1 - round % 2][2 * i + 1] = _mm256_unpackhi_epi8(in[i], in[i + TILE / 2]);
        }
    for (int i = 0; i < TILE; i++)
        _mm256_storeu_si256((__m256i *)(to + i * to_stride), v[0][i]);
}

static void write_band(const Output *o, int line)
{
    const Rows *band = &o->band, *turned = &o->turned;
    int count, left = band_columns(o->m.y, line, &count);
    for (int x = 0; x < o->m.x.count; x += TILE) {
        for (int plane = 0; plane < o->m.planes; plane++)
            for (int n = 0; n < count; n += 2 * TILE)
                transpose_tile(row_of(band, n, plane) + x, band->row_stride,
                               row_of(turned, 0, plane) + n, turned->row_stride);
        for (int i = 0; i < least(TILE, o->m.x.count - x); i++)
            write_pixels(o, turned->memory + i * turned->row_stride, turned->plane_stride, left,
                         upright_place(o->m.x, x + i), count);
    }
}

void output_add_line(Output *o)
{
    const int line = o->lines_done++, length = o->m.x.count;
    if (o->m.is_transposed) {
        if (o->lines_done % BAND == 0 || o->lines_done == o->m.y.count)
            write_band(o, line);
        return;
    }
    const Rows *from = o->m.x.is_reversed ? &o->turned : &o->band;
    for (int plane = 0; o->m.x.is_reversed && plane < o->m.planes; plane++)
        reverse(row_of(&o->band, 0, plane), length, row_of(from, 0, plane));
    write_pixels(o, from->memory, from->plane_stride, 0, upright_place(o->m.y, line), length);
}
