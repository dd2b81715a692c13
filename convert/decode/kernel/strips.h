/* From an image's coefficients to its finished pixels, a row of MCUs at a time.
 *
 * At most two such strips are held, so the samples stay in the cache. */
#pragma once

#include "arena.h"
#include "header.h"

typedef struct Strips Strips;

/* NULL if memory runs out, or for a request that does not fit the image. */
Strips *strips_create(Arena *arena, const Header *h, const Request *request);

/* The next MCUs, with 64 coefficients in zigzag order for each block. It zeroes them, and returns
 * false as `inverse_dct` does. */
bool strips_add(Strips *s, int16_t *blocks, int mcus);
