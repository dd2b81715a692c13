/* Scaling to the bytes of OpenCV's INTER_LINEAR. */
#pragma once

#include "output.h"

typedef struct Linear Linear;

/* It also makes the ring in which it is to be given the rows. NULL if memory runs out. */
Linear *linear_create(Arena *arena, Output *output, Rows *input);
bool linear_wants(const Linear *l, int y);
void linear_take(Linear *l, int y);
