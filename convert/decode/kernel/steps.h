/* Lookup tables that decode several symbols of a baseline scan in one step.
 *
 * Coefficients are counted in slots: 64 for each block, in zigzag order. A decoder's slot is that
 * of the last coefficient that it decoded, so it begins at 63, in a block that is never used. */
#pragma once

#include "header.h"
#include "huffman.h"

enum {
    FIRST_SLOT = 63,
    SLOTS = 1024 * 64,
    /* Added to each DC difference. After a run past a block's end, the next block lacks it, so the
     * steps need not check for that. */
    DC_MARK = 0x4000,
    /* The bits that index each of a component's three tables. One begins a block, and one is for
     * its last few slots, where a step has only one symbol, as that may end the block. */
    START_BITS = 8,
    MIDDLE_BITS = 11,
    TAIL_BITS = 7,
    COMPONENT_STEPS = 3 * 64 + (1 << START_BITS) + (1 << MIDDLE_BITS) + (1 << TAIL_BITS),
    ALL_STEPS = 3 * COMPONENT_STEPS,
};

/* What the next bits tell: some whole symbols, and then a code and the first bit of its value. The
 * prefix lies apart, as the next step does not wait for it, and a check does not need it. */
typedef union {
    struct {
        uint8_t length; /* Of all its codes and values. 63 if the table does not have the code. */
        uint8_t skip;   /* To OR into the slot: 63 for the end of a block. */
        uint16_t advance;
        uint32_t bias; /* Added to all those bits, it gives the last value. */
    };
    uint64_t prefix; /* ALL_STEPS further on: the three slots after the current one, above zeros. */
} Step;

/* Zero at first. Many files have the same tables as the one before, so they are kept. */
typedef struct {
    _Alignas(CACHE_LINE) Step all[2 * ALL_STEPS];
    /* For each slot, where the table for the step from there begins. The low six bits are also
     * the shift that leaves the index. */
    uint16_t table_at[SLOTS];
    Codes codes[3][2]; /* For DC, and for AC. */
    bool is_built[3];
    int layout; /* What `table_at` was made for. */
} Steps;

/* False for tables that libjpeg-turbo refuses. */
bool set_steps(Steps *steps, const Header *h);

INLINE const Step *step_for(const Steps *steps, size_t slot, uint64_t bits)
{
    size_t table = steps->table_at[slot];
    const Step *first = steps->all + table;
    __asm__("" : "+r"(first)); /* Or the compiler adds the table last, which takes longer. */
    return first + (bits >> table % 64);
}

/* (slot | skip) + advance. A compiler would take twice the instructions, and another register. */
INLINE size_t slot_after(const Step *step, size_t slot)
{
    _Static_assert(SLOTS <= 1 << 16, "the sum has 16 bits");
    __asm__("orb %1, %b0; addw %2, %w0" : "+&r"(slot) : "m"(step->skip), "m"(step->advance) : "cc");
    return slot;
}

INLINE const Codes *codes_for(const Steps *steps, size_t slot)
{
    return &steps->codes[steps->table_at[slot] / COMPONENT_STEPS][slot % 64 != 63];
}

INLINE bool is_valid_symbol(int symbol, bool is_dc)
{
    if (is_dc)
        return symbol <= MOST_DC_BITS;
    int size = symbol & 15;
    return size ? size <= MOST_AC_BITS : symbol == END_OF_BLOCK || symbol == SIXTEEN_ZEROS;
}
