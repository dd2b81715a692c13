/* A JPEG's segments up to its scan (ITU-T T.81, annex B). */
#pragma once

#include "kernel.h"

enum { HUFFMAN_TABLES = 8, FIRST_AC_TABLE = 4 };

typedef struct {
    uint8_t id, quantization, dc, ac; /* The last three are the numbers of its tables. */
} Component;

typedef struct {
    int width, height, components;
    int across, down; /* The luma blocks in an MCU. Each chroma component has one. */
    int restart_interval;
    bool has_exif, has_metadata;
    Component component[3];
    uint16_t quantization[4][64];           /* In zigzag order. */
    const uint8_t *huffman[HUFFMAN_TABLES]; /* Sixteen counts, and then the symbols. */
    const uint8_t *scan, *end;
} Header;

/* False for anything but an 8-bit sequential JPEG in gray or YCbCr, with one scan. */
bool read_header(const uint8_t *data, size_t size, Header *header);

static inline int divide_up(int number, int by) { return (number + by - 1) / by; }
static inline int mcus_across(const Header *h) { return divide_up(h->width, 8 * h->across); }
static inline int mcus_down(const Header *h) { return divide_up(h->height, 8 * h->down); }
static inline int mcu_blocks(const Header *h) { return h->across * h->down + h->components - 1; }

/* The component of the nth block of an MCU. */
static inline int component_of(const Header *h, int block)
{
    int past_luma = block - h->across * h->down;
    return past_luma < 0 ? 0 : past_luma + 1;
}
