#include "colour.h"

#include "vector.h"

static inline Vector thrice(Vector v) { return V(add_epi16)(v, V(add_epi16)(v, v)); }

void repeat_samples(const uint8_t *restrict row, int count, uint8_t *restrict out)
{
    for (int x = 0; x < count; x++)
        out[2 * x] = out[2 * x + 1] = row[x];
}

void upsample(const uint8_t *near, const uint8_t *far, int count, int16_t *sums, uint8_t *out)
{
    /* The two halves of a sample round differently, so that neither way is favoured. */
    Vector round_left = V(set1_epi16)(far ? 8 : 4), round_right = V(set1_epi16)(far ? 7 : 8);
    far = far ? far : near;
    for (int x = 0; x < count; x += SHORTS)
        store(sums + 1 + x, V(add_epi16)(thrice(widened(near + x)), widened(far + x)));
    sums[0] = sums[1];
    sums[count + 1] = sums[count];
    for (int x = 0; x < count; x += SHORTS) {
        Vector own = thrice(load(sums + x + 1));
        Vector left = V(add_epi16)(own, V(add_epi16)(load(sums + x), round_left));
        Vector right = V(add_epi16)(own, V(add_epi16)(load(sums + x + 2), round_right));
        Vector both = V(srli_epi16)(left, 4) | V(slli_epi16)(V(srli_epi16)(right, 4), 8);
        store(out + 2 * x, both);
    }
}

/* JFIF's factors, which round as they do with 16 bits of fraction. The chroma comes doubled.
 * B = Y + 1.772 Cb,  G = Y - 0.34414 Cb - 0.71414 Cr,  R = Y + 1.402 Cr. */
static inline void convert(Vector y, Vector cb, Vector cr, Vector *bgr)
{
    const Vector green = factors(-11277, -23401), half = V(set1_epi32)(1 << 15);
    Vector low = add_products(half, V(unpacklo_epi16)(cb, cr), green);
    Vector high = add_products(half, V(unpackhi_epi16)(cb, cr), green);
    bgr[0] = V(add_epi16)(y, V(mulhrs_epi16)(cb, V(set1_epi16)(29033)));
    bgr[1] = V(add_epi16)(y, V(packs_epi32)(V(srai_epi32)(low, 16), V(srai_epi32)(high, 16)));
    bgr[2] = V(add_epi16)(y, V(mulhrs_epi16)(cr, V(set1_epi16)(22970)));
}

/* Twice the distance from gray, of the even samples or the odd ones. */
static inline Vector doubled(Vector chroma, bool odd)
{
    return V(maddubs_epi16)(V(set1_epi16)(odd ? 2 << 8 : 2), chroma ^ V(set1_epi8)(-128));
}

void to_bgr(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int count,
            uint8_t *const bgr[3])
{
    const __m128i in_turn = _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
    uint8_t *const to[3] = {bgr[0], bgr[1], bgr[2]};
    for (int x = 0; x < count; x += BYTES) {
        Vector ys = load(y + x), cbs = load(cb + x), crs = load(cr + x), even[3], odd[3];
        convert(ys & V(set1_epi16)(255), doubled(cbs, false), doubled(crs, false), even);
        convert(V(srli_epi16)(ys, 8), doubled(cbs, true), doubled(crs, true), odd);
        for (int c = 0; c < 3; c++)
            store(to[c] + x,
                  V(shuffle_epi8)(V(packus_epi16)(even[c], odd[c]), in_each_lane(in_turn)));
    }
}
