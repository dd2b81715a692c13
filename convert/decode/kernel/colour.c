#include "colour.h"

#include <immintrin.h>

static inline __m256i load(const void *from) { return _mm256_loadu_si256(from); }
static inline __m256i widened(const void *from)
{
    return _mm256_cvtepu8_epi16(_mm_loadu_si128(from));
}
static inline __m256i thrice(__m256i v) { return _mm256_add_epi16(v, _mm256_add_epi16(v, v)); }

void repeat_samples(const uint8_t *restrict row, int count, uint8_t *restrict out)
{
    for (int x = 0; x < count; x++)
        out[2 * x] = out[2 * x + 1] = row[x];
}

void upsample(const uint8_t *near, const uint8_t *far, int count, int16_t *sums, uint8_t *out)
{
    /* The two halves of a sample round differently, so that neither way is favoured. */
    __m256i round_left = _mm256_set1_epi16(far ? 8 : 4),
            round_right = _mm256_set1_epi16(far ? 7 : 8);
    far = far ? far : near;
    for (int x = 0; x < count; x += 16)
        _mm256_storeu_si256((__m256i *)(sums + 1 + x),
                            _mm256_add_epi16(thrice(widened(near + x)), widened(far + x)));
    sums[0] = sums[1];
    sums[count + 1] = sums[count];
    for (int x = 0; x < count; x += 16) {
        __m256i own = thrice(load(sums + x + 1));
        __m256i left = _mm256_add_epi16(own, _mm256_add_epi16(load(sums + x), round_left));
        __m256i right = _mm256_add_epi16(own, _mm256_add_epi16(load(sums + x + 2), round_right));
        __m256i both =
            _mm256_srli_epi16(left, 4) | _mm256_slli_epi16(_mm256_srli_epi16(right, 4), 8);
        _mm256_storeu_si256((__m256i *)(out + 2 * x), both);
    }
}

/* JFIF's factors with 16 bits of fraction, each split into a whole number and a part that fits:
 * B = Y + 1.772 Cb,  G = Y - 0.34414 Cb - 0.71414 Cr,  R = Y + 1.402 Cr. */
static inline void convert(__m256i y, __m256i cb, __m256i cr, __m256i *bgr)
{
    const __m256i green = _mm256_set1_epi32(18734 << 16 | (uint16_t)-22554),
                  half = _mm256_set1_epi32(1 << 15);
    cb = _mm256_sub_epi16(cb, _mm256_set1_epi16(128));
    cr = _mm256_sub_epi16(cr, _mm256_set1_epi16(128));
    __m256i low = _mm256_add_epi32(_mm256_madd_epi16(_mm256_unpacklo_epi16(cb, cr), green), half);
    __m256i high = _mm256_add_epi32(_mm256_madd_epi16(_mm256_unpackhi_epi16(cb, cr), green), half);
    __m256i part = _mm256_packs_epi32(_mm256_srai_epi32(low, 16), _mm256_srai_epi32(high, 16));
    bgr[0] = _mm256_add_epi16(_mm256_add_epi16(y, _mm256_add_epi16(cb, cb)),
                              _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(-7471)));
    bgr[1] = _mm256_add_epi16(_mm256_sub_epi16(y, cr), part);
    bgr[2] = _mm256_add_epi16(_mm256_add_epi16(y, cr),
                              _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(13173)));
}

void to_bgr(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int count,
            uint8_t *const bgr[3])
{
    const __m256i zero = _mm256_setzero_si256();
    uint8_t *const to[3] = {bgr[0], bgr[1], bgr[2]};
    for (int x = 0; x < count; x += 32) {
        __m256i ys = load(y + x), cbs = load(cb + x), crs = load(cr + x), low[3], high[3];
        convert(_mm256_unpacklo_epi8(ys, zero), _mm256_unpacklo_epi8(cbs, zero),
                _mm256_unpacklo_epi8(crs, zero), low);
        convert(_mm256_unpackhi_epi8(ys, zero), _mm256_unpackhi_epi8(cbs, zero),
                _mm256_unpackhi_epi8(crs, zero), high);
        for (int c = 0; c < 3; c++)
            _mm256_storeu_si256((__m256i *)(to[c] + x), _mm256_packus_epi16(low[c], high[c]));
    }
}
