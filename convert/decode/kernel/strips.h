/* From an image's coefficients to its finished pixels, a row of MCUs at a time.
 *
 * Only two such strips are ever held, so the samples stay in the cache. */
#pragma once

#include "header.h"

typedef struct Strips Strips;

/* NULL without memory, or for a request that does not fit the image. Both must outlive it. */
Strips *strips_create(const Header *h, const Request *request);
void strips_destroy(Strips *s);

/* A chunk of `count` MCUs, of which the first is at `column` in this row of MCUs. It zeroes the
 * coefficients, and returns false as `inverse_dct` does. */
bool strips_add(Strips *s, int16_t *coefficients, int row, int column, int count);
