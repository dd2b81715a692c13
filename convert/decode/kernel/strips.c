#include "strips.h"

#include "cache.h"
#include "colour.h"
#include "entropy.h"
#include "idct.h"
#include "resize.h"

enum {
    PAIR_PATTERNS = 6
}; /* After twelve blocks, every kind of MCU and the pairs start together. */
enum { STRIP_ROWS = 32, SPARE_ROWS = 8, WORK_ROWS = 2 + 2 + 6 };

struct Strips {
    const Header *h;
    Resizer *resizer;
    int planes, rows_done;
    ptrdiff_t stride;
    _Alignas(CACHE_LINE) Quantization quantization[PAIR_PATTERNS];
    uint8_t *samples[3]; /* Two strips of each component, used in turn. */
    uint8_t *unused;     /* For the block that fills an odd chunk's last pair. */
    int16_t *sums;
    uint8_t *chroma[2], *bgr[2][3];
};

Strips *strips_create(const Header *h, const Request *request)
{
    /* An odd number of cache lines, so that the rows of a block do not evict one another. */
    ptrdiff_t stride =
        (divide_up(mcus_across(h) * 8 * h->across + ROW_SLACK, CACHE_LINE) | 1) * CACHE_LINE;
    Strips *s =
        allocate_lines(sizeof *s + (size_t)stride * (3 * STRIP_ROWS + SPARE_ROWS + WORK_ROWS));
    if (!s)
        return NULL;
    s->h = h;
    s->planes = request->channels == 1 ? 1 : h->components;
    s->rows_done = 0;
    s->stride = stride;
    uint8_t *memory = (uint8_t *)(s + 1);
    for (int c = 0; c < 3; c++, memory += STRIP_ROWS * stride)
        s->samples[c] = memory;
    s->unused = memory;
    s->sums = (int16_t *)(memory += SPARE_ROWS * stride);
    for (int n = 0; n < 2; n++) {
        s->chroma[n] = memory + (2 + n) * stride;
        for (int c = 0; c < 3; c++)
            s->bgr[n][c] = memory + (4 + 3 * n + c) * stride;
    }
    for (int block = 0; block < 2 * PAIR_PATTERNS; block++) {
        const Component *c = &h->component[component_of(h, block % mcu_blocks(h))];
        set_quantization(&s->quantization[block / 2], block % 2, h->quantization[c->quantization]);
    }
    if ((s->resizer = resizer_create(request, h->width, h->height, s->planes)))
        return s;
    free(s);
    return NULL;
}

void strips_destroy(Strips *s)
{
    if (s)
        free(s->resizer);
    free(s);
}

static uint8_t *row_of(const Strips *s, int component, int y)
{
    int held = component ? 16 : 16 * s->h->down;
    return s->samples[component] + (y & (held - 1)) * s->stride;
}

static const uint8_t *chroma_row(Strips *s, int component, int y)
{
    const Header *h = s->h;
    if (h->across == 1)
        return row_of(s, component, y);
    int near = y / h->down, far = y % 2 ? near + 1 : near - 1;
    if (far < 0 || far >= divide_up(h->height, 2))
        far = near;
    upsample(row_of(s, component, near), h->down == 2 ? row_of(s, component, far) : NULL,
             divide_up(h->width, 2), s->sums, s->chroma[component - 1]);
    return s->chroma[component - 1];
}

/* A strip's last row waits for the next strip, whose chroma it may need. */
static void finish_rows(Strips *s, int mcu_row)
{
    const Header *h = s->h;
    int end = mcu_row + 1 < mcus_down(h) ? (mcu_row + 1) * 8 * h->down - 1 : h->height;
    for (int y = s->rows_done; y < end; y++) {
        if (!resizer_wants(s->resizer, y))
            continue;
        uint8_t *gray[3] = {row_of(s, 0, y)};
        if (s->planes == 3)
            to_bgr(gray[0], chroma_row(s, 1, y), chroma_row(s, 2, y), h->width, s->bgr[y % 2]);
        resizer_take(s->resizer, y, s->planes == 3 ? s->bgr[y % 2] : gray);
    }
    s->rows_done = end;
}

bool strips_add(Strips *s, int16_t *coefficients, int row, int column, int count)
{
    const Header *h = s->h;
    uint8_t *places[CHUNK_BLOCKS + 1];
    int per_mcu = mcu_blocks(h), blocks = count * per_mcu;
    for (int block = 0; block < per_mcu; block++) {
        int c = component_of(h, block), width = c ? 8 : 8 * h->across;
        uint8_t *first =
            c ? row_of(s, c, 8 * row)
              : row_of(s, 0, 8 * (row * h->down + block / h->across)) + 8 * (block % h->across);
        for (int mcu = 0; mcu < count; mcu++)
            places[mcu * per_mcu + block] = first + (column + mcu) * width;
    }
    places[blocks] = s->unused;
    bool valid = true;
    const Quantization *q = s->quantization;
    for (uint8_t **pair = places; pair < places + blocks; pair += 2, coefficients += 128) {
        valid &= inverse_dct(coefficients, q, pair[0], pair[1], s->stride);
        if (++q == s->quantization + PAIR_PATTERNS)
            q = s->quantization;
    }
    if (valid && column + count == mcus_across(h))
        finish_rows(s, row);
    return valid;
}
