#include "huffman.h"

enum { FIRST_RESTART = 0xD0 };

bool set_codes(Codes *codes, const uint8_t *table, bool is_dc)
{
    int code = 0, place = 0;
    for (int length = 1; length <= 16; length++, code *= 2) {
        codes->offset[length - 1] = place - code;
        code += table[length - 1];
        place += table[length - 1];
        if (code >= 1 << length) /* No code may be all ones. */
            return false;
        codes->limit[length - 1] = (uint16_t)(code << (16 - length));
    }
    memcpy(codes->counts, table, 16);
    memcpy(codes->symbols, table + 16, (size_t)place);
    for (int i = 0; is_dc && i < place; i++)
        if (codes->symbols[i] > 15)
            return false;
    return true;
}

bool has_codes(const Codes *codes, const uint8_t *table)
{
    size_t symbols = 0;
    for (int i = 0; i < 16; i++)
        symbols += table[i];
    return !memcmp(codes->counts, table, 16) && !memcmp(codes->symbols, table + 16, symbols);
}

/* Copies up to the next marker, without the zero that follows each 0xFF. Returns it, or NULL. */
static const uint8_t *copy_interval(const uint8_t *from, const uint8_t *end, uint8_t **next)
{
    for (uint8_t *to = *next;; from += 2, *to++ = 0xFF) {
        /* A branch, so that the next load need not wait for this one, which may miss the cache. */
        for (; end - from >= 32; from += 32, to += 32) {
            __m256i bytes = _mm256_loadu_si256((const __m256i *)from);
            _mm256_storeu_si256((__m256i *)to, bytes);
            int marks = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(-1)));
            if (marks) {
                from += __builtin_ctz((unsigned)marks);
                to += __builtin_ctz((unsigned)marks);
                break;
            }
        }
        while (from < end && *from != 0xFF)
            *to++ = *from++;
        if (end - from < 2)
            return NULL;
        if (from[1]) {
            *next = to;
            return from;
        }
    }
}

bool unstuff(Arena *arena, const uint8_t *from, const uint8_t *end, int mcus, int restart_interval,
             Stream *stream)
{
    size_t size = (size_t)(end - from);
    size_t restarts = restart_interval ? (size_t)((mcus - 1) / restart_interval) : 0;
    if (restarts > size / 2)
        return false;
    uint64_t *markers =
        allocate(arena, restarts * (sizeof *markers + MARKER_BITS / 8) + size + STREAM_PADDING);
    if (!markers)
        return false;
    uint8_t *start = (uint8_t *)(markers + restarts), *to = start;
    for (size_t n = 0; n < restarts; n++, from += 2, to += MARKER_BITS / 8) {
        if (!(from = copy_interval(from, end, &to)) || from[1] != FIRST_RESTART + n % 8)
            return false;
        markers[n] = (uintptr_t)to * 8;
        memset(to, 0xFF, MARKER_BITS / 8);
    }
    if (!(from = copy_interval(from, end, &to)))
        return false;
    memset(to, 0, STREAM_PADDING);
    *stream = (Stream){(uintptr_t)start * 8, (uintptr_t)to * 8, markers, restarts, from};
    return true;
}
