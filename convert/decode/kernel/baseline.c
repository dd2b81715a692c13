#include "baseline.h"

enum {
    STEPS_PER_REFILL = 4, /* So many seldom use up its bits. */
    REFILL_BITS = 56,
    REFILLS = 32,       /* Between two entries of the log. */
    SHARE_BLOCKS = 520, /* What a lane should get at a time, so that all stays in the cache. */
    OVERLAP_BITS = 768, /* Most lanes are in step after so many. */
    /* A step passes a block at the most, and an invalid symbol an MCU and a block. */
    FULL = SLOTS - (REFILLS * STEPS_PER_REFILL + 8) * 64,
    RESTART_MARK = 0x2000, /* Added to the first DC difference after a restart marker. */
    CHUNK_MCUS = 32,
};

/* From DC differences to the strips. */
typedef struct {
    const Header *h;
    Strips *strips;
    size_t mcus_left;
    int until_restart, prediction[3];
} Sink;

/* At least 55 bits, and a one below them. That is shifted along, so it counts the bits that were
 * used, and is lost if more are used than there were. */
INLINE uint64_t refill(uint64_t position)
{
    return ((big_endian_word(byte_at(position)) & ~3ull) | 2) << position % 8;
}

INLINE uint64_t position_after(uint64_t position, uint64_t bits)
{
    return (position & ~7ull) + _tzcnt_u64(bits) - 1;
}

/* One symbol of any length. Returns its 16 bits of value, or -1 if it is not valid. */
INLINE int decode_symbol(const Steps *steps, Place *p)
{
    bool is_dc = p->slot % 64 == 63;
    uint64_t bits = refill(p->position);
    int length, symbol = find_symbol(codes_for(steps, p->slot), bits, &length), size = symbol & 15;
    if (symbol < 0 || !is_valid_symbol(symbol, is_dc))
        return -1;
    p->position += (unsigned)(length + size);
    p->slot = is_dc || symbol ? p->slot + 1 + (unsigned)(symbol >> 4) : p->slot | 63;
    return (uint16_t)(extended((int)(bits << length >> 1 >> (63 - size)), size) + is_dc * DC_MARK);
}

/* The position of the restart marker that this one lies in, or in the padding before. Or 0. */
static uint64_t marker_at(const Stream *stream, uint64_t position)
{
    if (!stream->restarts)
        return 0;
    const uint64_t *marker = stream->markers;
    for (size_t count = stream->restarts; count > 1; count -= count / 2)
        marker += marker[count / 2] < position + 8 ? count / 2 : 0;
    return *marker < position + 8 && position < *marker + MARKER_BITS ? *marker : 0;
}

static size_t phase(const Baseline *b, size_t slot) { return (slot - FIRST_SLOT) % b->period; }

/* One symbol, whatever the bits are. Returns its value.
 *
 * In a lane that is not yet in step, invalid bits mean nothing. So they only leave a block without
 * its DC mark, which counts if that block is ever used. The lane goes on with a new MCU. */
static int16_t step_anyhow(const Baseline *b, Place *p)
{
    int value = decode_symbol(&b->steps, p);
    if (value >= 0)
        return (int16_t)value;
    uint64_t marker = marker_at(&b->stream, p->position);
    Place restarted = {marker + MARKER_BITS, p->slot};
    if (marker >= p->position && !phase(b, p->slot) &&
        (value = decode_symbol(&b->steps, &restarted)) >= 0) {
        *p = restarted;
        return (int16_t)(value + RESTART_MARK);
    }
    p->position = marker ? marker : p->position + 1;
    p->slot = (p->slot | 63) + 64;
    p->slot += (b->period - phase(b, p->slot)) % b->period;
    return 0;
}

static void step_once(Baseline *b, int lane)
{
    int16_t value = step_anyhow(b, &b->at[lane]);
    b->coefficients[lane][b->at[lane].slot] = value;
}

/* Steps through `count` lanes in turn. No step branches on its data, but for the rare long code.
 * The last two arguments are constants in each copy, so that the loops unroll and the state stays
 * in registers.
 *
 * A check makes no values. Each step only marks the slot after its start, which is a DC's if a
 * block ended there. */
