/* The JPEG kernel's interface. library.py mirrors these structures. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef struct {
    int32_t width, height, components;
    int32_t has_exif;
} Summary;

typedef struct {
    const uint8_t *data;
    size_t size;
    /* Where the first pixel's blue or gray goes. With NULL, the file is only checked. */
    uint8_t *pixels;
    ptrdiff_t row_stride, pixel_stride, channel_stride;
    int32_t channels;    /* 1 or 3. */
    int32_t orientation; /* As in EXIF. */
    /* This part of the upright image is scaled to width x height. */
    int32_t source_left, source_top, source_width, source_height;
    int32_t width, height;
    /* Set if the file is plainly valid. Otherwise the pixels are undefined. */
    int32_t done;
} Request;

/* Whether this processor can run the other two. */
EXPORT bool kernel_supported(void);

/* False unless the headers are those of a JPEG that the kernel takes. */
EXPORT bool kernel_summarize(const uint8_t *data, size_t size, Summary *summary);

/* Works on several requests at once, and starts them in order. It is best to put long ones first.
 */
EXPORT void kernel_decode(Request *requests, size_t count);
