/* Huffman decoding of a baseline scan, at four places at once.
 *
 * Each symbol's position depends on the symbol before it, so a core that follows one stream mostly
 * waits. Here one thread steps through four lanes in turn. The first goes on from what is known,
 * and the others start at a guess, further on. Huffman codes fall into step by themselves, so each
 * lane soon reaches a bit that the next one has passed, at the same slot of an MCU. From there on
 * the next lane is right, and the two are joined. A lane that is never joined is thrown away. */
#pragma once

#include "steps.h"
#include "strips.h"

enum { LANES = 4, LOG_ENTRIES = 1024 };
enum { LANE_SLOTS = SLOTS + 416 }; /* The excess keeps the lanes from evicting one another. */

typedef struct {
    uint64_t position;
    size_t slot;
} Place;

/* Zero at first. */
typedef struct {
    Steps steps;
    int16_t coefficients[LANES][LANE_SLOTS]; /* Zero between files. */
    Place at[LANES];
    Place log[LOG_ENTRIES][LANES]; /* Where the lanes have been since they last started. */
    int logged;
    bool only_checks;
    Stream stream;
    size_t period; /* The slots of an MCU. */
} Baseline;

/* Returns the marker that ends the scan, or NULL if the scan is not plainly valid. Without strips,
 * it is only checked. */
const uint8_t *decode_baseline(Baseline *b, Arena *arena, const Header *h, Strips *strips);
