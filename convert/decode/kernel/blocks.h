/* What both transforms do with two blocks side by side, held as eight vectors of 16-bit numbers. */
#pragma once

#include <immintrin.h>

#include "kernel.h"

/* For each place in a block's rows, its place in zigzag order. */
static const uint8_t ZIGZAG_PLACE[64] = {
    0,  1,  5,  6,  14, 15, 27, 28, 2,  4,  7,  13, 16, 26, 29, 42, 3,  8,  12, 17, 25, 30,
    41, 43, 9,  11, 18, 24, 31, 40, 44, 53, 10, 19, 23, 32, 39, 45, 52, 54, 20, 22, 33, 38,
    46, 51, 55, 60, 21, 34, 37, 47, 50, 56, 59, 61, 35, 36, 48, 49, 57, 58, 62, 63,
};

/* And the other way. */
static const uint8_t NATURAL_PLACE[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

enum { NO_PLACE = 64 };

/* The two bytes of a shuffle that take this place from that vector, if it lies there. */
INLINE short selector(int place, int vector)
{
    return (short)(place / 8 == vector ? place % 8 * 0x202 + 0x100 : 0x8080);
}

/* The numbers at eight places of each block. With constant places, this is a few shuffles. */
INLINE __m256i pick(const __m256i *v, int a, int b, int c, int d, int e, int f, int g, int h)
{
    const int used = 1 << a / 8 | 1 << b / 8 | 1 << c / 8 | 1 << d / 8 | 1 << e / 8 | 1 << f / 8 |
                     1 << g / 8 | 1 << h / 8;
    __m256i picked = _mm256_setzero_si256();
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        short s0 = selector(a, i), s1 = selector(b, i), s2 = selector(c, i), s3 = selector(d, i);
        short s4 = selector(e, i), s5 = selector(f, i), s6 = selector(g, i), s7 = selector(h, i);
        if (used >> i & 1)
            picked |= _mm256_shuffle_epi8(v[i], _mm256_setr_epi16(s0, s1, s2, s3, s4, s5, s6, s7,
                                                                  s0, s1, s2, s3, s4, s5, s6, s7));
    }
    return picked;
}

INLINE __m256i weighted(__m256i pairs, int16_t first, int16_t second)
{
    return _mm256_madd_epi16(
        pairs, _mm256_set1_epi32((int)((uint32_t)(uint16_t)second << 16 | (uint16_t)first)));
}

INLINE void transpose(__m256i *v)
{
    __m256i twos[8], fours[8];
    for (int i = 0; i < 4; i++) {
        twos[i] = _mm256_unpacklo_epi16(v[2 * i], v[2 * i + 1]);
        twos[4 + i] = _mm256_unpackhi_epi16(v[2 * i], v[2 * i + 1]);
    }
    for (int i = 0; i < 4; i++) {
        fours[i] = _mm256_unpacklo_epi32(twos[2 * i], twos[2 * i + 1]);
        fours[4 + i] = _mm256_unpackhi_epi32(twos[2 * i], twos[2 * i + 1]);
    }
    for (int i = 0; i < 4; i++) {
        int from = i % 2 * 4 + i / 2 * 2;
        v[2 * i] = _mm256_unpacklo_epi64(fours[from], fours[from + 1]);
        v[2 * i + 1] = _mm256_unpackhi_epi64(fours[from], fours[from + 1]);
    }
}
