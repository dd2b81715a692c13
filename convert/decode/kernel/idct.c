#include "idct.h"

#include "blocks.h"
#include "huffman.h"

enum { LARGEST_TERM = 16383 };
/* Samples are raised by this, so that a valid one has no bit above the lowest ten. */
enum { RAISE = 512, MIDDLE_GRAY = 128 };

/* The places in zigzag order from which the first pass takes its terms. For the columns 0, 2, 1 and
 * 3, and then 4, 6, 5 and 7, it interleaves rows 0 and 4, 2 and 6, 1 and 3, and 5 and 7. */
static const uint8_t TERMS[64] = {
    0,  10, 5,  23, 1,  19, 6,  32, 3,  21, 12, 37, 8,  34, 17, 47, 2,  9,  7,  18, 4,  11,
    13, 24, 20, 35, 33, 48, 22, 36, 38, 49, 14, 39, 27, 52, 15, 45, 28, 54, 25, 50, 41, 59,
    30, 56, 43, 61, 16, 31, 29, 44, 26, 40, 42, 53, 46, 57, 55, 62, 51, 58, 60, 63,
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

/* Dequantizes the blocks from `first` on, and zeroes them. Returns the excess of the products,
 * unless the samples will show that. */
INLINE Vector load_terms(Blocks blocks, int first, const Quantization *q, int side, Vector *terms)
{
    int16_t *own[VECTOR_LANES];
    for (int n = 0; n < VECTOR_LANES; n++)
        own[n] = block_at(blocks, (unsigned)least(first + n, blocks.count - 1));
    load_blocks(own, TERMS, terms);
    for (int n = 0; n < VECTOR_LANES; n++)
        set_zero(own[n]);
    Vector excess = zeros();
    for (int i = 0; i < 8; i++)
        if (side == 2 ? i % 4 != 1 : side == 4 || q->may_overflow) /* 2x2 ignores rows 2 and 6. */
            excess |= excess_among(terms + i, 1, for_each_block(q->largest + 8 * i));
    for (int i = 0; i < 8; i++)
        terms[i] = V(mullo_epi16)(terms[i], for_each_block(q->step + 8 * i));
    return excess;
}

/* Each pass takes its terms in the pairs that cost the fewest shuffles. Down the columns, the even
 * ones are 0 with 4 and 2 with 6. Along the rows, they are 0 with 2 and 4 with 6. */
typedef enum { DOWN, ALONG } Pass;

INLINE Vector even_part(Pass pass, const Vector *in, Vector start, int16_t of0, int16_t of2,
                        int16_t of4, int16_t of6)
{
    if (pass == ALONG)
        return add_products(add_products(start, in[0], factors(of0, of2)), in[1],
                            factors(of4, of6));
    /* Written so that two samples share each product. */
    start = add_products(start, in[0], factors(of0, of4));
    return of2 > 0 ? V(add_epi32)(start, V(madd_epi16)(in[1], factors(of2, of6)))
                   : V(sub_epi32)(start, V(madd_epi16)(in[1], factors(-of2, -of6)));
}

INLINE Vector odd_part(const Vector *in, int16_t of1, int16_t of3, int16_t of5, int16_t of7)
{
    return add_products(V(madd_epi16)(in[2], factors(of1, of3)), in[3], factors(of5, of7));
}

/* From eight terms to `side` samples. The first pass keeps two bits of fraction, and the second
 * also divides by eight. A reduced transform ignores some terms, and has one or two more bits.
 *
 * The transform of Loeffler, Ligtenberg and Moschytz with 13-bit constants rounds only at its end,
 * so its steps can be multiplied out. These weights are those products, which is why some differ
 * by one from the cosines that they stand for. */
INLINE void transform_fours(Pass pass, const Vector *in, int side, Vector *out)
{
    const unsigned char shift = (unsigned char)((pass == DOWN ? 11 : 18) + 4 / side);
    const Vector start = V(set1_epi32)((pass == DOWN ? 0 : RAISE << shift) + (1 << (shift - 1)));
    Vector even[4], odd[4];
    if (side == 8) {
        even[0] = even_part(pass, in, start, 8192, 10703, 8192, 4433);
        even[1] = even_part(pass, in, start, 8192, 4433, -8192, -10704);
        even[2] = even_part(pass, in, start, 8192, -4433, -8192, 10704);
        even[3] = even_part(pass, in, start, 8192, -10703, 8192, -4433);
        odd[0] = odd_part(in, 11363, 9633, 6437, 2260);
        odd[1] = odd_part(in, 9633, -2259, -11362, -6436);
        odd[2] = odd_part(in, 6437, -11362, 2261, 9633);
        odd[3] = odd_part(in, 2260, -6436, 9633, -11363);
    } else if (side == 4) {
        even[0] = even_part(pass, in, start, 16384, 15137, 0, -6270);
        even[1] = even_part(pass, in, start, 16384, -15137, 0, 6270);
        odd[0] = odd_part(in, 20995, 7373, -4926, -4176);
        odd[1] = odd_part(in, 8697, -17799, 11893, -1730);
    } else {
        Vector half_dc = V(madd_epi16)(in[0], factors(16384, 0));
        even[0] = V(add_epi32)(V(add_epi32)(half_dc, half_dc), start);
        odd[0] = odd_part(in, 29692, -10426, 6967, -5906);
    }
    for (int i = 0; i < side / 2; i++) {
        out[i] = V(srai_epi32)(V(add_epi32)(even[i], odd[i]), shift);
        out[side - 1 - i] = V(srai_epi32)(V(sub_epi32)(even[i], odd[i]), shift);
    }
}

/* To `side` rows. Each two share two vectors: one has their left halves, and one their right. */
INLINE void first_pass(const Vector *terms, int side, Vector *rows)
{
    for (int half = 0; half < 2; half++) {
        Vector own[8];
        transform_fours(DOWN, terms + 4 * half, side, own);
        for (int y = 0; y < side; y += 2)
            rows[y + half] = V(packs_epi32)(own[y], own[y + 1]);
    }
}

/* Along four rows, to `side` raised samples each. Each vector that it gives is two columns. Returns
 * their excess. */
INLINE Vector second_pass(const Vector *rows, int side, Vector *twos)
{
    const Vector terms[4] = {even_ints(rows[0], rows[2]), even_ints(rows[1], rows[3]),
                             odd_ints(rows[0], rows[2]), odd_ints(rows[1], rows[3])};
    Vector columns[8], all = zeros();
    transform_fours(ALONG, terms, side, columns);
    for (int i = 0; i < side / 2; i++)
        all |= twos[i] = V(packs_epi32)(columns[2 * i], columns[2 * i + 1]);
    return all & V(set1_epi16)(-2 * RAISE);
}

/* Four columns of four rows, clamped to bytes and row by row. */
INLINE Vector to_bytes(Vector left, Vector right)
{
    const __m128i by_rows = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const Vector black = V(set1_epi16)(RAISE - MIDDLE_GRAY);
    Vector bytes = V(packus_epi16)(V(sub_epi16)(left, black), V(sub_epi16)(right, black));
    return V(shuffle_epi8)(bytes, in_each_lane(by_rows));
}

/* Four rows of 8 samples. Returns their excess. The transform is orthogonal, so valid samples prove
 * that no number before them, and no sum of two, was past 16 bits. */
INLINE Vector finish_rows(const Vector *rows, uint8_t *to, ptrdiff_t stride)
{
    Vector twos[4], excess = second_pass(rows, 8, twos);
    Vector left = to_bytes(twos[0], twos[1]), right = to_bytes(twos[2], twos[3]);
    store_halves(to, to + stride, two_in_order(V(unpacklo_epi32)(left, right)));
    store_halves(to + 2 * stride, to + 3 * stride, two_in_order(V(unpackhi_epi32)(left, right)));
    return excess;
}

/* The same for 4x4 or 2x2. Two rows are taken twice, to fill the vectors. */
INLINE Vector finish_reduced(Vector *rows, int side, uint8_t *to, ptrdiff_t stride)
{
    Vector twos[2], excess = excess_among(rows, side, V(set1_epi16)(LARGEST_TERM));
    for (int y = side; y < 4; y++)
        rows[y] = rows[y - side];
    excess |= second_pass(rows, side, twos);
    uint8_t bytes[4][VECTOR_LANES][4];
    store(bytes, four_in_order(to_bytes(twos[0], twos[side / 2 - 1])));
    for (int y = 0; y < side; y++)
        for (int block = 0; block < VECTOR_LANES; block++) /* The next one covers any surplus. */
            memcpy(to + y * stride + block * side, bytes[y][block], 4);
    return excess;
}

/* `side` is a constant in each copy. */
INLINE bool transform(Blocks blocks, const Quantization *q, const int side, uint8_t *to,
                      ptrdiff_t stride)
{
    Vector excess = zeros();
    for (int n = 0; n < blocks.count; n += VECTOR_LANES, to += VECTOR_LANES * side) {
        Vector terms[8], rows[8];
        excess |= load_terms(blocks, n, q, side, terms);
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
        valid &= sample >= -RAISE && sample < RAISE;
        to[n] = (uint8_t)least(most(sample + MIDDLE_GRAY, 0), 255);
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
