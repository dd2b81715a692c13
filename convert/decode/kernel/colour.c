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

/* JFIF's factors with 16 bits of fraction, each split into a whole number and a part that fits:
 * B = Y + 1.772 Cb,  G = Y - 0.34414 Cb - 0.71414 Cr,  R = Y + 1.402 Cr. */
static inline void convert(Vector y, Vector cb, Vector cr, Vector *bgr)
{
    const Vector green = factors(-22554, 18734), half = V(set1_epi32)(1 << 15);
    cb = V(sub_epi16)(cb, V(set1_epi16)(128));
    cr = V(sub_epi16)(cr, V(set1_epi16)(128));
    Vector low = add_products(half, V(unpacklo_epi16)(cb, cr), green);
    Vector high = add_products(half, V(unpackhi_epi16)(cb, cr), green);
    Vector part = V(packs_epi32)(V(srai_epi32)(low, 16), V(srai_epi32)(high, 16));
    bgr[0] = V(add_epi16)(V(add_epi16)(y, V(add_epi16)(cb, cb)),
                          V(mulhrs_epi16)(cb, V(set1_epi16)(-7471)));
    bgr[1] = V(add_epi16)(V(sub_epi16)(y, cr), part);
    bgr[2] = V(add_epi16)(V(add_epi16)(y, cr), V(mulhrs_epi16)(cr, V(set1_epi16)(13173)));
}

void to_bgr(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int count,
            uint8_t *const bgr[3])
{
    const Vector zero = zeros();
    uint8_t *const to[3] = {bgr[0], bgr[1], bgr[2]};
    for (int x = 0; x < count; x += BYTES) {
        Vector ys = load(y + x), cbs = load(cb + x), crs = load(cr + x), low[3], high[3];
        convert(V(unpacklo_epi8)(ys, zero), V(unpacklo_epi8)(cbs, zero),
                V(unpacklo_epi8)(crs, zero), low);
        convert(V(unpackhi_epi8)(ys, zero), V(unpackhi_epi8)(cbs, zero),
                V(unpackhi_epi8)(crs, zero), high);
        for (int c = 0; c < 3; c++)
            store(to[c] + x, V(packus_epi16)(low[c], high[c]));
    }
}
