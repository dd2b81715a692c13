#include "resize.h"

#include <immintrin.h>
#include <string.h>

#include "cache.h"

enum { WEIGHT_ONE = 2048, GROUP = 8 };

/* One output position along an axis: the two stored positions that it blends. */
typedef struct {
    int32_t at[2];
    int16_t weight[2];
} Tap;

/* Eight taps along a row, where each four lie within 16 bytes. */
typedef struct {
    _Alignas(32) uint8_t shuffle[32];
    int16_t weights[16];
    int32_t start[2];
} Group;

/* A line is what two stored rows give: an output row, or a column if the image lies on its side. */
struct Resizer {
    Request request;
    int planes, line_count, line_length, lines_done;
    bool is_transposed, runs_backwards, is_copy, has_groups;
    Tap *lines, *along;
    Group *groups;
    const uint8_t *rows[2][3]; /* The last even and the last odd row. */
    int16_t *narrowed[2][3];   /* The same, scaled along their length. */
    uint8_t *line[3];
    _Alignas(CACHE_LINE) int16_t memory[];
};

/* The float arithmetic is OpenCV's, as is that an edge changes the weights only across. */
static void set_taps(Tap *taps, int count, int start, int length, int side, bool mirrored,
                     bool across)
{
    double scale = 1 / ((double)count / length);
    for (int i = 0; i < count; i++) {
        float exact = (float)((i + 0.5) * scale - 0.5);
        int first = (int)exact - (exact < 0);
        float share = across && (first < 0 || first >= length - 1) ? 0 : exact - (float)first;
        for (int n = 0; n < 2; n++) {
            int at = start + (first + n < 0 ? 0 : first + n < length ? first + n : length - 1);
            taps[i].at[n] = mirrored ? side - 1 - at : at;
            taps[i].weight[n] =
                (int16_t)_mm_cvtss_si32(_mm_set_ss((n ? share : 1 - share) * WEIGHT_ONE));
        }
    }
}

/* False if the taps lie too far apart. */
static bool set_groups(Group *groups, const Tap *taps, int count, int padded)
{
    for (int i = 0; i < padded; i++) {
        Group *group = &groups[i / GROUP];
        const Tap *tap = &taps[i < count ? i : count - 1];
        int in_group = i % GROUP;
        if (i % 4 == 0)
            group->start[in_group / 4] = tap->at[0];
        for (int n = 0; n < 2; n++) {
            int offset = tap->at[n] - group->start[in_group / 4];
            if (offset < 0 || offset > 15)
                return false;
            group->shuffle[4 * in_group + 2 * n] = (uint8_t)offset;
            group->shuffle[4 * in_group + 2 * n + 1] = 0x80; /* A zero. */
            group->weights[2 * in_group + n] = tap->weight[n];
        }
    }
    return true;
}

Resizer *resizer_create(const Request *q, int width, int height, int planes)
{
    int turn = q->orientation;
    bool transposed = turn >= 5;
    bool mirrored = turn == 2 || turn == 3 || turn == 6 || turn == 7;
    bool upside_down = turn == 3 || turn == 4 || turn == 7 || turn == 8;
    int upright_width = transposed ? height : width, upright_height = transposed ? width : height;
    if (q->width < 1 || q->height < 1 || q->source_left < 0 || q->source_top < 0 ||
        q->source_width < 1 || q->source_width > upright_width - q->source_left ||
        q->source_height < 1 || q->source_height > upright_height - q->source_top)
        return NULL;
    int length = transposed ? q->height : q->width, count = transposed ? q->width : q->height;
    size_t padded = ((size_t)length + 31) / 32 * 32, taps = (size_t)length + (size_t)count;
    Resizer *r = allocate_lines(sizeof *r + padded * (6 * sizeof(int16_t) + 3) +
                                taps * sizeof(Tap) + padded / GROUP * sizeof(Group));
    if (!r)
        return NULL;
    *r = (Resizer){.request = *q, .planes = planes, .line_count = count, .line_length = length};
    r->is_transposed = transposed;
    r->runs_backwards = transposed ? mirrored : upside_down;
    r->is_copy = turn == 1 && q->width == q->source_width && q->height == q->source_height;
    for (size_t c = 0; c < 3; c++) {
        r->narrowed[0][c] = r->memory + c * padded;
        r->narrowed[1][c] = r->memory + (3 + c) * padded;
        r->line[c] = (uint8_t *)(r->memory + 6 * padded) + c * padded;
    }
    r->groups = (Group *)(r->line[2] + padded);
    r->lines = (Tap *)(r->groups + padded / GROUP);
    r->along = r->lines + count;
    if (r->is_copy)
        return r;
    set_taps(transposed ? r->lines : r->along, q->width, q->source_left, q->source_width,
             upright_width, mirrored, true);
    set_taps(transposed ? r->along : r->lines, q->height, q->source_top, q->source_height,
             upright_height, upside_down, false);
    r->has_groups = !transposed && set_groups(r->groups, r->along, length, (int)padded);
    return r;
}

static int next_line(const Resizer *r)
{
    return r->runs_backwards ? r->line_count - 1 - r->lines_done : r->lines_done;
}

bool resizer_wants(const Resizer *r, int y)
{
    if (r->lines_done == r->line_count)
        return false;
    if (r->is_copy)
        return y >= r->request.source_top;
    const Tap *tap = &r->lines[next_line(r)];
    return y == tap->at[0] || y == tap->at[1];
}

