/* Turning, cropping and scaling an image row by row, to the bytes of OpenCV's INTER_LINEAR. */
#pragma once

#include "kernel.h"

typedef struct Resizer Resizer;

/* For a stored image of this size, with 1 or 3 planes. One plane may fill three channels.
 * NULL without memory, or if the request's part does not lie in the image. End it with free(). */
Resizer *resizer_create(const Request *request, int width, int height, int planes);

/* Rows are asked about in order, and each one that is wanted must be given. */
bool resizer_wants(const Resizer *r, int y);

/* The planes must stay as they are until the next row has been given too. */
void resizer_take(Resizer *r, int y, uint8_t *const planes[3]);
