/* Turning, cropping and scaling an image that arrives row by row. */
#pragma once

#include "output.h"

typedef struct Resizer Resizer;

/* For a stored image of this size, with 1 or 3 planes. NULL if memory runs out, or if the request's
 * part does not lie in the image. */
Resizer *resizer_create(Arena *arena, const Request *request, int width, int height, int planes);

/* The part of the stored image that it needs. Rows and samples are counted from its corner. */
Mapping resizer_mapping(const Resizer *r);

/* Rows are asked about in order. One that is wanted must be put in `planes`, and then be taken. */
bool resizer_wants(const Resizer *r, int y, uint8_t *planes[3]);
void resizer_take(Resizer *r, int y);

/* All the rows, from the stored image. */
void resizer_take_image(Resizer *r, const Image *image);
