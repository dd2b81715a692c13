/* What both transforms do with two blocks side by side, held as eight vectors of 16-bit rows. */
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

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
