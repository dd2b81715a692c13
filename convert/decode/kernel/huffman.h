/* What both kinds of scan need: their Huffman codes, and their bits (T.81, annexes C and F.2.2). */
#pragma once

#include <immintrin.h>
#include <string.h>

#include "arena.h"
#include "kernel.h"

/* What 8-bit samples can give. The inverse DCT relies on these limits. */
enum { MOST_DC_BITS = 11, MOST_AC_BITS = 10, DC_RANGE = 1 << MOST_DC_BITS };
enum { END_OF_BLOCK = 0x00, SIXTEEN_ZEROS = 0xF0 };

typedef struct {
    uint16_t limit[16]; /* For each length, the first code that is longer, aligned to the left. */
    int32_t offset[16]; /* From a code of that length to its symbol's place. */
    uint8_t counts[16], symbols[256];
} Codes;

/* From a table as the file has it. False if libjpeg-turbo refuses that. */
bool set_codes(Codes *codes, const uint8_t *table, bool is_dc);
bool has_codes(const Codes *codes, const uint8_t *table);

/* The symbol whose code is at the top of `bits`, or -1. */
INLINE int find_symbol(const Codes *codes, uint64_t bits, int *length)
{
    __m256i start = _mm256_set1_epi16((short)(bits >> 48));
    __m256i limits = _mm256_loadu_si256((const __m256i *)codes->limit);
    __m256i passed = _mm256_cmpeq_epi16(_mm256_max_epu16(start, limits), start);
    int shorter = __builtin_popcount((unsigned)_mm256_movemask_epi8(passed)) / 2;
    *length = shorter + 1;
    if (shorter == 16)
        return -1;
    return codes->symbols[(int)(bits >> (63 - shorter)) + codes->offset[shorter]];
}

/* The number that `size` bits stand for. If the first is 0, it is negative. */
INLINE int extended(int bits, int size)
{
    int all = (1 << size) - 1;
    return bits - (all & (2 * bits - all) >> 31);
}

enum {
    /* So many ones stand for a restart marker. No code is all ones, and no symbol that begins
     * before them takes more than 26, so a decoder cannot get past them unawares. */
    MARKER_BITS = 48,
    STREAM_PADDING = 512, /* The zero bytes after a stream, for a decoder that overruns it. */
};

/* A scan's data without its stuffed zeros. A position is eight times an address, plus the bit. */
typedef struct {
    uint64_t start, end;
    uint64_t *markers; /* The position of each restart marker. */
    size_t restarts;
    const uint8_t *next_marker; /* In the file: the one that ends the scan. */
} Stream;

/* For a scan of so many MCUs. False if its restart markers are not the ones due, if no other marker
 * follows them before `end`, or if memory runs out. */
bool unstuff(Arena *arena, const uint8_t *from, const uint8_t *end, int mcus, int restart_interval,
             Stream *stream);

INLINE const uint8_t *byte_at(uint64_t position)
{
    return (const uint8_t *)(uintptr_t)(position / 8);
}

INLINE uint64_t big_endian_word(const uint8_t *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return __builtin_bswap64(word);
}
