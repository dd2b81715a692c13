#include "entropy.h"

#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

#include "cache.h"

#define INLINE static inline __attribute__((always_inline))

enum {
    /* So many steps seldom use up a refill's bits. A check's steps are longer. */
    STEPS_PER_REFILL = 5,
    CHECK_STEPS_PER_REFILL = 4,
    /* The length in an entry whose code is too long for the lookup. No refill has so many bits. */
    NOT_IN_LOOKUP = 63,
    /* A table with no entries, which sends a lane to the slow path to stop there. */
    END_MARK = LANES * LANE_TABLES << LOOKUP_BITS,
    /* Added to each DC difference. A run past a block's end leaves the next block without it, so
     * the steps need not check for that. */
    DC_MARK = 0x4000,
    /* A damaged chunk may read so far past its data before that is noticed. */
    PADDING = CHUNK_BLOCKS * 64 * 4 + 64,
};

const uint8_t NATURAL_ORDER[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

typedef struct {
    bool valid;
    uint8_t value_bits, skip, advance;
    uint16_t mark;
} Meaning;

INLINE Meaning meaning_of(int symbol, bool is_dc)
{
    uint8_t run = (uint8_t)(symbol >> 4), bits = symbol & 15;
    if (is_dc)
        return (Meaning){symbol <= 11, bits, 0, 1, DC_MARK};
    if (symbol == 0)
        return (Meaning){true, 0, 63, 0, 0};
    return (Meaning){bits ? bits <= 10 : run == 15, bits, 0, (uint8_t)(run + 1), 0};
}

/* A lane's slots begin with a block that is never used, so that its first has one before it. */
static size_t slot_before(int lane, int block)
{
    return (size_t)(lane * LANE_SLOTS + block * 64 + 63);
}

static void clear_lookup(Entropy *e, int table)
{
    memset(e->lookup + (table << LOOKUP_BITS), NOT_IN_LOOKUP, sizeof(Entry) << LOOKUP_BITS);
}

Entropy *entropy_create(bool only_checks)
{
    Entropy *e = aligned_alloc(_Alignof(Entropy), sizeof *e);
    if (!e)
        return NULL;
    memset(e->lanes, 0, sizeof e->lanes);
    e->only_checks = only_checks;
    clear_lookup(e, END_MARK >> LOOKUP_BITS);
    for (int lane = 0; lane < LANES && !only_checks; lane++) {
        e->slots[slot_before(lane, 0)].coefficient = (uint16_t)((lane + 1) * LANE_SLOTS - 1);
        for (int block = 0; block <= CHUNK_BLOCKS; block++)
            for (size_t k = 0; k < 64; k++)
                e->slots[slot_before(lane, block) + 1 + k].coefficient =
                    (uint16_t)(lane * LANE_SLOTS + block_start(block) + NATURAL_ORDER[k] / 8 * 16 +
                               NATURAL_ORDER[k] % 8);
    }
    return e;
}

void entropy_destroy(Entropy *e)
{
    for (int lane = 0; lane < LANES; lane++)
        free(e->lanes[lane].bytes);
    free(e);
}

static void fill_lookup(Entropy *e, int table, int code, int length, Meaning m)
{
    int signs = m.value_bits && !e->only_checks ? 2 : 1, known = length + signs - 1;
    if (!m.valid || known > LOOKUP_BITS)
        return;
    size_t count = (size_t)1 << (LOOKUP_BITS - known);
    for (int sign = 0; sign < signs; sign++) {
        size_t at = ((size_t)table << LOOKUP_BITS) + (size_t)(code * signs + sign) * count;
        /* A value whose first bit is 0 is negative. */
        int bias = m.mark - (code << m.value_bits) - (sign ? 0 : (1 << m.value_bits) - 1);
        Entry entry = {(uint8_t)(length + m.value_bits), (uint8_t)length, m.skip, m.advance,
                       (uint16_t)(e->only_checks ? m.mark != 0 : bias)};
        for (size_t i = 0; i < count; i++)
            memcpy(&e->lookup[at + i], &entry, sizeof entry);
    }
}

static bool build_table(Entropy *e, int table, const uint8_t *counts)
{
    Codes *codes = &e->codes[table];
    bool is_dc = table % LANE_TABLES < FIRST_AC_TABLE;
    int code = 0, place = 0;
    codes->symbols = counts + 16;
    clear_lookup(e, table);
    for (int length = 1; length <= 16; length++, code *= 2) {
        if (code + counts[length - 1] >= 1 << length) /* No code may be all ones. */
            return false;
        codes->offset[length - 1] = place - code;
        for (int n = 0; n < counts[length - 1]; n++, code++, place++) {
            if (is_dc && codes->symbols[place] > 15)
                return false;
            fill_lookup(e, table, code, length, meaning_of(codes->symbols[place], is_dc));
        }
        codes->limit[length - 1] = (uint16_t)(code << (16 - length));
    }
    return true;
}

/* A check needs no values, so an entry can also cover the next symbol, if its code is in sight. */
static void build_twin(Entropy *e, int table, int twin)
{
    const Entry *single = e->lookup + (table << LOOKUP_BITS);
    e->codes[twin] = e->codes[table];
    for (uint64_t bits = 0; bits < 1 << LOOKUP_BITS; bits++) {
        Entry first = single[bits], second = single[(bits << first.length) % (1 << LOOKUP_BITS)];
        /* Without a branch, which would be mispredicted for every other entry. */
        int fits = !first.skip & (first.advance <= LONGEST_FIRST_ADVANCE) &
                   (first.length + second.code_length <= LOOKUP_BITS);
        first.length += (uint8_t)(second.length * fits);
        first.skip |= (uint16_t)(second.skip * fits);
        first.advance = (uint16_t)((first.advance + second.advance * fits) * !first.skip);
        e->lookup[((unsigned)twin << LOOKUP_BITS) + bits] = first;
    }
}

bool entropy_start_scan(Entropy *e, int lane, const Header *h)
{
    Lane *own = &e->lanes[lane];
    int first_table = lane * LANE_TABLES, to_twin = LANE_TABLES - HUFFMAN_TABLES;
    for (int table = 0; table < HUFFMAN_TABLES; table++) {
        bool used = false;
        for (int c = 0; c < h->components; c++)
            used |= h->component[c].dc == table || h->component[c].ac == table;
        if (used && !build_table(e, first_table + table, h->huffman[table]))
            return false;
        if (used && e->only_checks && table >= FIRST_AC_TABLE)
            build_twin(e, first_table + table, first_table + table + to_twin);
    }
    for (int block = 0; block <= CHUNK_BLOCKS; block++) {
        own->components[block] = (uint8_t)component_of(h, block % mcu_blocks(h));
        const Component *c = &h->component[own->components[block]];
        for (int k = 0; k < 64; k++) {
            int twin = e->only_checks && k < 64 - LONGEST_FIRST_ADVANCE ? to_twin : 0;
            e->slots[slot_before(lane, block) + (size_t)k].next_table =
                (uint16_t)((first_table + (k ? c->ac + twin : c->dc)) << LOOKUP_BITS);
        }
    }
    memset(entropy_coefficients(e, lane), 0, LANE_SLOTS * sizeof *e->coefficients);
    size_t room = (size_t)(h->end - h->scan) + PADDING;
    if (own->room < room) {
        free(own->bytes);
        own->bytes = malloc(room);
        own->room = own->bytes ? room : 0;
    }
    own->next = h->scan;
    own->end = h->end;
    own->restarts = 0;
    return own->bytes;
}

/* Copies the data up to the next marker, without the zero that follows each 0xFF. */
bool entropy_start_interval(Entropy *e, int lane, bool is_last)
{
    Lane *own = &e->lanes[lane];
    const uint8_t *from = own->next, *end = own->end;
    uint8_t *to = own->bytes;
    for (;; from += 2) {
        /* A branch, so that the next load need not wait for this one, which may miss the cache. */
        for (; end - from >= 32; from += 32, to += 32) {
            __m256i bytes = _mm256_loadu_si256((const __m256i *)from);
            _mm256_storeu_si256((__m256i *)to, bytes);
            int marks = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(-1)));
            if (marks) {
                from += __builtin_ctz((unsigned)marks);
                to += __builtin_ctz((unsigned)marks);
                break;
            }
        }
        while (from < end && *from != 0xFF)
            *to++ = *from++;
        if (end - from < 2)
            return false;
        if (from[1])
            break;
        *to++ = 0xFF;
    }
    memset(to, 0, 8);
    memset(own->prediction, 0, sizeof own->prediction);
    own->next = from + 2;
    own->position = (uintptr_t)own->bytes * 8;
    own->end_position = (uintptr_t)to * 8;
    return from[1] == (is_last ? 0xD9 : 0xD0 + own->restarts++ % 8);
}

