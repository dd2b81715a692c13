/* Coding B, G, R pixels as the scan of a 4:2:0 baseline JPEG, exactly as libjpeg-turbo does.
 *
 * An MCU is three pairs of blocks: the upper Y, the lower Y, and Cb beside Cr. */
#include "blocks.h"
#include "header.h"
#include "huffman.h"

/* A block has 64 codes of at most 27 bits, and any byte may need a zero after it. */
enum { MOST_BLOCK_BYTES = 64 * 27 / 8, MOST_MCU_BYTES = 2 * (6 * MOST_BLOCK_BYTES + 1) + 64 };
enum { MCU_SIDE = 16, AC_RANGE = 1 << MOST_AC_BITS };

/* A code, with any bits that follow it, above six bits for their length. */
typedef uint32_t Word;

/* How Y, or else Cb and Cr, are coded. */
typedef struct {
    /* Quantization is an addition and two multiplications. These lie as a pair's rows do. */
    _Alignas(32) uint16_t bias[128];
    uint16_t inverse[128], scale[128];
    Word dc[256], ac[256];
    Word values[2 * AC_RANGE][16]; /* For each AC value, after each run of zeros. */
} Coding;

typedef struct {
    uint8_t *out;
    uint64_t bits;
    uint64_t count; /* Its low six bits count those that are not yet stored. */
} Bits;

/* The inverse is rounded to the nearest. If that is down, the bias makes up for it. */
static void set_divisor(Coding *c, int place, unsigned divisor)
{
    unsigned shift = 31 - (unsigned)__builtin_clz(divisor - 1);
    unsigned inverse = (65536u << shift) / divisor, rest = (65536u << shift) % divisor;
    for (int at = place / 8 * 16 + place % 8, n = 0; n < 2; n++, at += 8) {
        c->bias[at] = (uint16_t)(divisor / 2 + (rest && rest <= divisor / 2));
        c->inverse[at] = (uint16_t)(inverse + (rest > divisor / 2));
        c->scale[at] = (uint16_t)(65536 >> shift);
    }
}

static void set_words(Word *words, const uint8_t *table)
{
    const uint8_t *symbol = table + 16;
    memset(words, 0, 256 * sizeof *words);
    for (unsigned length = 1, code = 0; length <= 16; length++, code *= 2)
        for (int n = table[length - 1]; n; n--)
            words[*symbol++] = code++ << 6 | length;
}

/* A value follows the code for its size and the zeros before it. A negative one is one less. */
INLINE Word word_for(const Word *codes, unsigned zeros, int value)
{
    unsigned size = (unsigned)(31 - __builtin_clz((unsigned)abs(value) * 2 + 1));
    Word code = codes[zeros * 16 + size], bits = _bzhi_u32((unsigned)(value - (value < 0)), size);
    return (code >> 6 << size | bits) << 6 | (code % 64 + size);
}

size_t kernel_encoder_size(void) { return 2 * sizeof(Coding) + CACHE_LINE; }

bool kernel_prepare_encoder(void *encoder, const uint8_t *model, size_t size)
{
    Header h;
    if (!read_header(model, size, &h) || h.is_progressive || mcu_blocks(&h) != 6)
        return false;
    for (int n = 0; n < 2; n++) {
        Coding *c = (Coding *)first_line(encoder) + n;
        for (int k = 0; k < 64; k++) {
            unsigned step = h.quantization[h.component[n].quantization][k];
            if (step < 1 || step > 255)
                return false;
            set_divisor(c, NATURAL_PLACE[k], 8 * step); /* The transform's results are so large. */
        }
        set_words(c->dc, h.scan.dc[n]);
        set_words(c->ac, h.scan.ac[n]);
        for (int value = -AC_RANGE; value < AC_RANGE; value++)
            for (unsigned zeros = 0; zeros < 16; zeros++)
                c->values[AC_RANGE + value][zeros] = word_for(c->ac, zeros, value);
    }
    return true;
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

/* For an MCU of which only this much lies in the image. As in libjpeg-turbo, the last pixels are
 * repeated, but below the image chroma repeats its own last row. */
static void load_edge(const uint8_t *blue, const Image *image, int width, int height, __m256i *rows)
{
    uint8_t whole[3][MCU_SIDE][MCU_SIDE];
    for (int c = 0; c < 3; c++)
        for (int y = 0; y < MCU_SIDE; y++) {
            const uint8_t *row =
                blue + c * image->channel_stride + least(y, height - 1) * image->row_stride;
            memset(whole[c][y], row[width - 1], MCU_SIDE);
            memcpy(whole[c][y], row, (size_t)width);
        }
    load_mcu((const uint8_t *)whole, MCU_SIDE, sizeof whole[0], rows);
    for (int y = divide_up(height, 2); y < 8; y++)
        rows[16 + y] = rows[16 + y - 1];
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

INLINE __m256i quantized(__m256i v, const Coding *c, int row)
{
    __m256i size = _mm256_add_epi16(_mm256_abs_epi16(v), ((const __m256i *)c->bias)[row]);
    size = _mm256_mulhi_epu16(size, ((const __m256i *)c->inverse)[row]);
    return _mm256_sign_epi16(_mm256_mulhi_epu16(size, ((const __m256i *)c->scale)[row]), v);
}

/* From a pair's rows to each block's coefficients in zigzag order. */
static void transform_pair(const __m256i *rows, const Coding *c, int16_t (*blocks)[64])
{
    __m256i v[8];
    for (int i = 0; i < 8; i++)
        v[i] = rows[i];
    transpose(v);
    forward(v, true);
    transpose(v);
    forward(v, false);
    for (int i = 0; i < 8; i++)
        v[i] = quantized(v[i], c, i);
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        const uint8_t *at = NATURAL_PLACE + 8 * i;
        _mm256_storeu2_m128i((__m128i *)blocks[1] + i, (__m128i *)blocks[0] + i,
                             pick(v, at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]));
    }
}

