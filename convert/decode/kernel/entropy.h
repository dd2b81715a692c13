/* Huffman decoding of several scans at once (T.81, annexes C and F.2.2).
 *
 * In one scan, each symbol's position depends on the symbol before it, so a core mostly waits.
 * Here one thread steps through a few scans in turn, each in a lane, and no step branches on its
 * data but for the rare long code. All lanes share each array, so a lane needs two registers.
 */
#pragma once

#include "header.h"

enum {
    LANES = 4,
    CHUNK_BLOCKS = 48, /* What a lane decodes at a time: whole MCUs of any kind. */
    LOOKUP_BITS = 10,
    /* Two symbols share an entry only where the first cannot end the block. */
    LONGEST_FIRST_ADVANCE = 6,
    LONGEST_ADVANCE = LONGEST_FIRST_ADVANCE + 16,
    LANE_SLOTS = (CHUNK_BLOCKS + 2) * 64,
    LANE_TABLES = HUFFMAN_TABLES + 4, /* In a check, each AC table has a twin for two symbols. */
    LOOKUP_ENTRIES = (LANES * LANE_TABLES + 1) << LOOKUP_BITS,
};

/* A whole table, for the codes that the lookup does not hold. */
typedef struct {
    uint16_t limit[16]; /* For each length, the first code that is longer, aligned to the left. */
    int32_t offset[16]; /* From a code of that length to its symbol's place. */
    const uint8_t *symbols;
} Codes;

typedef struct {
    const uint8_t *next, *end; /* What is left of the file. */
    uint8_t *bytes;            /* A restart interval without its stuffed zeros, and padding. */
    size_t room;
    uint64_t position, end_position; /* In bits: eight times an address, and the bit. */
    size_t slot;                     /* Of the last coefficient decoded. */
    size_t last_slot;
    uint16_t value; /* That coefficient. In a check, the number of DC symbols in the chunk. */
    uint16_t hidden_tables[LONGEST_ADVANCE + 1]; /* Those that the chunk's end mark covers. */
    uint8_t components[CHUNK_BLOCKS + 1];        /* Of each block of a chunk. */
    int prediction[3], restarts;
} Lane;

/* What a code and the first bit of its value tell. */
typedef struct {
    uint8_t length;      /* Of the code and the value. */
    uint8_t code_length; /* Of the code alone. */
    uint16_t skip;       /* 63 for the end of a block, to OR into the slot. */
    uint16_t advance;    /* The run of zeros, and one. */
    /* Added to the code and the value, it gives the coefficient. In a check, 1 for DC. */
    uint16_t bias;
} Entry;

typedef struct {
    Entry lookup[LOOKUP_ENTRIES]; /* By a table's start plus the next bits. */
    /* A slot is 64 times a block, plus a place in zigzag order. */
    struct {
        uint16_t next_table, coefficient;
    } slots[LANES * LANE_SLOTS];
    /* Blocks go in pairs: row 0 of both, then row 1 of both. They must be zeroed after use. */
    int16_t coefficients[LANES * LANE_SLOTS] __attribute__((aligned(32)));
    Codes codes[LANES * LANE_TABLES];
    Lane lanes[LANES];
    bool only_checks;
} Entropy;

/* For each place in zigzag order, its place in the block's rows. */
extern const uint8_t NATURAL_ORDER[64];

Entropy *entropy_create(bool only_checks);
void entropy_destroy(Entropy *e);

/* Each of these returns false if the lane's file is not plainly valid. */
bool entropy_start_scan(Entropy *e, int lane, const Header *h);
bool entropy_start_interval(Entropy *e, int lane, bool is_last);
bool entropy_interval_is_used_up(const Entropy *e, int lane);

void entropy_start_chunk(Entropy *e, int lane, int blocks);
/* Decodes in all these lanes until one has ended its chunk or failed. Returns that lane. */
int entropy_run(Entropy *e, const int *lanes, int count);
/* Turns the DC differences into values. False if the chunk is not valid. */
bool entropy_end_chunk(Entropy *e, int lane, int blocks);

static inline int16_t *entropy_coefficients(Entropy *e, int lane)
{
    return e->coefficients + lane * LANE_SLOTS;
}

/* Where a chunk's nth block begins among its coefficients. Its rows are 16 apart. */
static inline int block_start(int block) { return (block >> 1) * 128 + (block & 1) * 8; }
