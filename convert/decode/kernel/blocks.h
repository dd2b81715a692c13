/* What both transforms do with some blocks side by side: eight vectors of 16-bit numbers, in which
 * each block has a lane. */
#pragma once

#include "vector.h"

#ifdef __AVX512VBMI__

/* Four vectors' lanes, as a matrix. */
INLINE void transpose_lanes(Vector *v)
{
    Vector a = V(shuffle_i64x2)(v[0], v[1], 0x44), b = V(shuffle_i64x2)(v[0], v[1], 0xEE);
    Vector c = V(shuffle_i64x2)(v[2], v[3], 0x44), d = V(shuffle_i64x2)(v[2], v[3], 0xEE);
    v[0] = V(shuffle_i64x2)(a, c, 0x88);
    v[1] = V(shuffle_i64x2)(a, c, 0xDD);
    v[2] = V(shuffle_i64x2)(b, d, 0x88);
    v[3] = V(shuffle_i64x2)(b, d, 0xDD);
}

/* Takes the numbers of each block from the places that the constant `order` gives. */
INLINE void load_blocks(int16_t *const *blocks, const uint8_t *order, Vector *v)
{
    for (int half = 0; half < 2; half++) {
        for (int n = 0; n < 4; n++)
            v[4 * half + n] = V(permutex2var_epi16)(load(blocks[n]), widened(order + 32 * half),
                                                    load(blocks[n] + 32));
        transpose_lanes(v + 4 * half);
    }
}

/* Each block gets its numbers in that order. */
INLINE void store_blocks(Vector *v, const uint8_t *order, int16_t *const *blocks)
{
    transpose_lanes(v);
    transpose_lanes(v + 4);
    for (int n = 0; n < 4; n++)
        for (int half = 0; half < 2; half++)
            store(blocks[n] + 32 * half,
                  V(permutex2var_epi16)(v[n], widened(order + 32 * half), v[4 + n]));
}

/* A bit for each number of a block. */
INLINE uint64_t nonzero(const int16_t *block)
{
    Vector bytes = two_in_order(V(packs_epi16)(load(block), load(block + 32)));
    return V(test_epi8_mask)(bytes, bytes);
}

#else

/* The two bytes of a shuffle that take this place from that vector, if it lies there. */
INLINE short selector(int place, int vector)
{
    return (short)(place / 8 == vector ? place % 8 * 0x202 + 0x100 : 0x8080);
}

/* The numbers at eight places of each block. With constant places, this is a few shuffles. */
INLINE Vector pick(const Vector *v, const uint8_t *at)
{
    const int used = 1 << at[0] / 8 | 1 << at[1] / 8 | 1 << at[2] / 8 | 1 << at[3] / 8 |
                     1 << at[4] / 8 | 1 << at[5] / 8 | 1 << at[6] / 8 | 1 << at[7] / 8;
    Vector picked = zeros();
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        short a = selector(at[0], i), b = selector(at[1], i), c = selector(at[2], i);
        short d = selector(at[3], i), e = selector(at[4], i), f = selector(at[5], i);
        short g = selector(at[6], i), h = selector(at[7], i);
        if (used >> i & 1)
            picked |= V(shuffle_epi8)(
                v[i], _mm256_setr_epi16(a, b, c, d, e, f, g, h, a, b, c, d, e, f, g, h));
    }
    return picked;
}

INLINE void load_blocks(int16_t *const *blocks, const uint8_t *order, Vector *v)
{
    Vector stored[8];
    for (int i = 0; i < 8; i++)
        stored[i] = _mm256_loadu2_m128i((__m128i *)blocks[1] + i, (__m128i *)blocks[0] + i);
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++)
        v[i] = pick(stored, order + 8 * i);
}

INLINE void store_blocks(Vector *v, const uint8_t *order, int16_t *const *blocks)
{
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++)
        store_halves(blocks[0] + 8 * i, blocks[1] + 8 * i, pick(v, order + 8 * i));
}

INLINE uint64_t nonzero(const int16_t *block)
{
    uint64_t zero = 0;
    for (int n = 0; n < 64; n += 32) {
        Vector bytes = two_in_order(V(packs_epi16)(load(block + n), load(block + n + 16)));
        zero |= (uint64_t)(uint32_t)V(movemask_epi8)(V(cmpeq_epi8)(bytes, zeros())) << n;
    }
    return ~zero;
}

#endif

/* The same eight numbers for each block. */
INLINE Vector for_each_block(const void *row) { return in_each_lane(_mm_loadu_si128(row)); }

/* Four vectors' 32-bit numbers, as a matrix in each lane. */
INLINE void transpose_fours(Vector *v)
{
    Vector a = V(unpacklo_epi32)(v[0], v[1]), b = V(unpackhi_epi32)(v[0], v[1]);
    Vector c = V(unpacklo_epi32)(v[2], v[3]), d = V(unpackhi_epi32)(v[2], v[3]);
    v[0] = V(unpacklo_epi64)(a, c);
    v[1] = V(unpackhi_epi64)(a, c);
    v[2] = V(unpacklo_epi64)(b, d);
    v[3] = V(unpackhi_epi64)(b, d);
}

INLINE void transpose(Vector *v)
{
    Vector twos[8];
    for (int i = 0; i < 4; i++) {
        twos[i] = V(unpacklo_epi16)(v[2 * i], v[2 * i + 1]);
        twos[4 + i] = V(unpackhi_epi16)(v[2 * i], v[2 * i + 1]);
    }
    transpose_fours(twos);
    transpose_fours(twos + 4);
    for (int i = 0; i < 8; i++)
        v[i] = twos[i];
}
