/* The JPEG kernel's interface. library.py and encoder.py mirror these structures. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef struct {
    int32_t width, height, components;
    int32_t has_exif, has_metadata;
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
    size_t used; /* Once done: the file's size through its end marker. */
} Request;

enum { SMALL_VALUE = 64 };

/* How Y, or else Cb and Cr, are encoded. Each code lies above the 8 bits of its length. */
typedef struct {
    uint8_t steps[64]; /* In zigzag order. */
    uint32_t dc_codes[256], ac_codes[256];
    /* An AC code with the value's bits after it, by the zeros before and the value. */
    uint32_t small_values[16][2 * SMALL_VALUE];
} CodingTables;

/* Whether this processor can run the others. */
EXPORT bool kernel_supported(void);

/* False unless the headers are those of a JPEG that the kernel takes. */
EXPORT bool kernel_summarize(const uint8_t *data, size_t size, Summary *summary);

/* Works on several requests at once, and starts them in order. It is best to put long ones first.
 */
EXPORT void kernel_decode(Request *requests, size_t count);

/* The planes are B, G and R, with sides that are multiples of 16. Returns the size of the scan, or
 * 0 if it may not fit. */
EXPORT size_t kernel_encode(const uint8_t *planes, int32_t width, int32_t height,
                            const CodingTables tables[2], uint8_t *scan, size_t room);

enum { LINEAR_WHITE = 16383 };

/* Changes the B, G and R of `image` in place. `shares` has what each level of each channel adds to
 * the three in linear light, and `levels` the level of each sum from 0 to LINEAR_WHITE. */
EXPORT void kernel_recolour(const Request *image, const int32_t shares[3][256][4],
                            const uint8_t *levels);
