/* From a row of Y, Cb and Cr to one of B, G and R, as libjpeg-turbo computes it.
 *
 * These work on whole vectors, so every row needs ROW_SLACK bytes after its end. */
#pragma once

#include "kernel.h"

/* Doubles a row of chroma without a filter. */
void repeat_samples(const uint8_t *restrict row, int count, uint8_t *restrict out);

/* Doubles a row of chroma with the triangle filter. For 4:2:0, `far` is the second nearest row, and
 * otherwise NULL. `sums` has room for `count` numbers and the slack. */
void upsample(const uint8_t *near, const uint8_t *far, int count, int16_t *sums, uint8_t *out);

void to_bgr(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int count,
            uint8_t *const bgr[3]);
