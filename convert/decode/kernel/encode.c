/* Coding B, G, R pixels as the scan of a 4:2:0 baseline JPEG, exactly as libjpeg-turbo does.
 *
 * An MCU is three pairs of blocks: the upper Y, the lower Y, and Cb beside Cr. A vector holds a row
 * of such a pair, for each MCU of a group. */
#include "blocks.h"
#include "header.h"
#include "huffman.h"

/* A block has 64 codes of at most 27 bits, and any byte may need a zero after it. */
enum { MOST_BLOCK_BYTES = 64 * 27 / 8, MOST_MCU_BYTES = 2 * (6 * MOST_BLOCK_BYTES + 1) + 64 };
enum { MCU_SIDE = 16, AC_RANGE = 1 << MOST_AC_BITS, GROUP = SHORTS / MCU_SIDE };

/* For each place in zigzag order, its place in a block's rows. */
static const uint8_t NATURAL_PLACE[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

/* A code, with any bits that follow it, above six bits for their length. */
typedef uint32_t Word;

typedef int16_t Mcu[6][64];

/* How Y, or else Cb and Cr, are coded. */
typedef struct {
    /* Quantization is an addition and two multiplications. */
    _Alignas(16) uint16_t bias[64], inverse[64], scale[64];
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
    c->bias[place] = (uint16_t)(divisor / 2 + (rest && rest <= divisor / 2));
    c->inverse[place] = (uint16_t)(inverse + (rest > divisor / 2));
    c->scale[place] = (uint16_t)(65536 >> shift);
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
INLINE Word word_for(const Word *codes, unsigned run, int value)
{
    unsigned size = (unsigned)(31 - __builtin_clz((unsigned)abs(value) * 2 + 1));
    Word code = codes[run * 16 + size], bits = _bzhi_u32((unsigned)(value - (value < 0)), size);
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
            for (unsigned run = 0; run < 16; run++)
                c->values[AC_RANGE + value][run] = word_for(c->ac, run, value);
    }
    return true;
}

/* (a * of_a + b * of_b + c * of_c + d * of_d + bias) >> shift, for each number. */
INLINE Vector mix(Vector a, int16_t of_a, Vector b, int16_t of_b, Vector c, int16_t of_c, Vector d,
                  int16_t of_d, int bias, unsigned char shift)
{
    Vector low = add_products(V(set1_epi32)(bias), V(unpacklo_epi16)(a, b), factors(of_a, of_b));
    Vector high = add_products(V(set1_epi32)(bias), V(unpackhi_epi16)(a, b), factors(of_a, of_b));
    if (of_c || of_d) {
        low = add_products(low, V(unpacklo_epi16)(c, d), factors(of_c, of_d));
        high = add_products(high, V(unpackhi_epi16)(c, d), factors(of_c, of_d));
    }
    return V(packs_epi32)(V(srai_epi32)(low, shift), V(srai_epi32)(high, shift));
}

/* Pixels to Y, Cb and Cr around 0, by JFIF's factors with 16 bits of fraction. A factor that does
 * not fit is halved, and its sample doubled. */
INLINE void to_ycc(const uint8_t *blue, ptrdiff_t plane, Vector *ycc)
{
    Vector b = widened(blue), g = widened(blue + plane), r = widened(blue + 2 * plane);
    ycc[0] = mix(r, 19595, b, 7471, g, 19235, g, 19235, 32768 - (128 << 16), 16);
    /* Each row of factors adds up to zero, so two differences stand for the three colours. */
    ycc[1] = mix(V(sub_epi16)(b, r), 11059, V(sub_epi16)(b, g), 21709, b, 0, b, 0, 32767, 16);
    ycc[2] = mix(V(sub_epi16)(r, g), 27439, V(sub_epi16)(r, b), 5329, b, 0, b, 0, 32767, 16);
}

/* Chroma is the mean of four, rounded down and up in turn. */
INLINE void load_group(const uint8_t *blue, ptrdiff_t row, ptrdiff_t plane, Vector *rows)
{
    for (int y = 0; y < 16; y += 2) {
        Vector upper[3], lower[3];
        to_ycc(blue + y * row, plane, upper);
        to_ycc(blue + (y + 1) * row, plane, lower);
        rows[y] = upper[0];
        rows[y + 1] = lower[0];
        Vector sums =
            sums_of_two(V(add_epi16)(upper[1], lower[1]), V(add_epi16)(upper[2], lower[2]));
        sums = V(add_epi16)(sums, V(set1_epi32)(2 << 16 | 1));
        rows[16 + y / 2] = middles_swapped(V(srai_epi16)(sums, 2));
    }
}

/* For a group of which only this much lies in the image. As in libjpeg-turbo, the last pixels are
 * repeated, but below the image chroma repeats its own last row. */
static void load_edge(const uint8_t *blue, const Image *image, int width, int height, Vector *rows)
{
    uint8_t whole[3][MCU_SIDE][SHORTS];
    for (int c = 0; c < 3; c++)
        for (int y = 0; y < MCU_SIDE; y++) {
            const uint8_t *row =
                blue + c * image->channel_stride + least(y, height - 1) * image->row_stride;
            memset(whole[c][y], row[width - 1], SHORTS);
            memcpy(whole[c][y], row, (size_t)width);
        }
    load_group((const uint8_t *)whole, SHORTS, sizeof whole[0], rows);
    for (int y = divide_up(height, 2); y < 8; y++)
        rows[16 + y] = rows[16 + y - 1];
}

/* Down the eight vectors, with the weights that idct.c explains. The first pass keeps two bits of
 * fraction, and the second drops them. */
INLINE void forward(Vector *v, bool is_first)
{
    const unsigned char shift = is_first ? 11 : 15;
    const int bias = 1 << (shift - 1);
    Vector sum[4], d[4];
    for (int i = 0; i < 4; i++) {
        sum[i] = V(add_epi16)(v[i], v[7 - i]);
        d[i] = V(sub_epi16)(v[i], v[7 - i]);
    }
    Vector outer = V(add_epi16)(sum[0], sum[3]), inner = V(add_epi16)(sum[1], sum[2]);
    v[0] = V(add_epi16)(outer, inner);
    v[4] = V(sub_epi16)(outer, inner);
    for (int i = 0; i < 8; i += 4)
        v[i] = is_first ? V(slli_epi16)(v[i], 2)
                        : V(srai_epi16)(V(add_epi16)(v[i], V(set1_epi16)(2)), 2);
    outer = V(sub_epi16)(sum[0], sum[3]);
    inner = V(sub_epi16)(sum[1], sum[2]);
    v[2] = mix(outer, 10703, inner, 4433, outer, 0, inner, 0, bias, shift);
    v[6] = mix(outer, 4433, inner, -10704, outer, 0, inner, 0, bias, shift);
    v[1] = mix(d[0], 11363, d[1], 9633, d[2], 6437, d[3], 2260, bias, shift);
    v[3] = mix(d[0], 9633, d[1], -2259, d[2], -11362, d[3], -6436, bias, shift);
    v[5] = mix(d[0], 6437, d[1], -11362, d[2], 2261, d[3], 9633, bias, shift);
    v[7] = mix(d[0], 2260, d[1], -6436, d[2], 9633, d[3], -11363, bias, shift);
}

INLINE Vector quantized(Vector v, const Coding *c, int row)
{
    Vector size = V(add_epi16)(V(abs_epi16)(v), for_each_block(c->bias + 8 * row));
    size = V(mulhi_epu16)(size, for_each_block(c->inverse + 8 * row));
    return with_sign(V(mulhi_epu16)(size, for_each_block(c->scale + 8 * row)), v);
}

/* From the rows of one pair of each MCU to its blocks' coefficients, in zigzag order. */
static void transform_pair(const Vector *rows, const Coding *c, int pair, Mcu *mcus)
{
    Vector v[8];
    for (int i = 0; i < 8; i++)
        v[i] = rows[i];
    transpose(v);
    forward(v, true);
    transpose(v);
    forward(v, false);
    for (int i = 0; i < 8; i++)
        v[i] = quantized(v[i], c, i);
    int16_t *blocks[VECTOR_LANES];
    for (int n = 0; n < VECTOR_LANES; n++)
        blocks[n] = mcus[n / 2][2 * pair + n % 2];
    store_blocks(v, NATURAL_PLACE, blocks);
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

/* For each of the coefficients that are `left`, 16 times its value plus the zeros before it. A zero
 * follows them. False if a run is too long for one symbol, or without the instructions for this. */
INLINE bool list_values(const int16_t *block, uint64_t left, int16_t *list)
{
#ifdef __AVX512VBMI2__
    const Vector one = V(set1_epi8)(1);
    const Vector places = V(set_epi64)(0x3F3E3D3C3B3A3938, 0x3736353433323130, 0x2F2E2D2C2B2A2928,
                                       0x2726252423222120, 0x1F1E1D1C1B1A1918, 0x1716151413121110,
                                       0x0F0E0D0C0B0A0908, 0x0706050403020100);
    const uint64_t used = _bzhi_u64(~0ull, (unsigned)__builtin_popcountll(left));
    Vector at = V(maskz_compress_epi8)(left, places);
    Vector before = V(maskz_permutexvar_epi8)(~1ull, V(sub_epi8)(places, one), at);
    Vector runs = V(sub_epi8)(at, V(add_epi8)(before, one));
    for (int n = 0; n < 64; n += 32) {
        Vector own = widened((uint8_t *)&at + n);
        Vector values = V(permutex2var_epi16)(load(block), own, load(block + 32));
        store(list + n, V(maskz_add_epi16)((uint32_t)(used >> n), V(slli_epi16)(values, 4),
                                           widened((uint8_t *)&runs + n)));
    }
    return !V(cmpgt_epi8_mask)(runs, V(set1_epi8)(15));
#else
    (void)block, (void)left, (void)list;
    return false;
#endif
}

/* The zero after the list stands for the end of the block, which a full one does not need. */
INLINE void put_list(Bits *b, const Coding *c, const int16_t *list, uint64_t left)
{
    const Word *words = (const Word *)c->values + 16 * AC_RANGE;
    const int count = __builtin_popcountll(left) + !(left >> 63);
    for (int n = 1; n < count; n += 2) {
        put(b, words[list[n - 1]]);
        put(b, words[list[n]]);
        flush(b);
    }
    put(b, words[list[count - 1]] * (unsigned)(count % 2));
    flush(b);
}

/* `left` has a bit for each AC coefficient that is not zero. `list` may be NULL. */
INLINE void put_block(Bits *b, const Coding *c, const int16_t *block, uint64_t left,
                      const int16_t *list, int *last_dc)
{
    size_t last = 0;
    put(b, word_for(c->dc, 0, block[0] - *last_dc));
    flush(b);
    *last_dc = block[0];
    if (list) {
        put_list(b, c, list, left);
        return;
    }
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

/* The coefficients of the group that has this pixel at its top left. */
static void transform_group(const Image *image, int x, int y, const Coding *codings, Mcu *mcus)
{
    const uint8_t *blue = image->pixels + y * image->row_stride + x;
    const int width = least(image->width - x, SHORTS), height = least(image->height - y, MCU_SIDE);
    const bool is_whole = width == SHORTS && height == MCU_SIDE;
    Vector rows[24];
    if (is_whole)
        load_group(blue, image->row_stride, image->channel_stride, rows);
    else
        load_edge(blue, image, width, height, rows);
    for (int pair = 0; pair < 3; pair++)
        transform_pair(rows + 8 * pair, &codings[pair / 2], pair, mcus);
    for (int m = 0; !is_whole && m < GROUP; m++)
        for (int n = 1; n < 4; n++) /* A block wholly outside has only the DC of the one before. */
            if (m * MCU_SIDE + n % 2 * 8 >= width || n / 2 * 8 >= height) {
                memset(mcus[m][n], 0, sizeof mcus[m][n]);
                mcus[m][n][0] = mcus[m][n - 1][0];
            }
}

size_t kernel_encode(void *encoder, const Image *image, uint8_t *scan, size_t room)
{
    const Coding *codings = first_line(encoder);
    uint8_t unstuffed[GROUP * MOST_MCU_BYTES] = {0}, *out = scan;
    Bits bits = {0};
    int last_dc[3] = {0};
    for (int y = 0; y < image->height; y += MCU_SIDE)
        for (int x = 0; x < image->width; x += SHORTS) {
            const int count = least(divide_up(image->width - x, MCU_SIDE), GROUP);
            if (room - (size_t)(out - scan) < (size_t)count * MOST_MCU_BYTES)
                return 0;
            _Alignas(BYTES) Mcu mcus[GROUP], lists[GROUP];
            transform_group(image, x, y, codings, mcus);
            /* Known early, so that a loop's mispredicted end costs little. */
            uint64_t masks[GROUP][6];
            bool is_listed[GROUP][6];
            for (int m = 0; m < GROUP; m++)
                for (int n = 0; n < 6; n++) {
                    masks[m][n] = nonzero(mcus[m][n]) & ~1ull;
                    is_listed[m][n] = list_values(mcus[m][n], masks[m][n], lists[m][n]);
                }
            bits.out = unstuffed;
            for (int m = 0; m < count; m++)
                for (int n = 0; n < 6; n++)
                    put_block(&bits, &codings[n / 4], mcus[m][n], masks[m][n],
                              is_listed[m][n] ? lists[m][n] : NULL, &last_dc[most(n - 3, 0)]);
            if (x + SHORTS >= image->width && y + MCU_SIDE >= image->height) {
                put(&bits, 0x7F << 6 | 7); /* Ones fill the last byte. */
                flush(&bits);
            }
            out = stuffed(unstuffed, bits.out, out);
        }
    return (size_t)(out - scan);
}
