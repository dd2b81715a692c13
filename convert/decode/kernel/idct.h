/* The inverse DCT, to the same samples as libjpeg-turbo's accurate integer one. */
#pragma once

#include "header.h"

/* The quantization steps of two blocks, laid out as their coefficients are. */
typedef struct {
    int16_t step[128];
    int16_t largest[128]; /* The largest coefficient that may be multiplied by it. */
} Quantization;

/* `which` is 0 or 1, and `steps` are in zigzag order. */
void set_quantization(Quantization *q, int which, const uint16_t *steps);

/* Writes two blocks of samples, and zeroes the coefficients.
 *
 * False if a number grows so large that libjpeg-turbo's C and SIMD code may overflow differently.
 * No encoder makes such numbers from pixels. */
bool inverse_dct(int16_t *pair, const Quantization *q, uint8_t *first, uint8_t *second,
                 ptrdiff_t stride);