/* Two words fit between flushes. */
INLINE void put(Bits *b, uint64_t word)
{
    b->bits = b->bits << word % 64 | word >> 6;
    b->count += word;
}

/* All eight bytes are always stored, which spares a branch. */
INLINE void flush(Bits *b)
{
    uint64_t bytes = __builtin_bswap64(b->bits << -b->count % 64);
    memcpy(b->out, &bytes, sizeof bytes);
    b->out += b->count % 64 / 8;
    b->count %= 8;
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

/* The first of the coefficients that are `left`. `last` is the place of the one before. */
INLINE void put_next(Bits *b, const Coding *c, const int16_t *block, uint64_t *left, size_t *last)
{
    size_t at = _tzcnt_u64(*left), distance = at - *last;
    for (; __builtin_expect(distance > 16, 0); distance -= 16) {
        put(b, c->ac[SIXTEEN_ZEROS]);
        flush(b);
    }
    put(b, c->values[AC_RANGE + (ptrdiff_t)block[at]][distance - 1]);
    *last = at;
    *left &= *left - 1;
}

/* `left` has a bit for each AC coefficient that is not zero. */
INLINE void put_block(Bits *b, const Coding *c, const int16_t *block, uint64_t left, int *last_dc)
{
    size_t last = 0;
    put(b, word_for(c->dc, 0, block[0] - *last_dc));
    flush(b);
    *last_dc = block[0];
    for (int pairs = __builtin_popcountll(left) / 2; pairs; pairs--) {
        put_next(b, c, block, &left, &last);
        put_next(b, c, block, &left, &last);
        flush(b);
    }
    if (left)
        put_next(b, c, block, &left, &last);
    put(b, last < 63 ? c->ac[END_OF_BLOCK] : 0);
    flush(b);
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

/* The coefficients of the MCU that has this pixel at its top left. */
static void transform_mcu(const Image *image, int x, int y, const Coding *codings,
                          int16_t (*blocks)[64])
{
    const uint8_t *blue = image->pixels + y * image->row_stride + x;
    const int width = least(image->width - x, MCU_SIDE),
              height = least(image->height - y, MCU_SIDE);
    __m256i rows[24];
    if (width == MCU_SIDE && height == MCU_SIDE)
        load_mcu(blue, image->row_stride, image->channel_stride, rows);
    else
        load_edge(blue, image, width, height, rows);
    for (int pair = 0; pair < 3; pair++)
        transform_pair(rows + 8 * pair, &codings[pair / 2], blocks + 2 * pair);
    for (int n = 1; n < 4; n++) /* A block wholly outside has only the DC of the one before. */
        if (n % 2 * 8 >= width || n / 2 * 8 >= height) {
            memset(blocks[n], 0, sizeof blocks[n]);
            blocks[n][0] = blocks[n - 1][0];
        }
}

size_t kernel_encode(void *encoder, const Image *image, uint8_t *scan, size_t room)
{
    const Coding *codings = first_line(encoder);
    uint8_t unstuffed[MOST_MCU_BYTES] = {0}, *out = scan;
    Bits bits = {0};
    int last_dc[3] = {0};
    for (int y = 0; y < image->height; y += MCU_SIDE)
        for (int x = 0; x < image->width; x += MCU_SIDE) {
            if (room - (size_t)(out - scan) < MOST_MCU_BYTES)
                return 0;
            _Alignas(32) int16_t blocks[6][64];
            transform_mcu(image, x, y, codings, blocks);
            uint64_t masks[6]; /* Known early, so that a loop's mispredicted end costs little. */
            for (int n = 0; n < 6; n++)
                masks[n] = nonzero(blocks[n]) & ~1ull;
            bits.out = unstuffed;
            for (int n = 0; n < 6; n++)
                put_block(&bits, &codings[n / 4], blocks[n], masks[n], &last_dc[most(n - 3, 0)]);
            if (x + MCU_SIDE >= image->width && y + MCU_SIDE >= image->height) {
                put(&bits, 0x7F << 6 | 7); /* Ones fill the last byte. */
                flush(&bits);
            }
            out = stuffed(unstuffed, bits.out, out);
        }
    return (size_t)(out - scan);
}
