#include "idct.h"

#include "blocks.h"
#include "huffman.h"

enum { LARGEST_TERM = 16383, LARGEST_SAMPLE = 510 };

void set_quantization(Quantization *q, const uint16_t *steps)
{
    q->may_overflow = steps[0] << MOST_DC_BITS > INT16_MAX;
    for (int k = 0; k < 64; k++) {
        int at = k / 8 * 16 + k % 8;
        q->step[at] = q->step[at + 8] = (int16_t)steps[k];
        q->largest[at] = q->largest[at + 8] = (int16_t)(LARGEST_TERM / most(steps[k], 1));
        q->may_overflow |= steps[k] * ((1 << MOST_AC_BITS) - 1) > INT16_MAX;
    }
}

/* Not zero where a magnitude is past the limit. */
INLINE __m256i excess_of(__m256i v, __m256i limit)
{
    return _mm256_subs_epu16(_mm256_abs_epi16(v), limit);
}

INLINE __m256i excess_among(const __m256i *v, int count, short limit)
{
    __m256i largest = _mm256_abs_epi16(v[0]);
    for (int i = 1; i < count; i++)
        largest = _mm256_max_epu16(largest, _mm256_abs_epi16(v[i]));
    return _mm256_subs_epu16(largest, _mm256_set1_epi16(limit));
}

/* Dequantizes two blocks, and zeroes them. Returns the excess of the products, if it `checks`. */
INLINE __m256i load_pair(int16_t *first, int16_t *second, const Quantization *q, bool checks,
                         __m256i *terms)
{
    __m256i excess = _mm256_setzero_si256();
    for (int i = 0; i < 8; i++)
        terms[i] = _mm256_loadu2_m128i((__m128i *)second + i, (__m128i *)first + i);
    if (checks)
        for (int i = 0; i < 8; i++)
            excess |= excess_of(terms[i], ((const __m256i *)q->largest)[i]);
    for (int i = 0; i < 8; i++)
        terms[i] = _mm256_mullo_epi16(terms[i], ((const __m256i *)q->step)[i]);
    for (int i = 0; i < 4; i++) {
        _mm256_storeu_si256((__m256i *)first + i, _mm256_setzero_si256());
        _mm256_storeu_si256((__m256i *)second + i, _mm256_setzero_si256());
    }
    return excess;
}

/* The reduced transforms ignore some rows and columns. */
INLINE int place_of(int row, int column, int side)
{
    int used = side == 8 ? 0xFF : side == 4 ? 0xEF : 0xAB;
    return used >> row & used >> column & 1 ? ZIGZAG_PLACE[8 * row + column] : NO_PLACE;
}

