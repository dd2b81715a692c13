/* Coding B, G, R pixels as the scan of a 4:2:0 baseline JPEG, exactly as libjpeg-turbo does.
 *
 * An MCU is three pairs of blocks: the upper Y, the lower Y, and Cb beside Cr. */
#include <string.h>

#include "blocks.h"
#include "entropy.h"

enum { END_OF_BLOCK = 0x00, SIXTEEN_ZEROS = 0xF0 };
/* A block has 64 codes of at most 27 bits, and any byte may need a zero after it. */
enum { MOST_BLOCK_BYTES = 64 * 27 / 8, MOST_MCU_BYTES = 2 * (6 * MOST_BLOCK_BYTES + 1) + 64 };

typedef struct {
    uint8_t *out;
    uint64_t bits;
    uint64_t count; /* Of the bits that do not yet make a whole byte. */
} Bits;

/* A pair's quantization steps, in the order in which the transform leaves its results. */
typedef struct {
    __m256i half[8];
    __m256 inverse[8][2];
} Divisors;

/* For each vector of the zigzag order, the shuffle that takes its share from each column. */
typedef struct {
    __m256i from[8][8];
} Zigzag;

static void set_divisors(Divisors *d, const uint8_t *steps)
{
    int16_t half[8][8];
    float inverse[8][8];
    for (int k = 0; k < 64; k++) { /* The transform's results are eight times too large. */
        half[NATURAL_ORDER[k] % 8][NATURAL_ORDER[k] / 8] = (int16_t)(4 * steps[k]);
        /* Raised by more than rounding can lose, so that a multiple of the step divides evenly. */
        inverse[NATURAL_ORDER[k] % 8][NATURAL_ORDER[k] / 8] = 1.000001f / (float)(8 * steps[k]);
    }
    for (int i = 0; i < 8; i++) {
        d->half[i] = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)half[i]));
        for (int n = 0; n < 2; n++)
            d->inverse[i][n] = _mm256_broadcast_ps((const __m128 *)&inverse[i][4 * n]);
    }
}

static void set_zigzag(Zigzag *z)
{
    memset(z, 0x80, sizeof *z);
    for (int k = 0; k < 64; k++) {
        uint8_t *shuffle = (uint8_t *)&z->from[k / 8][NATURAL_ORDER[k] % 8] + k % 8 * 2;
        for (int n = 0; n < 2; n++)
            shuffle[n] = shuffle[16 + n] = (uint8_t)(NATURAL_ORDER[k] / 8 * 2 + n);
    }
}

/* (a * of_a + b * of_b + c * of_c + d * of_d + bias) >> shift, for each of sixteen numbers. */
INLINE __m256i mix(__m256i a, int16_t of_a, __m256i b, int16_t of_b, __m256i c, int16_t of_c,
                   __m256i d, int16_t of_d, int bias, int shift)
{
    __m256i low = _mm256_add_epi32(weighted(_mm256_unpacklo_epi16(a, b), of_a, of_b),
                                   _mm256_set1_epi32(bias));
    __m256i high = _mm256_add_epi32(weighted(_mm256_unpackhi_epi16(a, b), of_a, of_b),
                                    _mm256_set1_epi32(bias));
    if (of_c || of_d) {
        low = _mm256_add_epi32(low, weighted(_mm256_unpacklo_epi16(c, d), of_c, of_d));
        high = _mm256_add_epi32(high, weighted(_mm256_unpackhi_epi16(c, d), of_c, of_d));
    }
    return _mm256_packs_epi32(_mm256_srai_epi32(low, shift), _mm256_srai_epi32(high, shift));
}

/* Sixteen pixels to Y, Cb and Cr around 0, by JFIF's factors with 16 bits of fraction. A factor
 * that does not fit is halved, and its sample doubled. */
INLINE void to_ycc(const uint8_t *blue, ptrdiff_t plane, __m256i *ycc)
{
    __m256i bgr[3];
    for (int c = 0; c < 3; c++)
        bgr[c] = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)(blue + c * plane)));
    __m256i b = bgr[0], g = bgr[1], r = bgr[2];
    ycc[0] = mix(r, 19595, b, 7471, g, 19235, g, 19235, 32768 - (128 << 16), 16);
    /* Each row of factors adds up to zero, so two differences stand for the three colours. */
    ycc[1] =
        mix(_mm256_sub_epi16(b, r), 11059, _mm256_sub_epi16(b, g), 21709, b, 0, b, 0, 32767, 16);
    ycc[2] =
        mix(_mm256_sub_epi16(r, g), 27439, _mm256_sub_epi16(r, b), 5329, b, 0, b, 0, 32767, 16);
}

