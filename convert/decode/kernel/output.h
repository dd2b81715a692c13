/* Putting an image's finished lines in their place, upright and with the caller's strides.
 *
 * All the steps before this one work on the image as its file stores it, from the top down. */
#pragma once

#include "rows.h"

/* `length` stored samples from `start` on are scaled to `count`. */
typedef struct {
    int start, length, count;
    bool is_reversed; /* In the upright image. */
} Axis;

typedef struct {
    Axis x, y;
    bool is_transposed; /* A stored row is a column of the upright image. */
    int planes;         /* 1 or 3. One plane may fill three channels. */
} Mapping;

typedef struct {
    Image into;
    Mapping m;
    Rows band, turned;
    int lines_done;
} Output;

/* False if memory runs out. */
bool output_create(Arena *arena, Output *o, const Image *into, const Mapping *m);

/* Where the next line is to be made. */
uint8_t *output_line(const Output *o, int plane);
void output_add_line(Output *o);