static inline int blend_across(const Tap *tap, int first, int second)
{
    return (first * tap->weight[0] + second * tap->weight[1]) >> 4;
}

static inline uint8_t blend_down(const Tap *tap, int first, int second)
{
    return (uint8_t)(((first * tap->weight[0] >> 16) + (second * tap->weight[1] >> 16) + 2) >> 2);
}

static inline __m256i narrow_group(const Group *group, const uint8_t *row)
{
    __m128i low = _mm_loadu_si128((const __m128i *)(row + group->start[0]));
    __m128i high = _mm_loadu_si128((const __m128i *)(row + group->start[1]));
    __m256i bytes = _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
    __m256i pairs = _mm256_shuffle_epi8(bytes, _mm256_loadu_si256((const __m256i *)group->shuffle));
    return _mm256_srai_epi32(
        _mm256_madd_epi16(pairs, _mm256_loadu_si256((const __m256i *)group->weights)), 4);
}

static void narrow(const Resizer *r, const uint8_t *restrict row, int16_t *restrict out)
{
    const int length = r->line_length;
    if (!r->has_groups) {
        const Tap *tap = r->along;
        for (int x = 0; x < length; x++, tap++)
            out[x] = (int16_t)blend_across(tap, row[tap->at[0]], row[tap->at[1]]);
        return;
    }
    const Group *group = r->groups;
    for (int x = 0; x < length; x += 2 * GROUP, group += 2) {
        __m256i both = _mm256_packs_epi32(narrow_group(group, row), narrow_group(group + 1, row));
        _mm256_storeu_si256((__m256i *)(out + x), _mm256_permute4x64_epi64(both, 0xD8));
    }
}

static void blend_rows(const Tap *tap, const int16_t *first, const int16_t *second, int length,
                       uint8_t *out)
{
    const __m256i weights[2] = {_mm256_set1_epi16(tap->weight[0]),
                                _mm256_set1_epi16(tap->weight[1])};
    for (int x = 0; x < length; x += 32) {
        __m256i halves[2];
        for (int n = 0; n < 2; n++) {
            __m256i a = _mm256_mulhi_epi16(_mm256_loadu_si256((const __m256i *)(first + x) + n),
                                           weights[0]);
            __m256i b = _mm256_mulhi_epi16(_mm256_loadu_si256((const __m256i *)(second + x) + n),
                                           weights[1]);
            halves[n] = _mm256_srai_epi16(
                _mm256_add_epi16(_mm256_add_epi16(a, b), _mm256_set1_epi16(2)), 2);
        }
        __m256i bytes = _mm256_packus_epi16(halves[0], halves[1]);
        _mm256_storeu_si256((__m256i *)(out + x), _mm256_permute4x64_epi64(bytes, 0xD8));
    }
}

/* OpenCV rounds after blending across, and across the upright image is here between stored rows. */
static void blend_on_its_side(const Resizer *r, const Tap *line, int plane)
{
    const uint8_t *first = r->rows[line->at[0] % 2][plane],
                  *second = r->rows[line->at[1] % 2][plane];
    for (int i = 0; i < r->line_length; i++) {
        const int32_t *at = r->along[i].at;
        r->line[plane][i] =
            blend_down(&r->along[i], blend_across(line, first[at[0]], second[at[0]]),
                       blend_across(line, first[at[1]], second[at[1]]));
    }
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

static void write_line(Resizer *r, uint8_t *const planes[3], int start)
{
    const Request *q = &r->request;
    ptrdiff_t step = r->is_transposed ? q->row_stride : q->pixel_stride;
    uint8_t *out = q->pixels + next_line(r) * (r->is_transposed ? q->pixel_stride : q->row_stride);
    const uint8_t *from[3];
    int done = 0, length = r->line_length;
    for (int c = 0; c < 3; c++)
        from[c] = planes[c < r->planes ? c : 0] + start;
    if (q->channels == 3 && step == 3 && q->channel_stride == 1)
        done = interleave(from[0], from[1], from[2], length, out);
    else if (q->channels == 3 && step == 3 && q->channel_stride == -1)
        done = interleave(from[2], from[1], from[0], length, out - 2);
    for (int c = 0; c < q->channels; c++) {
        uint8_t *to = out + c * q->channel_stride;
        if (step == 1)
            copy_row(to, from[c], length, q->row_stride);
        else
            for (int x = done; x < length; x++)
                to[x * step] = from[c][x];
    }
    r->lines_done++;
}

void resizer_take(Resizer *r, int y, uint8_t *const planes[3])
{
    if (r->is_copy) {
        write_line(r, planes, r->request.source_left);
        return;
    }
    for (int c = 0; c < r->planes; c++) {
        r->rows[y % 2][c] = planes[c];
        if (!r->is_transposed)
            narrow(r, planes[c], r->narrowed[y % 2][c]);
    }
    while (r->lines_done < r->line_count) {
        const Tap *line = &r->lines[next_line(r)];
        if (line->at[0] > y || line->at[1] > y)
            return;
        for (int c = 0; c < r->planes; c++) {
            if (r->is_transposed)
                blend_on_its_side(r, line, c);
            else
                blend_rows(line, r->narrowed[line->at[0] % 2][c], r->narrowed[line->at[1] % 2][c],
                           r->line_length, r->line[c]);
        }
        write_line(r, r->line, 0);
    }
}