/* Four columns of two rows, interleaved. */
INLINE __m256i two_rows(const __m256i *terms, int upper, int lower, int x, int side)
{
    return pick(terms, place_of(upper, x, side), place_of(lower, x, side),
                place_of(upper, x + 1, side), place_of(lower, x + 1, side),
                place_of(upper, x + 2, side), place_of(lower, x + 2, side),
                place_of(upper, x + 3, side), place_of(lower, x + 3, side));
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

/* The same for the transforms to 4 and to 2 samples, which keep one or two more bits. */
INLINE void reduce_half(__m256i in04, __m256i in26, __m256i in13, __m256i in57, int side, int shift,
                        __m256i *out)
{
    __m256i even[2], odd[2], dc = weighted(in04, 16384, 0);
    if (side == 4) {
        __m256i rest = weighted(in26, 15137, -6270);
        even[0] = _mm256_add_epi32(dc, rest);
        even[1] = _mm256_sub_epi32(dc, rest);
        odd[0] = _mm256_add_epi32(weighted(in13, 20995, 7373), weighted(in57, -4926, -4176));
        odd[1] = _mm256_add_epi32(weighted(in13, 8697, -17799), weighted(in57, 11893, -1730));
    } else {
        even[0] = _mm256_add_epi32(dc, dc);
        odd[0] = _mm256_add_epi32(weighted(in13, 29692, -10426), weighted(in57, 6967, -5906));
    }
    shift += 4 / side;
    for (int i = 0; i < side / 2; i++) {
        __m256i rounded = _mm256_add_epi32(even[i], _mm256_set1_epi32(1 << (shift - 1)));
        out[i] = _mm256_srai_epi32(_mm256_add_epi32(rounded, odd[i]), shift);
        out[side - 1 - i] = _mm256_srai_epi32(_mm256_sub_epi32(rounded, odd[i]), shift);
    }
}

/* The first pass keeps two bits of fraction, and the second also divides by eight. */
enum { FIRST_SHIFT = 11, SECOND_SHIFT = 18 };

INLINE void four_columns(const __m256i *terms, int x, int side, __m256i *out)
{
    __m256i in04 = two_rows(terms, 0, 4, x, side), in26 = two_rows(terms, 2, 6, x, side);
    __m256i in13 = two_rows(terms, 1, 3, x, side), in57 = two_rows(terms, 5, 7, x, side);
    if (side == 8)
        transform_half(in04, in26, in13, in57, FIRST_SHIFT, out);
    else
        reduce_half(in04, in26, in13, in57, side, FIRST_SHIFT, out);
}

/* Down the columns, to `side` rows. */
INLINE void first_pass(const __m256i *terms, int side, __m256i *rows)
{
    __m256i left[8], right[8];
    four_columns(terms, 0, side, left);
    four_columns(terms, 4, side, right);
    for (int i = 0; i < side; i++)
        rows[i] = _mm256_packs_epi32(left[i], right[i]);
}

INLINE __m256i to_bytes(__m256i first, __m256i second)
{
    return _mm256_packs_epi16(first, second) ^ _mm256_set1_epi8(-128);
}

INLINE __m256i shuffle_both(__m256i v, __m128i order)
{
    return _mm256_shuffle_epi8(v, _mm256_broadcastsi128_si256(order));
}

/* Each vector is a column. They are clamped to bytes first, as those are quicker to transpose. */
INLINE void store_columns(const __m256i *columns, uint8_t *to, ptrdiff_t stride)
{
    const __m128i interleave = _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
    __m256i twos[4], rows[4];
    for (int i = 0; i < 4; i++)
        twos[i] = shuffle_both(to_bytes(columns[2 * i], columns[2 * i + 1]), interleave);
    __m256i top_left = _mm256_unpacklo_epi16(twos[0], twos[1]);
    __m256i bottom_left = _mm256_unpackhi_epi16(twos[0], twos[1]);
    __m256i top_right = _mm256_unpacklo_epi16(twos[2], twos[3]);
    __m256i bottom_right = _mm256_unpackhi_epi16(twos[2], twos[3]);
    rows[0] = _mm256_unpacklo_epi32(top_left, top_right);
    rows[1] = _mm256_unpackhi_epi32(top_left, top_right);
    rows[2] = _mm256_unpacklo_epi32(bottom_left, bottom_right);
    rows[3] = _mm256_unpackhi_epi32(bottom_left, bottom_right);
    for (int i = 0; i < 4; i++, to += 2 * stride)
        _mm256_storeu2_m128i((__m128i *)(to + stride), (__m128i *)to,
                             _mm256_permute4x64_epi64(rows[i], 0xD8));
}

/* Along the rows, to 8x8 samples. Returns their excess. The transform is orthogonal, so samples
 * within their limit prove that no number before them was past LARGEST_TERM. */
INLINE __m256i second_pass(__m256i *v, uint8_t *to, ptrdiff_t stride)
{
    __m256i upper[8], lower[8];
    transpose(v);
    transform_half(_mm256_unpacklo_epi16(v[0], v[4]), _mm256_unpacklo_epi16(v[2], v[6]),
                   _mm256_unpacklo_epi16(v[1], v[3]), _mm256_unpacklo_epi16(v[5], v[7]),
                   SECOND_SHIFT, upper);
    transform_half(_mm256_unpackhi_epi16(v[0], v[4]), _mm256_unpackhi_epi16(v[2], v[6]),
                   _mm256_unpackhi_epi16(v[1], v[3]), _mm256_unpackhi_epi16(v[5], v[7]),
                   SECOND_SHIFT, lower);
    for (int i = 0; i < 8; i++)
        v[i] = _mm256_packs_epi32(upper[i], lower[i]);
    store_columns(v, to, stride);
    return excess_among(v, 8, LARGEST_SAMPLE);
}

/* The same to 4x4 or 2x2. Two rows are taken twice, to fill the vectors. */
INLINE __m256i reduced_second_pass(const __m256i *rows, int side, uint8_t *to, ptrdiff_t stride)
{
    const __m128i pairs = _mm_setr_epi8(0, 1, 8, 9, 4, 5, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m128i by_rows = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m256i even[2], odd[2], columns[4], samples[2];
    for (int i = 0; i < 2; i++) {
        __m256i upper = shuffle_both(rows[2 * i % side], pairs);
        __m256i lower = shuffle_both(rows[2 * i % side + 1], pairs);
        even[i] = _mm256_unpacklo_epi32(upper, lower);
        odd[i] = _mm256_unpackhi_epi32(upper, lower);
    }
    reduce_half(_mm256_unpacklo_epi64(even[0], even[1]), _mm256_unpackhi_epi64(even[0], even[1]),
                _mm256_unpacklo_epi64(odd[0], odd[1]), _mm256_unpackhi_epi64(odd[0], odd[1]), side,
                SECOND_SHIFT, columns);
    for (int i = 0; i < 2; i++)
        samples[i] = _mm256_packs_epi32(columns[2 * i % side], columns[2 * i % side + 1]);
    _Alignas(32) uint8_t bytes[2][4][4];
    _mm256_store_si256((__m256i *)bytes, shuffle_both(to_bytes(samples[0], samples[1]), by_rows));
    for (int y = 0; y < side; y++)
        for (int block = 0; block < 2; block++)
            memcpy(to + y * stride + block * side, bytes[block][y], (size_t)side);
    return excess_among(rows, side, LARGEST_TERM) | excess_among(samples, side / 2, LARGEST_SAMPLE);
}

/* `side` is a constant in each copy. */
INLINE bool transform(Blocks blocks, const Quantization *q, const int side, uint8_t *to,
                      ptrdiff_t stride)
{
    const bool checks = side < 8 || q->may_overflow;
    __m256i excess = _mm256_setzero_si256();
    for (int n = 0; n < blocks.count; n += 2, to += 2 * side) {
        int16_t *first = blocks.first + n / 2 * blocks.to_third;
        __m256i terms[8], rows[8];
        excess |= load_pair(first, n + 1 < blocks.count ? first + blocks.to_second : first, q,
                            checks, terms);
        first_pass(terms, side, rows);
        excess |=
            side == 8 ? second_pass(rows, to, stride) : reduced_second_pass(rows, side, to, stride);
    }
    return _mm256_testz_si256(excess, excess);
}

/* One sample for each block. */
static bool take_means(Blocks blocks, const Quantization *q, uint8_t *to)
{
    bool valid = true;
    for (int n = 0; n < blocks.count; n++) {
        int16_t *block = blocks.first + n / 2 * blocks.to_third + n % 2 * blocks.to_second;
        int sample = (*block * (uint16_t)q->step[0] + 4) >> 3;
        valid &= abs(sample) <= LARGEST_SAMPLE;
        to[n] = (uint8_t)least(most(sample + 128, 0), 255);
        for (int i = 0; i < 4; i++)
            _mm256_storeu_si256((__m256i *)block + i, _mm256_setzero_si256());
    }
    return valid;
}

bool inverse_dct(Blocks blocks, const Quantization *q, int side, uint8_t *to, ptrdiff_t stride)
{
    switch (side) {
    case 8:
        return transform(blocks, q, 8, to, stride);
    case 4:
        return transform(blocks, q, 4, to, stride);
    case 2:
        return transform(blocks, q, 2, to, stride);
    default:
        return take_means(blocks, q, to);
    }
}
