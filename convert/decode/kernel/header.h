/* A JPEG's segments, apart from the data of its scans (ITU-T T.81, annex B). */
#pragma once

#include "kernel.h"

enum { END_OF_IMAGE = 0xD9 };

typedef struct {
    int components, component[3]; /* Their places in the frame, in rising order. */
    /* Each one's Huffman tables: sixteen counts, and then the symbols. NULL if not defined. */
    const uint8_t *dc[3], *ac[3];
    int first, last;         /* Its band of coefficients, in zigzag order. */
    int shift_before, shift; /* How many of their low bits were missing, and will be. */
    int restart_interval;
    const uint8_t *data;
} Scan;

typedef struct {
    int width, height, components;
    int across, down; /* The luma blocks in an MCU. Each chroma component has one. */
    bool is_progressive, has_exif, has_metadata;
    struct {
        uint8_t id, quantization;
    } component[3];
    uint16_t quantization[4][64]; /* In zigzag order. */
    const uint8_t *huffman[2][4]; /* For DC, and for AC. */
    Scan scan;                    /* The latest. */
    const uint8_t *end;
} Header;

/* Reads through the first scan's header. False for anything but an 8-bit JPEG in gray or YCbCr,
 * with Huffman codes, that is progressive or has one scan. */
bool read_header(const uint8_t *data, size_t size, Header *h);

/* From the marker that ends a scan through the next one's header. False unless only Huffman tables
 * and restart intervals lie between them. */
bool read_next_scan(const uint8_t *at, Header *h);

static inline int mcus_across(const Header *h) { return divide_up(h->width, 8 * h->across); }
static inline int mcus_down(const Header *h) { return divide_up(h->height, 8 * h->down); }
static inline int luma_blocks(const Header *h) { return h->across * h->down; }
static inline int mcu_blocks(const Header *h) { return luma_blocks(h) + h->components - 1; }

/* Where a component's blocks begin among those of an MCU. */
static inline int first_block(const Header *h, int c) { return c ? luma_blocks(h) + c - 1 : 0; }
