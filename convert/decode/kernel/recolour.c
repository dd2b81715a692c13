/* Converting pixels to sRGB by the tables that srgb.py makes from a colour profile. */
#include <immintrin.h>

#include "kernel.h"

static inline __m128i load(const int32_t *from) { return _mm_loadu_si128((const __m128i *)from); }

void kernel_recolour(const Image *image, const int32_t shares[3][256][4], const uint8_t *levels)
{
    const ptrdiff_t step = image->pixel_stride, green = image->channel_stride, red = 2 * green;
    const __m128i white = _mm_set1_epi16(LINEAR_WHITE);
    for (int y = 0; y < image->height; y++) {
        uint8_t *at = image->pixels + y * image->row_stride;
        for (int left = image->width; left; left--, at += step) {
            __m128i sum = _mm_add_epi32(load(shares[0][at[0]]), load(shares[1][at[green]]));
            sum = _mm_add_epi32(sum, load(shares[2][at[red]]));
            __m128i clipped = _mm_min_epu16(_mm_packus_epi32(sum, sum), white);
            uint64_t light = (uint64_t)_mm_cvtsi128_si64(clipped);
            at[0] = levels[(uint16_t)light];
            at[green] = levels[(uint32_t)light >> 16];
            at[red] = levels[(uint16_t)(light >> 32)];
        }
    }
}
