/* Decoding a progressive JPEG's scans (T.81, annex G).
 *
 * All scans go through the image together, a row of MCUs at a time, so only that row is held. */
#pragma once

#include "header.h"
#include "strips.h"

/* Returns the marker that ends the last scan. NULL if the scans are not plainly valid, or leave any
 * bit of a coefficient open: libjpeg-turbo then smooths the blocks. Without strips, they are only
 * checked. */
const uint8_t *decode_progressive(Arena *arena, Header *h, Strips *strips);
