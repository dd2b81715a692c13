#include "header.h"

#include <string.h>

enum { SOF0 = 0xC0, SOF1 = 0xC1, SOF2 = 0xC2, DHT = 0xC4, SOS = 0xDA, DQT = 0xDB, DRI = 0xDD };
enum { APP0 = 0xE0, APP1 = 0xE1, APP14 = 0xEE, APP15 = 0xEF, COM = 0xFE };
enum { LONGEST_SIDE = 65500 }; /* libjpeg-turbo refuses more. */

/* What the segments so far have said, beyond the header itself. */
typedef struct {
    bool jfif, adobe, quantization[4];
    int adobe_transform;
} Seen;

static int big_endian(const uint8_t *at) { return at[0] << 8 | at[1]; }

static bool read_frame(const uint8_t *at, int size, Header *h)
{
    if (h->components || size < 6 || at[0] != 8 || (at[5] != 1 && at[5] != 3) ||
        size != 6 + 3 * at[5])
        return false;
    h->height = big_endian(at + 1);
    h->width = big_endian(at + 3);
    h->components = at[5];
    for (int c = 0; c < h->components; c++) {
        const uint8_t *spec = at + 6 + 3 * c;
        int sampling = spec[1];
        if (spec[2] > 3 || (sampling != 0x11 && (c || (sampling != 0x21 && sampling != 0x22))))
            return false;
        h->component[c].id = spec[0];
        h->component[c].quantization = spec[2];
    }
    /* One component alone is coded block by block, whatever its sampling says. */
    h->across = h->components == 1 ? 1 : at[7] >> 4;
    h->down = h->components == 1 ? 1 : at[7] & 15;
    return h->width && h->height && h->width <= LONGEST_SIDE && h->height <= LONGEST_SIDE;
}

static bool read_quantization(const uint8_t *at, int size, Header *h, Seen *seen)
{
    while (size > 0) {
        int wide = at[0] >> 4, number = at[0] & 15, length = wide ? 129 : 65;
        if (wide > 1 || number > 3 || size < length)
            return false;
        for (int k = 0; k < 64; k++)
            h->quantization[number][k] = (uint16_t)(wide ? big_endian(at + 1 + 2 * k) : at[1 + k]);
        seen->quantization[number] = true;
        at += length;
        size -= length;
    }
    return true;
}

static bool read_huffman(const uint8_t *at, int size, Header *h)
{
    while (size > 16) {
        int is_ac = at[0] >> 4, number = at[0] & 15, symbols = 0;
        for (int length = 1; length <= 16; length++)
            symbols += at[length];
        if (is_ac > 1 || number > 3 || symbols > 256 || size < 17 + symbols)
            return false;
        h->huffman[is_ac][number] = at + 1;
        at += 17 + symbols;
        size -= 17 + symbols;
    }
    return size == 0;
}

static bool read_application(int marker, const uint8_t *at, int size, Header *h, Seen *seen)
{
    if (marker == APP0 && size >= 14 && !memcmp(at, "JFIF", 5)) {
        seen->jfif = true;
        h->has_metadata |= size > 14 || at[12] || at[13]; /* A thumbnail, or the size of one. */
        return at[5] == 1;
    }
    h->has_metadata = true;
    if (marker == APP14 && size >= 12 && !memcmp(at, "Adobe", 5)) {
        seen->adobe = true;
        seen->adobe_transform = at[11];
    }
    h->has_exif |= marker == APP1;
    return true;
}

/* By the rule with which libjpeg-turbo tells YCbCr from RGB. */
static bool is_ycbcr(const Header *h, const Seen *seen)
{
    int y = h->component[0].id, cb = h->component[1].id, cr = h->component[2].id;
    if (y == cb || y == cr || cb == cr)
        return false;
    if (seen->jfif || seen->adobe)
        return seen->jfif || seen->adobe_transform == 1;
    return y != 'R';
}

static bool read_scan(const uint8_t *at, int size, Header *h)
{
    Scan *scan = &h->scan;
    if (size < 6 || size != 4 + 2 * at[0] || at[0] > h->components)
        return false;
    scan->components = at[0];
    for (int i = 0, c = 0; i < scan->components; i++, c++) {
        int dc = at[2 + 2 * i] >> 4, ac = at[2 + 2 * i] & 15;
        while (c < h->components && h->component[c].id != at[1 + 2 * i])
            c++;
        if (c == h->components || dc > 3 || ac > 3)
            return false;
        scan->component[i] = c;
        scan->dc[i] = h->huffman[0][dc];
        scan->ac[i] = h->huffman[1][ac];
    }
    scan->first = at[size - 3];
    scan->last = at[size - 2];
    scan->shift_before = at[size - 1] >> 4;
    scan->shift = at[size - 1] & 15;
    scan->data = at + size;
    return true;
}

/* Through the next scan's header. `seen` is NULL after the first scan. */
static bool read_segments(const uint8_t *at, Header *h, Seen *seen)
{
    while (h->end - at >= 4 && at[0] == 0xFF) {
        int marker = at[1], length = big_endian(at + 2) - 2;
        bool valid = false;
        at += 4;
        if (length < 0 || length > h->end - at)
            return false;
        if (marker == SOS)
            return read_scan(at, length, h);
        if (marker == DHT)
            valid = read_huffman(at, length, h);
        else if (marker == DRI && length == 2) {
            h->scan.restart_interval = big_endian(at);
            valid = true;
        } else if (!seen)
            return false;
        else if (marker == SOF0 || marker == SOF1 || marker == SOF2) {
            h->is_progressive = marker == SOF2;
            valid = read_frame(at, length, h);
        } else if (marker == DQT)
            valid = read_quantization(at, length, h, seen);
        else if ((marker >= APP0 && marker <= APP15) || marker == COM)
            valid = read_application(marker, at, length, h, seen);
        if (!valid)
            return false;
        at += length;
    }
    return false;
}

/* Whether the first scan has all of the image, and the tables for it. */
static bool is_one_scan(const Header *h)
{
    const Scan *scan = &h->scan;
    for (int i = 0; i < scan->components; i++)
        if (!scan->dc[i] || !scan->ac[i])
            return false;
    return scan->components == h->components && scan->first == 0 && scan->last == 63 &&
           !scan->shift_before && !scan->shift;
}

bool read_header(const uint8_t *data, size_t size, Header *h)
{
    Seen seen = {0};
    memset(h, 0, sizeof *h);
    h->end = data + size;
    if (size < 2 || data[0] != 0xFF || data[1] != 0xD8 || !read_segments(data + 2, h, &seen))
        return false;
    for (int c = 0; c < h->components; c++)
        if (!seen.quantization[h->component[c].quantization])
            return false;
    /* A block takes a bit at the least, so a short file cannot ask for much memory. */
    int64_t blocks = (int64_t)mcus_across(h) * mcus_down(h) * mcu_blocks(h);
    return blocks <= 8 * (h->end - h->scan.data) && (h->is_progressive || is_one_scan(h)) &&
           (h->components == 1 || is_ycbcr(h, &seen));
}

bool read_next_scan(const uint8_t *at, Header *h) { return read_segments(at, h, NULL); }
