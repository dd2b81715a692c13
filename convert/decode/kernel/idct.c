#include "idct.h"

#include "blocks.h"
#include "huffman.h"

enum { LARGEST_TERM = 16383, LARGEST_SAMPLE = 510 };

/* The places in zigzag order from which the first pass takes its terms. For the left four columns
 * and then the right, it interleaves rows 0 and 4, 2 and 6, 1 and 3, and 5 and 7. */
static const uint8_t TERMS[64] = {
    0,  10, 1,  19, 5,  23, 6,  32, 3,  21, 8,  34, 12, 37, 17, 47, 2,  9,  4,  11, 7,  18,
    13, 24, 20, 35, 22, 36, 33, 48, 38, 49, 14, 39, 15, 45, 27, 52, 28, 54, 25, 50, 30, 56,
    41, 59, 43, 61, 16, 31, 26, 40, 29, 44, 42, 53, 46, 57, 51, 58, 55, 62, 60, 63,
};

void set_quantization(Quantization *q, const uint16_t *steps)
{
    q->may_overflow = steps[0] << MOST_DC_BITS > INT16_MAX;
    for (int k = 0; k < 64; k++) {
        const int step = steps[TERMS[k]];
        q->step[k] = (int16_t)step;
        q->largest[k] = (int16_t)(LARGEST_TERM / most(step, 1));
        q->may_overflow |= step * ((1 << MOST_AC_BITS) - 1) > INT16_MAX;
    }
}

/* Not zero where a magnitude is past the limit. */
INLINE Vector excess_among(const Vector *v, int count, Vector limit)
{
    Vector largest = V(abs_epi16)(v[0]);
    for (int i = 1; i < count; i++)
        largest = V(max_epu16)(largest, V(abs_epi16)(v[i]));
    return V(subs_epu16)(largest, limit);
}

INLINE int16_t *block_at(Blocks blocks, unsigned n)
{
    return blocks.first + n / 2 * blocks.to_third + n % 2 * blocks.to_second;
}

INLINE void set_zero(int16_t *block)
{
    for (int i = 0; i < 64; i += SHORTS)
        store(block + i, zeros());
}

/* Dequantizes the blocks from `first` on, and zeroes them. Returns the excess of the products, if
 * it `checks`. */
INLINE Vector load_terms(Blocks blocks, int first, const Quantization *q, bool checks,
                         Vector *terms)
{
    int16_t *own[VECTOR_LANES];
    for (int n = 0; n < VECTOR_LANES; n++)
        own[n] = block_at(blocks, (unsigned)least(first + n, blocks.count - 1));
    load_blocks(own, TERMS, terms);
    for (int n = 0; n < VECTOR_LANES; n++)
        set_zero(own[n]);
    Vector excess = zeros();
    if (checks)
        for (int i = 0; i < 8; i++)
            excess |= excess_among(terms + i, 1, for_each_block(q->largest + 8 * i));
    for (int i = 0; i < 8; i++)
        terms[i] = V(mullo_epi16)(terms[i], for_each_block(q->step + 8 * i));
    return excess;
}

INLINE Vector odd_part(const Vector *in, int16_t of1, int16_t of3, int16_t of5, int16_t of7)
{
    return add_products(V(madd_epi16)(in[2], factors(of1, of3)), in[3], factors(of5, of7));
}

/* From eight terms, in the pairs of TERMS, to `side` samples. A reduced transform ignores some
 * terms, and keeps one or two more bits.
 *
 * The transform of Loeffler, Ligtenberg and Moschytz with 13-bit constants rounds only at its end,
 * so its steps can be multiplied out. These weights are those products, which is why some differ
 * by one from the cosines that they stand for. */
INLINE void transform_fours(const Vector *in, int side, unsigned char shift, Vector *out)
{
    shift = (unsigned char)(shift + 4 / side);
    const Vector round = V(set1_epi32)(1 << (shift - 1));
    Vector even[4], odd[4];
    if (side == 8) {
        Vector sum = add_products(round, in[0], factors(8192, 8192));
        Vector difference = add_products(round, in[0], factors(8192, -8192));
        Vector outer = V(madd_epi16)(in[1], factors(10703, 4433));
        Vector inner = V(madd_epi16)(in[1], factors(4433, -10704));
        even[0] = V(add_epi32)(sum, outer);
        even[1] = V(add_epi32)(difference, inner);
        even[2] = V(sub_epi32)(difference, inner);
        even[3] = V(sub_epi32)(sum, outer);
        odd[0] = odd_part(in, 11363, 9633, 6437, 2260);
        odd[1] = odd_part(in, 9633, -2259, -11362, -6436);
        odd[2] = odd_part(in, 6437, -11362, 2261, 9633);
        odd[3] = odd_part(in, 2260, -6436, 9633, -11363);
    } else if (side == 4) {
        Vector dc = add_products(round, in[0], factors(16384, 0));
        Vector rest = V(madd_epi16)(in[1], factors(15137, -6270));
        even[0] = V(add_epi32)(dc, rest);
        even[1] = V(sub_epi32)(dc, rest);
        odd[0] = odd_part(in, 20995, 7373, -4926, -4176);
        odd[1] = odd_part(in, 8697, -17799, 11893, -1730);
    } else {
        Vector half_dc = V(madd_epi16)(in[0], factors(16384, 0));
        even[0] = V(add_epi32)(V(add_epi32)(half_dc, half_dc), round);
        odd[0] = odd_part(in, 29692, -10426, 6967, -5906);
    }
    for (int i = 0; i < side / 2; i++) {
        out[i] = V(srai_epi32)(V(add_epi32)(even[i], odd[i]), shift);
        out[side - 1 - i] = V(srai_epi32)(V(sub_epi32)(even[i], odd[i]), shift);
    }
}

