/* Scaling with a triangle filter as wide as the reduction, to the bytes of decode/antialias.py.
 *
 * It filters down the upright image first and then across, and rounds to bytes after each. Only the
 * rows under the filter are held. */
#pragma once

#include "output.h"

typedef struct Antialias Antialias;

/* It also makes the ring in which it is to be given the rows. NULL if memory runs out. */
Antialias *antialias_create(Arena *arena, Output *output, Rows *input);
void antialias_take(Antialias *a, int y);
