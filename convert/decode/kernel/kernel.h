/* The JPEG kernel's interface. library.py mirrors these structures. It has no global state. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))

typedef struct {
    int32_t width, height, components;
    int32_t is_progressive, has_exif, has_metadata;
} Summary;

typedef struct {
    uint8_t *pixels; /* The first pixel's blue or gray. */
    ptrdiff_t row_stride, pixel_stride, channel_stride;
    int32_t height, width, channels; /* It has 1 or 3. */
} Image;

/* An image is reduced and turned upright, and then a part of it is scaled to fill `into`. */
typedef struct {
    Image into;
    int32_t left, top, width, height;
    int32_t orientation; /* As in EXIF. */
    int32_t reduction;   /* 1, 2, 4 or 8, as in libjpeg-turbo's scaled decoding. */
    int32_t antialias;
} Request;

/* The widest build that this processor can run: 512, 256, or 0 for none. */
EXPORT int32_t kernel_vector_bits(void);

/* False unless the headers are those of a JPEG that the kernel takes. */
EXPORT bool kernel_summarize(const uint8_t *data, size_t size, Summary *summary);

/* A decoder is this many bytes, zero at first, which one thread at a time may use. */
EXPORT size_t kernel_decoder_size(void);

/* Returns the file's size through its end marker. Returns 0, and leaves the pixels undefined, if
 * the file is not plainly valid or memory runs out. Without a request, it only checks the file. */
EXPORT size_t kernel_decode(void *decoder, const uint8_t *data, size_t size,
                            const Request *request);

/* For pixels that are decoded already, so there is no reduction. False if memory runs out. */
EXPORT bool kernel_resize(const Image *from, const Request *request);

/* An encoder is this many bytes. Once it is prepared, threads may share it. */
EXPORT size_t kernel_encoder_size(void);

/* Takes the tables of `model`. False unless that is a baseline JPEG in 4:2:0. */
EXPORT bool kernel_prepare_encoder(void *encoder, const uint8_t *model, size_t size);

/* The image has three channels, and a pixel stride of 1. Returns the size of the scan, or 0 if it
 * may not fit. */
EXPORT size_t kernel_encode(void *encoder, const Image *image, uint8_t *scan, size_t room);

enum { LINEAR_WHITE = 16383 };

/* Changes the B, G and R of `image` in place. `shares` has what each level of each channel adds to
 * the three in linear light, and `levels` the level of each sum from 0 to LINEAR_WHITE. */
EXPORT void kernel_recolour(const Image *image, const int32_t shares[3][256][4],
                            const uint8_t *levels);

static inline int least(int a, int b) { return a < b ? a : b; }
static inline int most(int a, int b) { return a > b ? a : b; }
static inline int divide_up(int number, int by) { return (number + by - 1) / by; }
static inline int round_up(int number, int to) { return divide_up(number, to) * to; }