/* Chroma is the mean of four, rounded down and up in turn. */
INLINE void load_mcu(const uint8_t *blue, ptrdiff_t row, ptrdiff_t plane, __m256i *rows)
{
    for (int y = 0; y < 16; y += 2) {
        __m256i upper[3], lower[3];
        to_ycc(blue + y * row, plane, upper);
        to_ycc(blue + (y + 1) * row, plane, lower);
        rows[y] = upper[0];
        rows[y + 1] = lower[0];
        __m256i sums = _mm256_hadd_epi16(_mm256_add_epi16(upper[1], lower[1]),
                                         _mm256_add_epi16(upper[2], lower[2]));
        sums = _mm256_add_epi16(sums, _mm256_set1_epi32(2 << 16 | 1));
        rows[16 + y / 2] = _mm256_permute4x64_epi64(_mm256_srai_epi16(sums, 2), 0xD8);
    }
}

/* Down the eight vectors, with the weights that idct.c explains. The first pass keeps two bits of
 * fraction, and the second drops them. */
INLINE void forward(__m256i *v, bool is_first)
{
    const int shift = is_first ? 11 : 15, bias = 1 << (shift - 1);
    __m256i sum[4], d[4];
    for (int i = 0; i < 4; i++) {
        sum[i] = _mm256_add_epi16(v[i], v[7 - i]);
        d[i] = _mm256_sub_epi16(v[i], v[7 - i]);
    }
    __m256i outer = _mm256_add_epi16(sum[0], sum[3]), inner = _mm256_add_epi16(sum[1], sum[2]);
    v[0] = _mm256_add_epi16(outer, inner);
    v[4] = _mm256_sub_epi16(outer, inner);
    for (int i = 0; i < 8; i += 4)
        v[i] = is_first ? _mm256_slli_epi16(v[i], 2)
                        : _mm256_srai_epi16(_mm256_add_epi16(v[i], _mm256_set1_epi16(2)), 2);
    outer = _mm256_sub_epi16(sum[0], sum[3]);
    inner = _mm256_sub_epi16(sum[1], sum[2]);
    v[2] = mix(outer, 10703, inner, 4433, outer, 0, inner, 0, bias, shift);
    v[6] = mix(outer, 4433, inner, -10704, outer, 0, inner, 0, bias, shift);
    v[1] = mix(d[0], 11363, d[1], 9633, d[2], 6437, d[3], 2260, bias, shift);
    v[3] = mix(d[0], 9633, d[1], -2259, d[2], -11362, d[3], -6436, bias, shift);
    v[5] = mix(d[0], 6437, d[1], -11362, d[2], 2261, d[3], 9633, bias, shift);
    v[7] = mix(d[0], 2260, d[1], -6436, d[2], 9633, d[3], -11363, bias, shift);
}

INLINE __m256i quantized(__m256i v, const Divisors *d, int column)
{
    __m256i size = _mm256_add_epi16(_mm256_abs_epi16(v), d->half[column]);
    __m256i halves[2] = {_mm256_unpacklo_epi16(size, _mm256_setzero_si256()),
                         _mm256_unpackhi_epi16(size, _mm256_setzero_si256())};
    for (int n = 0; n < 2; n++)
        halves[n] = _mm256_cvttps_epi32(_mm256_cvtepi32_ps(halves[n]) * d->inverse[column][n]);
    return _mm256_sign_epi16(_mm256_packs_epi32(halves[0], halves[1]), v);
}

/* From a pair's rows to each block's coefficients in zigzag order. */
INLINE void transform_pair(__m256i *v, const Divisors *d, const Zigzag *z, int16_t (*blocks)[64])
{
    transpose(v);
    forward(v, true);
    transpose(v);
    forward(v, false);
    transpose(v);
    for (int i = 0; i < 8; i++)
        v[i] = quantized(v[i], d, i);
    for (int i = 0; i < 8; i++) {
        __m256i both = _mm256_setzero_si256();
        for (int column = 0; column < 8; column++)
            both |= _mm256_shuffle_epi8(v[column], z->from[i][column]);
        _mm256_storeu2_m128i((__m128i *)blocks[1] + i, (__m128i *)blocks[0] + i, both);
    }
}

/* A word holds a code above the 8 bits of its length. All eight bytes are always stored, which
 * spares a branch. */
