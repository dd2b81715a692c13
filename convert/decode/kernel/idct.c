#include "idct.h"

#include "blocks.h"
#include "entropy.h"

enum { LARGEST_TERM = 16383, LARGEST_SAMPLE = 511 };

void set_quantization(Quantization *q, int which, const uint16_t *steps)
{
    for (int k = 0; k < 64; k++) {
        int at = NATURAL_ORDER[k] / 8 * 16 + which * 8 + NATURAL_ORDER[k] % 8;
        q->step[at] = (int16_t)steps[k];
        q->largest[at] = (int16_t)(LARGEST_TERM / (steps[k] ? steps[k] : 1));
    }
}

/* The transform of Loeffler, Ligtenberg and Moschytz with 13-bit constants rounds only at its end,
 * so its steps can be multiplied out. These weights are those products, which is why some differ
 * by one from the cosines that they stand for. */
INLINE void transform_half(__m256i in04, __m256i in26, __m256i in13, __m256i in57, int shift,
                           __m256i *out)
{
    __m256i round = _mm256_set1_epi32(1 << (shift - 1));
    __m256i sum = _mm256_add_epi32(weighted(in04, 8192, 8192), round);
    __m256i difference = _mm256_add_epi32(weighted(in04, 8192, -8192), round);
    __m256i outer = weighted(in26, 10703, 4433), inner = weighted(in26, 4433, -10704);
    __m256i even[4] = {
        _mm256_add_epi32(sum, outer),
        _mm256_add_epi32(difference, inner),
        _mm256_sub_epi32(difference, inner),
        _mm256_sub_epi32(sum, outer),
    };
    __m256i odd[4] = {
        _mm256_add_epi32(weighted(in13, 11363, 9633), weighted(in57, 6437, 2260)),
        _mm256_add_epi32(weighted(in13, 9633, -2259), weighted(in57, -11362, -6436)),
        _mm256_add_epi32(weighted(in13, 6437, -11362), weighted(in57, 2261, 9633)),
        _mm256_add_epi32(weighted(in13, 2260, -6436), weighted(in57, 9633, -11363)),
    };
    for (int i = 0; i < 4; i++) {
        out[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd[i]), shift);
        out[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd[i]), shift);
    }
}

/* Down the eight vectors. Returns the largest magnitudes among the results. */
INLINE __m256i transform(__m256i *v, int shift)
{
    __m256i low[8], high[8], largest = _mm256_setzero_si256();
    transform_half(_mm256_unpacklo_epi16(v[0], v[4]), _mm256_unpacklo_epi16(v[2], v[6]),
                   _mm256_unpacklo_epi16(v[1], v[3]), _mm256_unpacklo_epi16(v[5], v[7]), shift,
                   low);
    transform_half(_mm256_unpackhi_epi16(v[0], v[4]), _mm256_unpackhi_epi16(v[2], v[6]),
                   _mm256_unpackhi_epi16(v[1], v[3]), _mm256_unpackhi_epi16(v[5], v[7]), shift,
                   high);
    for (int i = 0; i < 8; i++) {
        v[i] = _mm256_packs_epi32(low[i], high[i]);
        largest = _mm256_max_epu16(largest, _mm256_abs_epi16(v[i]));
    }
    return largest;
}

INLINE void store_two_rows(__m128i rows, uint8_t *to, ptrdiff_t stride)
{
    _mm_storel_epi64((__m128i *)to, rows);
    _mm_storeh_pi((__m64 *)(to + stride), _mm_castsi128_ps(rows));
}

/* Each vector is a column. They are clamped to bytes first, as those are quicker to transpose. */
INLINE void store(const __m256i *columns, uint8_t *first, uint8_t *second, ptrdiff_t stride)
{
    const __m256i interleave = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
    __m256i twos[4], rows[4];
    for (int i = 0; i < 4; i++) {
        __m256i bytes = _mm256_packs_epi16(columns[2 * i], columns[2 * i + 1]);
        twos[i] = _mm256_shuffle_epi8(_mm256_xor_si256(bytes, _mm256_set1_epi8(-128)), interleave);
    }
    __m256i top_left = _mm256_unpacklo_epi16(twos[0], twos[1]);
    __m256i bottom_left = _mm256_unpackhi_epi16(twos[0], twos[1]);
    __m256i top_right = _mm256_unpacklo_epi16(twos[2], twos[3]);
    __m256i bottom_right = _mm256_unpackhi_epi16(twos[2], twos[3]);
    rows[0] = _mm256_unpacklo_epi32(top_left, top_right);
    rows[1] = _mm256_unpackhi_epi32(top_left, top_right);
    rows[2] = _mm256_unpacklo_epi32(bottom_left, bottom_right);
    rows[3] = _mm256_unpackhi_epi32(bottom_left, bottom_right);
    for (int i = 0; i < 4; i++) {
        store_two_rows(_mm256_castsi256_si128(rows[i]), first + 2 * i * stride, stride);
        store_two_rows(_mm256_extracti128_si256(rows[i], 1), second + 2 * i * stride, stride);
    }
}

bool inverse_dct(int16_t *pair, const Quantization *q, uint8_t *first, uint8_t *second,
                 ptrdiff_t stride)
{
    __m256i v[8], excess = _mm256_setzero_si256(), *rows = (__m256i *)pair;
    for (int i = 0; i < 8; i++) {
        __m256i largest = _mm256_loadu_si256((const __m256i *)q->largest + i);
        excess = _mm256_or_si256(excess, _mm256_subs_epu16(_mm256_abs_epi16(rows[i]), largest));
        v[i] = _mm256_mullo_epi16(rows[i], _mm256_loadu_si256((const __m256i *)q->step + i));
        rows[i] = _mm256_setzero_si256();
    }
    /* The first pass keeps two bits of fraction, and the second also divides by eight. */
    excess |= _mm256_subs_epu16(transform(v, 11), _mm256_set1_epi16(LARGEST_TERM));
    transpose(v);
    excess |= _mm256_subs_epu16(transform(v, 18), _mm256_set1_epi16(LARGEST_SAMPLE));
    store(v, first, second, stride);
    return _mm256_testz_si256(excess, excess);
}