/* The first pass keeps two bits of fraction, and the second also divides by eight. */
enum { FIRST_SHIFT = 11, SECOND_SHIFT = 18 };

/* Down the columns, to `side` rows. Each has its columns in the pairs that the second pass takes.
 */
INLINE void first_pass(const Vector *terms, int side, Vector *rows)
{
    const __m128i pairs = _mm_setr_epi8(0, 1, 8, 9, 4, 5, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    Vector left[8], right[8];
    transform_fours(terms, side, FIRST_SHIFT, left);
    transform_fours(terms + 4, side, FIRST_SHIFT, right);
    for (int i = 0; i < side; i++)
        rows[i] = V(shuffle_epi8)(V(packs_epi32)(left[i], right[i]), in_each_lane(pairs));
}

/* Along four rows, to `side` samples each. Each vector that it gives is two columns. */
INLINE void second_pass(Vector *rows, int side, Vector *twos)
{
    Vector columns[8];
    transpose_fours(rows);
    transform_fours(rows, side, SECOND_SHIFT, columns);
    for (int i = 0; i < side / 2; i++)
        twos[i] = V(packs_epi32)(columns[2 * i], columns[2 * i + 1]);
}

/* Four columns of four rows, clamped to bytes and row by row. */
INLINE Vector to_bytes(Vector left, Vector right)
{
    const __m128i by_rows = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return V(shuffle_epi8)(V(packs_epi16)(left, right), in_each_lane(by_rows)) ^ V(set1_epi8)(-128);
}

/* Four rows of 8 samples. Returns their excess. The transform is orthogonal, so samples within
 * their limit prove that no number before them was past LARGEST_TERM. */
INLINE Vector finish_rows(Vector *rows, uint8_t *to, ptrdiff_t stride)
{
    Vector twos[4];
    second_pass(rows, 8, twos);
    Vector left = to_bytes(twos[0], twos[1]), right = to_bytes(twos[2], twos[3]);
    store_halves(to, to + stride, two_in_order(V(unpacklo_epi32)(left, right)));
    store_halves(to + 2 * stride, to + 3 * stride, two_in_order(V(unpackhi_epi32)(left, right)));
    return excess_among(twos, 4, V(set1_epi16)(LARGEST_SAMPLE));
}

/* The same for 4x4 or 2x2. Two rows are taken twice, to fill the vectors. */
INLINE Vector finish_reduced(Vector *rows, int side, uint8_t *to, ptrdiff_t stride)
{
    Vector twos[2], excess = excess_among(rows, side, V(set1_epi16)(LARGEST_TERM));
    for (int y = side; y < 4; y++)
        rows[y] = rows[y - side];
    second_pass(rows, side, twos);
    uint8_t bytes[4][VECTOR_LANES][4];
    store(bytes, four_in_order(to_bytes(twos[0], twos[side / 2 - 1])));
    for (int y = 0; y < side; y++)
        for (int block = 0; block < VECTOR_LANES; block++)
            memcpy(to + y * stride + block * side, bytes[y][block], (size_t)side);
    return excess | excess_among(twos, side / 2, V(set1_epi16)(LARGEST_SAMPLE));
}

/* `side` is a constant in each copy. */
INLINE bool transform(Blocks blocks, const Quantization *q, const int side, uint8_t *to,
                      ptrdiff_t stride)
{
    const bool checks = side < 8 || q->may_overflow;
    Vector excess = zeros();
    for (int n = 0; n < blocks.count; n += VECTOR_LANES, to += VECTOR_LANES * side) {
        Vector terms[8], rows[8];
        excess |= load_terms(blocks, n, q, checks, terms);
        first_pass(terms, side, rows);
        if (side == 8)
            excess |=
                finish_rows(rows, to, stride) | finish_rows(rows + 4, to + 4 * stride, stride);
        else
            excess |= finish_reduced(rows, side, to, stride);
    }
    return is_zero(excess);
}

/* One sample for each block. */
static bool take_means(Blocks blocks, const Quantization *q, uint8_t *to)
{
    bool valid = true;
    for (int n = 0; n < blocks.count; n++) {
        int16_t *block = block_at(blocks, (unsigned)n);
        int sample = (*block * (uint16_t)q->step[0] + 4) >> 3;
        valid &= abs(sample) <= LARGEST_SAMPLE;
        to[n] = (uint8_t)least(most(sample + 128, 0), 255);
        set_zero(block);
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