bool entropy_interval_is_used_up(const Entropy *e, int lane)
{
    return e->lanes[lane].end_position - e->lanes[lane].position < 8;
}

void entropy_start_chunk(Entropy *e, int lane, int blocks)
{
    Lane *own = &e->lanes[lane];
    own->value = 0;
    own->slot = slot_before(lane, 0);
    own->last_slot = slot_before(lane, blocks);
    for (size_t k = 0; k < LONGEST_ADVANCE + 1; k++) {
        own->hidden_tables[k] = e->slots[own->last_slot + k].next_table;
        e->slots[own->last_slot + k].next_table = END_MARK;
    }
}

/* At least 55 bits, and a one below them. That is shifted along, so it counts the bits that were
 * used, and is lost if more are used than there were. */
INLINE uint64_t refill(uint64_t position)
{
    uint64_t word;
    const uint8_t *bytes = (const uint8_t *)(uintptr_t)(position / 8);
    memcpy(&word, bytes, 8);
    __builtin_prefetch(bytes + CACHE_LINE); /* The processor does not notice so slow a stream. */
    return ((__builtin_bswap64(word) & ~3ull) | 2) << position % 8;
}

INLINE uint64_t position_after(uint64_t position, uint64_t bits)
{
    return (position & ~7ull) + _tzcnt_u64(bits) - 1;
}