INLINE void run(Baseline *b, int first_lane, int refills, const int count, const bool only_checks)
{
    Place *at = b->at + first_lane;
    int16_t (*coefficients)[LANE_SLOTS] = b->coefficients + first_lane;
    uint64_t bits[LANES];
    size_t slot[LANES];
    uint64_t value[LANES];
    int stuck = -1;
#pragma GCC unroll 4
    for (int i = 0; i < count; i++) {
        bits[i] = refill(at[i].position);
        slot[i] = at[i].slot;
        value[i] = (uint16_t)coefficients[i][slot[i]];
    }
    for (; refills; refills--) {
#pragma GCC unroll 32
        for (int turn = 0; turn < STEPS_PER_REFILL * count; turn++) {
            const int i = turn % count;
            const Step *step = step_for(&b->steps, slot[i], bits[i]);
            uint64_t length = step->length, rest = bits[i] << length;
            if (__builtin_expect(rest != 0, 1)) {
                /* A step's last value is stored with the next one's prefix, as the other lanes'
                 * loads would wait until its address is known. */
                uint64_t four = step[ALL_STEPS].prefix | value[i];
                if (only_checks)
                    coefficients[i][slot[i] + 1] = DC_MARK;
                else
                    memcpy(&coefficients[i][slot[i]], &four, sizeof four);
                value[i] = (uint32_t)(bits[i] >> -length % 64) + step->bias;
                slot[i] = slot_after(step, slot[i]);
                bits[i] = rest;
                continue;
            }
            /* A long code, or no bits left. */
            Place p = {position_after(at[i].position, bits[i]), slot[i]};
            int found = decode_symbol(&b->steps, &p);
            bits[i] = refill(at[i].position = p.position);
            if (found < 0) {
                stuck = i;
                goto stop;
            }
            coefficients[i][slot[i] + only_checks] = only_checks ? DC_MARK : (int16_t)value[i];
            slot[i] = p.slot;
            value[i] = (uint16_t)found;
        }
#pragma GCC unroll 4
        for (int i = 0; i < count; i++)
            bits[i] = refill(at[i].position = position_after(at[i].position, bits[i]));
    }
stop:
#pragma GCC unroll 4
    for (int i = 0; i < count; i++) {
        at[i] = (Place){position_after(at[i].position, bits[i]), slot[i]};
        if (!only_checks)
            coefficients[i][slot[i]] = (int16_t)value[i];
    }
    if (stuck >= 0)
        step_once(b, first_lane + stuck);
}

static __attribute__((noinline)) void decode_all(Baseline *b) { run(b, 0, REFILLS, LANES, false); }
static __attribute__((noinline)) void check_all(Baseline *b) { run(b, 0, REFILLS, LANES, true); }

/* Values do a check no harm. */
static __attribute__((noinline)) void run_single(Baseline *b, int lane, int refills)
{
    run(b, lane, refills, 1, false);
}

/* Starts the other lanes `share` bits apart, and runs all until each is into the next one's share,
 * or one has no room left. */
static void run_shares(Baseline *b, int lanes, uint64_t share)
{
    const uint64_t start = b->at[0].position, past_end = b->stream.end + 1;
    for (int i = 1; i < lanes; i++)
        b->at[i] = (Place){start + (unsigned)i * share, FIRST_SLOT};
    b->logged = 0;
    for (bool is_short = true, is_full = false; is_short && !is_full && b->logged < LOG_ENTRIES;) {
        memcpy(b->log[b->logged++], b->at, sizeof b->at);
        if (lanes == 1)
            run_single(b, 0, REFILLS / 8);
        else
            (b->only_checks ? check_all : decode_all)(b);
        is_short = false;
        for (int i = 0; i < lanes; i++) {
            Place *p = &b->at[i];
            if (p->position >= past_end) /* It may have to run on, but not out of the padding. */
                p->position = past_end;
            else
                is_short |= p->position < start + (unsigned)(i + 1) * share + OVERLAP_BITS;
            is_full |= p->slot >= FULL;
            /* The processor does not notice so slow a stream. */
            __builtin_prefetch(byte_at(p->position) + 3 * CACHE_LINE);
        }
    }
}

/* Takes a lane on until it is in step with the next. Returns the next one's slot there, or 0. */
static size_t join(Baseline *b, int lane)
{
    const Place *own = &b->at[lane];
    for (int n = 0; n < b->logged && own->slot < FULL; n++) {
        Place next = b->log[n][lane + 1];
        if (next.position > b->stream.end)
            break;
        while (own->position + REFILL_BITS < next.position && own->slot < FULL)
            run_single(b, lane, 1);
        while (own->position < next.position && own->slot < FULL)
            step_once(b, lane);
        if (own->position == next.position && phase(b, own->slot) == phase(b, next.slot))
            return next.slot;
    }
    return 0;
}

/* Whether a symbol ends both at the slot `last` and in the scan's last byte. The lane is right from
 * `p` on. */
static bool ends_at(const Baseline *b, int lane, Place p, size_t last)
{
    for (int n = 0; n < b->logged && b->log[n][lane].slot <= last; n++)
        if (b->log[n][lane].slot > p.slot)
            p = b->log[n][lane];
    while (p.slot < last && p.position <= b->stream.end)
        step_anyhow(b, &p);
    return p.slot == last && b->stream.end - p.position < 8;
}

/* Turns a block's DC difference into its value. The result is below twice DC_RANGE if the
 * difference had the right mark and the value is in range. */
INLINE int predict(int16_t *dc, int *prediction, bool only_checks)
{
    int difference = *dc - DC_MARK;
    if (!only_checks)
        *dc = (int16_t)(*prediction += difference);
    return (difference + DC_RANGE) | (*prediction + DC_RANGE);
}

