#include "header.h"

#include <string.h>

enum { SOF0 = 0xC0, SOF1 = 0xC1, DHT = 0xC4, SOS = 0xDA, DQT = 0xDB, DRI = 0xDD };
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
        h->component[c] = (Component){.id = spec[0], .quantization = spec[2]};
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
        h->huffman[is_ac * FIRST_AC_TABLE + number] = at + 1;
        at += 17 + symbols;
        size -= 17 + symbols;
    }
    return size == 0;
}

static bool read_application(int marker, const uint8_t *at, int size, Header *h, Seen *seen)
{
    if (marker == APP0 && size >= 14 && !memcmp(at, "JFIF", 5)) {
        seen->jfif = true;
        h->has_metadata |= size > 14; /* A thumbnail. */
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
    const Component *c = h->component;
    if (c[0].id == c[1].id || c[0].id == c[2].id || c[1].id == c[2].id)
        return false;
    if (seen->jfif || seen->adobe)
        return seen->jfif || seen->adobe_transform == 1;
    return c[0].id != 'R';
}

static bool read_scan(const uint8_t *at, int size, Header *h, const Seen *seen)
{
    if (!h->components || size != 4 + 2 * h->components || at[0] != h->components ||
        memcmp(at + size - 3, "\0\77\0", 3)) /* All of the spectrum, at full precision. */
        return false;
    for (int c = 0; c < h->components; c++) {
        Component *own = &h->component[c];
        int dc = at[2 + 2 * c] >> 4, ac = at[2 + 2 * c] & 15;
        if (at[1 + 2 * c] != own->id || dc > 3 || ac > 3)
            return false;
        own->dc = (uint8_t)dc;
        own->ac = (uint8_t)(FIRST_AC_TABLE + ac);
        if (!h->huffman[own->dc] || !h->huffman[own->ac] || !seen->quantization[own->quantization])
            return false;
    }
    h->scan = at + size;
    /* A block takes two bits at the least, so a short file cannot ask for much memory. */
    int64_t blocks = (int64_t)mcus_across(h) * mcus_down(h) * mcu_blocks(h);
    return blocks <= 4 * (h->end - h->scan) && (h->components == 1 || is_ycbcr(h, seen));
}

bool read_header(const uint8_t *data, size_t size, Header *h)
{
    Seen seen = {0};
    *h = (Header){.end = data + size};
    if (size < 2 || data[0] != 0xFF || data[1] != 0xD8)
        return false;
    for (const uint8_t *at = data + 2; h->end - at >= 4 && at[0] == 0xFF;) {
        int marker = at[1], length = big_endian(at + 2) - 2;
        bool valid = false;
        at += 4;
        if (length < 0 || length > h->end - at)
            return false;
        if (marker == SOS)
            return read_scan(at, length, h, &seen);
        if (marker == SOF0 || marker == SOF1)
            valid = read_frame(at, length, h);
        else if (marker == DQT)
            valid = read_quantization(at, length, h, &seen);
        else if (marker == DHT)
            valid = read_huffman(at, length, h);
        else if ((marker >= APP0 && marker <= APP15) || marker == COM)
            valid = read_application(marker, at, length, h, &seen);
        else if (marker == DRI && length == 2) {
            h->restart_interval = big_endian(at);
            valid = true;
        }
        if (!valid)
            return false;
        at += length;
    }
    return false;
}