/* One symbol of any length. False at the end mark, and for an invalid symbol. */
INLINE bool slow_step(Entropy *e, uint64_t *position, size_t *slot, uint16_t *result)
{
    unsigned table = e->slots[*slot].next_table;
    if (table == END_MARK)
        return false;
    const Codes *codes = &e->codes[table >>= LOOKUP_BITS];
    uint64_t bits = refill(*position);
    __m256i start = _mm256_set1_epi16((short)(bits >> 48));
    __m256i limits = _mm256_loadu_si256((const __m256i *)codes->limit);
    __m256i passed = _mm256_cmpeq_epi16(_mm256_max_epu16(start, limits), start);
    int shorter = __builtin_popcount((unsigned)_mm256_movemask_epi8(passed)) / 2;
    if (shorter == 16)
        return false;
    int symbol = codes->symbols[(int)(bits >> (63 - shorter)) + codes->offset[shorter]];
    Meaning m = meaning_of(symbol, table % LANE_TABLES < FIRST_AC_TABLE);
    if (!m.valid)
        return false;
    bits <<= shorter + 1;
    int value = (int)(bits >> 1 >> (63 - m.value_bits));
    value -= (int)(~bits >> 63) * ((1 << m.value_bits) - 1);
    *slot = (*slot | m.skip) + m.advance;
    *result = (uint16_t)(e->only_checks ? *result + (m.mark != 0) : value + m.mark);
    *position += (unsigned)(shorter + 1 + m.value_bits);
    return true;
}

/* The last two arguments are constants in each copy, so that the loops unroll and the lanes' state
 * stays in registers. */