INLINE bool set_dc_values(Sink *sink, int16_t *block, int mcus, const bool only_checks)
{
    const int luma = luma_blocks(sink->h), interval = sink->h->scan.restart_interval;
    const bool has_chroma = sink->h->components == 3;
    int y = sink->prediction[0], cb = sink->prediction[1], cr = sink->prediction[2], all = 0;
    for (; mcus; mcus--) {
        if (interval && !sink->until_restart--) {
            sink->until_restart = interval - 1;
            y = cb = cr = 0;
            *block = (int16_t)(*block - RESTART_MARK);
        }
        for (int n = 0; n < luma; n++, block += 64)
            all |= predict(block, &y, only_checks);
        if (has_chroma) {
            all |= predict(block, &cb, only_checks) | predict(block + 64, &cr, only_checks);
            block += 2 * 64;
        }
    }
    memcpy(sink->prediction, (int[]){y, cb, cr}, sizeof sink->prediction);
    return (unsigned)all < 2 * DC_RANGE;
}

/* Zeroes the blocks, unless it fails. */
static bool deliver(Sink *sink, int16_t *blocks, int mcus)
{
    const int period = 64 * mcu_blocks(sink->h);
    for (int count; (count = least(mcus, CHUNK_MCUS)); mcus -= count, blocks += count * period) {
        if (sink->strips) {
            if (!set_dc_values(sink, blocks, count, false) ||
                !strips_add(sink->strips, blocks, count))
                return false;
        } else if (set_dc_values(sink, blocks, count, true))
            memset(blocks, 0, (size_t)(count * period) * sizeof *blocks);
        else
            return false;
    }
    return true;
}

static void clear(Baseline *b, int lane, size_t from, size_t to)
{
    memset(b->coefficients[lane] + from, 0, (to - from) * sizeof(int16_t));
}

static void discard(Baseline *b, int first_lane, int lanes)
{
    for (int lane = first_lane; lane < lanes; lane++)
        clear(b, lane, 0, b->at[lane].slot + 1);
}

/* Delivers the whole MCUs of each lane that can be joined to the one before. The first lane then
 * goes on from the last of those. False if the scan is not valid. */
static bool collect(Baseline *b, int lanes, Sink *sink)
{
    Place from = b->log[0][0];
    for (int lane = 0;; lane++) {
        size_t joined = lane + 1 < lanes ? join(b, lane) : 0;
        Place to = b->at[lane];
        size_t begun = phase(b, to.slot); /* The slots of the MCU that it has not finished. */
        size_t first = from.slot + 1 - phase(b, from.slot), end = to.slot + 1 - begun;
        size_t mcus = (end - first) / b->period;
        mcus = mcus < sink->mcus_left ? mcus : sink->mcus_left;
        sink->mcus_left -= mcus;
        bool valid = deliver(sink, b->coefficients[lane] + first, (int)mcus);
        if (!valid || !sink->mcus_left) {
            discard(b, lane, lanes);
            return valid && ends_at(b, lane, from, first + mcus * b->period - 1);
        }
        int16_t unfinished[6 * 64];
        memcpy(unfinished, b->coefficients[lane] + end, begun * sizeof *unfinished);
        clear(b, lane, 0, first);
        clear(b, lane, end, end + begun);
        if (!joined) {
            discard(b, lane + 1, lanes);
            memcpy(b->coefficients[0] + FIRST_SLOT + 1, unfinished, begun * sizeof *unfinished);
            b->at[0] = (Place){to.position, FIRST_SLOT + begun};
            return true;
        }
        memcpy(b->coefficients[lane + 1] + joined + 1 - begun, unfinished,
               begun * sizeof *unfinished);
        from = (Place){to.position, joined};
    }
}

const uint8_t *decode_baseline(Baseline *b, Arena *arena, const Header *h, Strips *strips)
{
    const int mcus = mcus_across(h) * mcus_down(h), interval = h->scan.restart_interval;
    /* With more blocks, the DC values that a check does not follow could overflow an int. */
    if ((b->only_checks = !strips) && mcus * luma_blocks(h) > INT32_MAX / DC_RANGE)
        return NULL;
    if (!set_steps(&b->steps, h) ||
        !unstuff(arena, h->scan.data, h->end, mcus, interval, &b->stream))
        return NULL;
    Sink sink = {h, strips, (size_t)mcus, interval, {0}};
    b->period = 64 * (size_t)mcu_blocks(h);
    b->at[0] = (Place){b->stream.start, FIRST_SLOT};
    /* The size of a block is taken from the whole scan at first, and then from the latest part. */
    uint64_t part_bits = b->stream.end - b->stream.start, part_mcus = sink.mcus_left;
    while (sink.mcus_left) {
        const uint64_t start = b->at[0].position, left = sink.mcus_left;
        if (start > b->stream.end) {
            discard(b, 0, 1);
            return NULL;
        }
        uint64_t wanted = part_bits * SHARE_BLOCKS * 64 / (part_mcus * b->period + 1) + 1;
        uint64_t rest = b->stream.end - start;
        int lanes = rest < LANES * OVERLAP_BITS ? 1 : LANES;
        /* Equal shares, so that the last ones are not short. */
        run_shares(b, lanes, lanes == 1 ? rest : rest / (LANES * (rest / (LANES * wanted) + 1)));
        if (!collect(b, lanes, &sink))
            return NULL;
        part_bits = b->at[0].position - start;
        part_mcus = left - sink.mcus_left;
    }
    return b->stream.next_marker;
}