INLINE void put(Bits *b, uint64_t word)
{
    b->bits = b->bits << (word & 63) | word >> 8;
    b->count += word & 63;
    uint64_t bytes = __builtin_bswap64(b->bits << (-b->count & 63));
    memcpy(b->out, &bytes, sizeof bytes);
    b->out += b->count / 8;
    b->count %= 8;
}

/* A value follows the code for its size and the zeros before it. A negative one is one less. */
INLINE void put_value(Bits *b, const uint32_t *codes, unsigned zeros, int value)
{
    unsigned size = (unsigned)(31 - __builtin_clz((unsigned)__builtin_abs(value) * 2 + 1));
    uint64_t code = codes[zeros * 16 + size],
             bits = _bzhi_u32((unsigned)(value - (value < 0)), size);
    put(b, (code >> 8 << size | bits) << 8 | ((code & 63) + size));
}

INLINE uint64_t nonzero(const int16_t *block)
{
    uint64_t zeros = 0;
    for (int n = 0; n < 2; n++) {
        const __m256i *half = (const __m256i *)block + 2 * n;
        __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(half[0], half[1]), 0xD8);
        bytes = _mm256_cmpeq_epi8(bytes, _mm256_setzero_si256());
        zeros |= (uint64_t)(uint32_t)_mm256_movemask_epi8(bytes) << 32 * n;
    }
    return ~zeros;
}

INLINE void put_block(Bits *b, const CodingTables *t, const int16_t *block, int *last_dc)
{
    put_value(b, t->dc_codes, 0, block[0] - *last_dc);
    *last_dc = block[0];
    unsigned next = 1;
    for (uint64_t left = nonzero(block) & ~1ull; left; left &= left - 1) {
        unsigned at = (unsigned)_tzcnt_u64(left), zeros = at - next;
        int value = block[at];
        next = at + 1;
        if (__builtin_expect(zeros < 16 && (unsigned)(value + SMALL_VALUE) < 2 * SMALL_VALUE, 1)) {
            put(b, t->small_values[zeros][value + SMALL_VALUE]);
            continue;
        }
        for (; zeros >= 16; zeros -= 16)
            put(b, t->ac_codes[SIXTEEN_ZEROS]);
        put_value(b, t->ac_codes, zeros, value);
    }
    if (next < 64)
        put(b, t->ac_codes[END_OF_BLOCK]);
}

/* Copies, with a zero after each 0xFF. It reads and writes up to 32 bytes past the ends. */
INLINE uint8_t *stuffed(const uint8_t *from, const uint8_t *end, uint8_t *out)
{
    while (from < end) {
        __m256i bytes = _mm256_loadu_si256((const __m256i *)from);
        _mm256_storeu_si256((__m256i *)out, bytes);
        ptrdiff_t plain = _tzcnt_u32(
            (unsigned)_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(-1))));
        if (plain >= end - from)
            return out + (end - from);
        from += plain;
        out += plain;
        if (plain < 32) {
            *out++ = *from++;
            *out++ = 0;
        }
    }
    return out;
}

size_t kernel_encode(const uint8_t *planes, int32_t width, int32_t height,
                     const CodingTables tables[2], uint8_t *scan, size_t room)
{
    Divisors divisors[2];
    Zigzag zigzag;
    set_divisors(&divisors[0], tables[0].steps);
    set_divisors(&divisors[1], tables[1].steps);
    set_zigzag(&zigzag);
    uint8_t unstuffed[MOST_MCU_BYTES] = {0}, *out = scan;
    Bits bits = {0};
    int last_dc[3] = {0};
    for (ptrdiff_t y = 0; y < height; y += 16)
        for (ptrdiff_t x = 0; x < width; x += 16) {
            if (room - (size_t)(out - scan) < MOST_MCU_BYTES)
                return 0;
            __m256i rows[24];
            _Alignas(32) int16_t blocks[6][64];
            load_mcu(planes + y * width + x, width, (ptrdiff_t)width * height, rows);
            for (int pair = 0; pair < 3; pair++)
                transform_pair(rows + 8 * pair, &divisors[pair / 2], &zigzag, blocks + 2 * pair);
            bits.out = unstuffed;
            for (int n = 0; n < 6; n++)
                put_block(&bits, &tables[n / 4], blocks[n], &last_dc[n < 4 ? 0 : n - 3]);
            if (x + 16 >= width && y + 16 >= height)
                put(&bits, 0x7F << 8 | 7); /* Ones fill the last byte. */
            out = stuffed(unstuffed, bits.out, out);
        }
    return (size_t)(out - scan);
}