INLINE int run(Entropy *e, const int *lanes, const int count, const bool only_checks)
{
    uint64_t bits[LANES];
    volatile uint64_t position[LANES]; /* It is seldom needed, so it must not take a register. */
    size_t slot[LANES];
    uint16_t value[LANES];
    const int steps = (only_checks ? CHECK_STEPS_PER_REFILL : STEPS_PER_REFILL) * count;
    int stopped;
#pragma GCC unroll 8
    for (int i = 0; i < count; i++) {
        const Lane *own = &e->lanes[lanes[i]];
        bits[i] = refill(position[i] = own->position);
        slot[i] = own->slot;
        value[i] = own->value;
    }
    for (;;) {
#pragma GCC unroll 32
        for (int step = 0; step < steps; step++) {
            const int i = step % count;
            /* A step late, as the other lanes' loads would wait until its address is known. */
            if (!only_checks)
                e->coefficients[e->slots[slot[i]].coefficient] = (int16_t)value[i];
            size_t at = e->slots[slot[i]].next_table + (bits[i] >> (64 - LOOKUP_BITS));
            const Entry *entry = &e->lookup[at];
            uint64_t length = entry->length, rest = bits[i] << length;
            if (__builtin_expect(rest != 0, 1)) {
                uint64_t taken = bits[i] >> (64 - length);
                value[i] = (uint16_t)((only_checks ? value[i] : taken) + entry->bias);
                bits[i] = rest;
                slot[i] = (slot[i] | entry->skip) + entry->advance;
                continue;
            }
            /* A long code, the end mark, or no bits left. The value has been stored, and to keep
             * it for this path would cost the other one an instruction. */
            if (!only_checks)
                value[i] = 0;
            uint64_t here = position_after(position[i], bits[i]);
            bool stepped = slow_step(e, &here, &slot[i], &value[i]);
            bits[i] = refill(position[i] = here);
            if (!stepped) {
                stopped = i;
                goto stop;
            }
        }
#pragma GCC unroll 8
        for (int i = 0; i < count; i++)
            bits[i] = refill(position[i] = position_after(position[i], bits[i]));
    }
stop:
#pragma GCC unroll 8
    for (int i = 0; i < count; i++) {
        Lane *own = &e->lanes[lanes[i]];
        own->position = position_after(position[i], bits[i]);
        own->slot = slot[i];
        own->value = value[i];
    }
    return lanes[stopped];
}

int entropy_run(Entropy *e, const int *lanes, int count)
{
    switch (count) {
    case 1:
        return e->only_checks ? run(e, lanes, 1, true) : run(e, lanes, 1, false);
    case 2:
        return e->only_checks ? run(e, lanes, 2, true) : run(e, lanes, 2, false);
    case 3:
        return e->only_checks ? run(e, lanes, 3, true) : run(e, lanes, 3, false);
    default:
        return e->only_checks ? run(e, lanes, LANES, true) : run(e, lanes, LANES, false);
    }
}

bool entropy_end_chunk(Entropy *e, int lane, int blocks)
{
    Lane *own = &e->lanes[lane];
    bool valid = own->slot == own->last_slot && own->position <= own->end_position;
    for (size_t k = 0; k < LONGEST_ADVANCE + 1; k++)
        e->slots[own->last_slot + k].next_table = own->hidden_tables[k];
    if (e->only_checks)
        return valid && own->value == blocks;
    /* Each difference must have its mark, and each value must lie within half of that. */
    int marks = DC_MARK, magnitudes = 0;
    for (size_t block = 0, first = slot_before(lane, 0) + 1; block < (size_t)blocks; block++) {
        int16_t *dc = &e->coefficients[e->slots[first + 64 * block].coefficient];
        int value = own->prediction[own->components[block]] += *dc - DC_MARK;
        marks &= *dc + DC_MARK / 2;
        magnitudes |= value + DC_MARK / 2;
        *dc = (int16_t)value;
    }
    return valid && marks && (unsigned)magnitudes < DC_MARK;
}
