/* The inverse DCT, to the same samples as libjpeg-turbo's accurate integer one and its reduced
 * ones. */
#pragma once

#include "kernel.h"

/* In the order in which the transform takes its terms. */
typedef struct {
    _Alignas(16) int16_t step[64];
    int16_t largest[64]; /* The largest coefficient that may be multiplied by it. */
    bool may_overflow;   /* Whether a product can pass 16 bits. */
} Quantization;

void set_quantization(Quantization *q, const uint16_t *steps);

/* Blocks that lie side by side in the image. Each has its coefficients in zigzag order. */
typedef struct {
    int16_t *first;
    int count;
    ptrdiff_t to_second, to_third;
} Blocks;

/* Writes `side` rows of `side` samples for each block, and zeroes the blocks. It may write the
 * samples of four more.
 *
 * False if a number grows so large that libjpeg-turbo's C and SIMD code may overflow differently.
 * No encoder makes such numbers from pixels. */
bool inverse_dct(Blocks blocks, const Quantization *q, int side, uint8_t *to, ptrdiff_t stride);
