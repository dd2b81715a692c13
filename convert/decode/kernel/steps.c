#include "steps.h"

enum { PREFIX_SLOTS = 3, NOT_IN_TABLE = 63 };
/* Where each table begins among a component's steps. */
enum {
    START = 64 - START_BITS,
    MIDDLE = 2 * 64 + (1 << START_BITS) - MIDDLE_BITS,
    TAIL = 3 * 64 + (1 << START_BITS) + (1 << MIDDLE_BITS) - TAIL_BITS,
};

typedef struct {
    Step *steps;
    int bits, prefix_slots;
    const Codes *dc; /* NULL unless it begins a block. */
    const Codes *ac;
} Table;

/* The whole symbols with which some steps begin. */
typedef struct {
    int bits, length, advance;
    uint64_t prefix;
} Head;

static inline void repeat(Step *to, int count, Step step, uint64_t prefix)
{
    for (int i = 0; i < count; i++) {
        to[i] = step;
        to[ALL_STEPS + i].prefix = prefix;
    }
}

/* Makes the steps that have one more symbol than the head, and then replaces those of them that
 * have room for another. */
static void fill(const Table *t, Head head)
{
    const bool is_dc = t->dc && !head.length;
    const Codes *codes = is_dc ? t->dc : t->ac;
    const uint8_t *symbol = codes->symbols;
    const int mark = is_dc ? DC_MARK : 0;
    for (int length = 1, code = 0; head.length + length <= t->bits; length++, code *= 2)
        for (int n = codes->counts[length - 1]; n; n--, code++, symbol++) {
            int size = *symbol & 15, known = head.length + length + (size > 0);
            if (known > t->bits || !is_valid_symbol(*symbol, is_dc))
                continue;
            bool ends = !is_dc && *symbol == END_OF_BLOCK;
            int total = head.length + length + size, start = (head.bits << length | code) << size;
            int advance = ends ? (t->dc ? 64 : 0) : head.advance + (*symbol >> 4) + 1;
            for (int sign = 0; sign <= (size > 0); sign++) {
                int lowest = sign << size >> 1;
                int bias = (uint16_t)(mark + extended(lowest, size)) - (start + lowest);
                Step step = {{(uint8_t)total, ends ? 63 : 0, (uint16_t)advance, (uint32_t)bias}};
                repeat(t->steps + ((size_t)(start + lowest) << t->bits >> total),
                       1 << (t->bits - known), step, head.prefix);
            }
            if (ends || advance > t->prefix_slots || total + 2 > t->bits)
                continue;
            for (int bits = 0; bits < 1 << size; bits++) {
                uint64_t value = (uint16_t)(mark + extended(bits, size));
                fill(t, (Head){start + bits, total, advance, head.prefix | value << 16 * advance});
            }
        }
}

static void build(Step *first, int bits, int prefix_slots, const Codes *dc, const Codes *ac)
{
    Table table = {first, bits, prefix_slots, dc, ac};
    repeat(table.steps, 1 << bits, (Step){.length = NOT_IN_TABLE}, 0);
    fill(&table, (Head){0});
}

static bool set_component(Steps *steps, int c, const uint8_t *dc_table, const uint8_t *ac_table)
{
    Codes *dc = &steps->codes[c][0], *ac = &steps->codes[c][1];
    if (steps->is_built[c] && has_codes(dc, dc_table) && has_codes(ac, ac_table))
        return true;
    steps->is_built[c] = set_codes(dc, dc_table, true) && set_codes(ac, ac_table, false);
    if (!steps->is_built[c])
        return false;
    Step *own = steps->all + c * COMPONENT_STEPS;
    build(own + START, START_BITS, PREFIX_SLOTS, dc, ac);
    build(own + MIDDLE, MIDDLE_BITS, PREFIX_SLOTS, NULL, ac);
    build(own + TAIL, TAIL_BITS, 0, NULL, ac);
    return true;
}

/* `owner` has the component whose tables each one uses. */
static void set_layout(Steps *steps, const Header *h, const int *owner)
{
    uint16_t *tables = steps->table_at + FIRST_SLOT;
    int period = 64 * mcu_blocks(h), count = SLOTS - FIRST_SLOT;
    for (int next = 0; next < period; next++) {
        int c = most(0, next / 64 - luma_blocks(h) + 1), k = next % 64;
        int table = k == 0 ? START : k < 64 - PREFIX_SLOTS ? MIDDLE : TAIL;
        tables[next] = (uint16_t)(owner[c] * COMPONENT_STEPS + table);
    }
    for (int done = period; done < count; done *= 2)
        memcpy(tables + done, tables, (size_t)least(done, count - done) * sizeof *tables);
}

bool set_steps(Steps *steps, const Header *h)
{
    const Scan *scan = &h->scan;
    int owner[3] = {0};
    for (int c = 0; c < h->components; c++) {
        bool shares = c && scan->dc[c] == scan->dc[c - 1] && scan->ac[c] == scan->ac[c - 1];
        owner[c] = shares ? owner[c - 1] : c;
        if (!shares && !set_component(steps, c, scan->dc[c], scan->ac[c]))
            return false;
    }
    int layout = mcu_blocks(h) << 4 | owner[1] << 2 | owner[2];
    if (layout != steps->layout)
        set_layout(steps, h, owner);
    steps->layout = layout;
    return true;
}
