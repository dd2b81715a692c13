/* The widest vector that a file is compiled for: AVX2's, or AVX-512's.
 *
 * Most operations work within lanes of 16 bytes, so code that uses only these serves both. */
#pragma once

#include <immintrin.h>

#include "kernel.h"

#ifdef __AVX512VBMI__

typedef __m512i Vector;
typedef __m512 Floats;
#define V(operation) _mm512_##operation

/* One load and one shuffle give the samples of WINDOW results of a filter, as long as two results
 * span at most MOST_SPAN samples. */
enum { WINDOW = 16, MOST_SPAN = 8 };

INLINE Vector load(const void *from) { return _mm512_loadu_si512(from); }
INLINE void store(void *to, Vector v) { _mm512_storeu_si512(to, v); }
INLINE bool is_zero(Vector v) { return !_mm512_test_epi64_mask(v, v); }
INLINE Vector in_each_lane(__m128i lane) { return _mm512_broadcast_i32x4(lane); }

/* Bytes to 16 bits. */
INLINE Vector widened(const void *from) { return V(cvtepu8_epi16)(_mm256_loadu_si256(from)); }

INLINE Vector joined(const __m256i *parts)
{
    return _mm512_inserti64x4(_mm512_castsi256_si512(parts[0]), parts[1], 1);
}

INLINE void store_halves(void *low, void *high, Vector v)
{
    _mm256_storeu_si256(low, _mm512_castsi512_si256(v));
    _mm256_storeu_si256(high, _mm512_extracti64x4_epi64(v, 1));
}

/* Packing takes a part of each vector in turn. These put two, or four, one after another. */
INLINE Vector two_in_order(Vector v)
{
    return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), v);
}

INLINE Vector four_in_order(Vector v)
{
    return _mm512_permutexvar_epi32(
        _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), v);
}

/* The same as `two_in_order`, within each 32 bytes. */
INLINE Vector middles_swapped(Vector v) { return _mm512_permutex_epi64(v, 0xD8); }

/* Adds the products of each two 16-bit numbers. */
INLINE Vector add_products(Vector sums, Vector a, Vector b)
{
    return _mm512_dpwssd_epi32(sums, a, b);
}

/* Samples in 16 bits. Each is so far into its window, plus 0x8000, as `places` says. */
INLINE Vector gather(const uint8_t *row, const int32_t *windows, Vector places)
{
    return _mm512_maskz_permutexvar_epi8(0x5555555555555555, places, load(row + windows[0]));
}

/* Negative where `of` is. It must be zero where that is. */
INLINE Vector with_sign(Vector v, Vector of)
{
    return _mm512_mask_sub_epi16(v, _mm512_movepi16_mask(of), _mm512_setzero_si512(), v);
}

#else

typedef __m256i Vector;
typedef __m256 Floats;
#define V(operation) _mm256_##operation

enum { WINDOW = 4, MOST_SPAN = 9 };

INLINE Vector load(const void *from) { return _mm256_loadu_si256(from); }
INLINE void store(void *to, Vector v) { _mm256_storeu_si256(to, v); }
INLINE bool is_zero(Vector v) { return _mm256_testz_si256(v, v); }
INLINE Vector in_each_lane(__m128i lane) { return _mm256_broadcastsi128_si256(lane); }
INLINE Vector widened(const void *from) { return V(cvtepu8_epi16)(_mm_loadu_si128(from)); }
INLINE Vector joined(const __m256i *parts) { return parts[0]; }
INLINE void store_halves(void *low, void *high, Vector v) { _mm256_storeu2_m128i(high, low, v); }
INLINE Vector two_in_order(Vector v) { return _mm256_permute4x64_epi64(v, 0xD8); }

INLINE Vector four_in_order(Vector v)
{
    return _mm256_permutevar8x32_epi32(v, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE Vector middles_swapped(Vector v) { return two_in_order(v); }

INLINE Vector add_products(Vector sums, Vector a, Vector b)
{
    return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
}

INLINE Vector gather(const uint8_t *row, const int32_t *windows, Vector places)
{
    Vector bytes = _mm256_loadu2_m128i((const __m128i *)(row + windows[1]),
                                       (const __m128i *)(row + windows[0]));
    return _mm256_shuffle_epi8(bytes, places);
}

INLINE Vector with_sign(Vector v, Vector of) { return _mm256_sign_epi16(v, of); }

#endif

/* How many of each a vector holds. */
enum { BYTES = sizeof(Vector), SHORTS = BYTES / 2, INTS = BYTES / 4, VECTOR_LANES = BYTES / 16 };

INLINE Vector zeros(void) { return V(set1_epi32)(0); }

/* For the products of each two numbers. */
INLINE Vector factors(int16_t first, int16_t second)
{
    return V(set1_epi32)((int)((uint32_t)(uint16_t)second << 16 | (uint16_t)first));
}

/* Every other 32-bit number: in each lane two of `a`, and then two of `b`. */
INLINE Vector even_ints(Vector a, Vector b)
{
    return (Vector)V(shuffle_ps)((Floats)a, (Floats)b, 0x88);
}

INLINE Vector odd_ints(Vector a, Vector b)
{
    return (Vector)V(shuffle_ps)((Floats)a, (Floats)b, 0xDD);
}

/* The sum of each two numbers: in each lane four of `a`, and then four of `b`. */
INLINE Vector sums_of_two(Vector a, Vector b)
{
    return V(packs_epi32)(V(madd_epi16)(a, factors(1, 1)), V(madd_epi16)(b, factors(1, 1)));
}

/* Whether neighbouring results of a filter may need samples that do not lie in one window. */
INLINE bool is_sparse(int samples, int results)
{
    return 2 * (int64_t)samples > MOST_SPAN * (int64_t)results;
}
