#include "progressive.h"

#include "huffman.h"

enum { MOST_SCANS = 64, LOOKUP_BITS = 9, INVALID_RUN = 64 };

typedef enum { FIRST_DC, REFINE_DC, FIRST_AC, REFINE_AC } Kind;

typedef struct {
    uint8_t length; /* Of the code and the bits after it. 0 if the lookup does not have the code. */
    uint8_t size;   /* Of those bits. */
    uint8_t run;    /* The zeros before the value. */
    bool ends;      /* It ends the band in this block and some more. */
} Symbol;

typedef struct {
    Symbol lookup[1 << LOOKUP_BITS];
    Codes codes;
} Table;

typedef struct {
    const uint8_t *next;
    uint64_t bits; /* Aligned to the left. */
    uint64_t count;
    int ended; /* The blocks to come in which the band has ended already. */
} Reader;

/* A scan on its way through the image. */
typedef struct {
    Scan scan;
    Kind kind;
    Stream stream;
    Reader reader;
    int columns, rows; /* Its MCUs. In a scan of one component, each is a block. */
    int until_restart, prediction[3];
    size_t restarts;
    Table tables[]; /* For each of its components. */
} Pass;

typedef struct {
    const Header *h;
    int16_t *blocks; /* A row of MCUs. */
    /* For each block, its AC coefficients that are not zero. The kth has bit 63 - k. */
    uint64_t *masks;
    uint64_t places[256]; /* For each byte of a mask, the places of its ones, a byte for each. */
} Row;

static inline Symbol meaning_of(int symbol, int length, Kind kind, int shift)
{
    int run = symbol >> 4, size = symbol & 15;
    int largest = kind == FIRST_DC ? MOST_DC_BITS : kind == FIRST_AC ? MOST_AC_BITS - shift : 1;
    if (symbol < 0 || size > largest)
        return (Symbol){1, 0, INVALID_RUN, false};
    if (kind != FIRST_DC && !size && symbol != SIXTEEN_ZEROS)
        return (Symbol){(uint8_t)(length + run), (uint8_t)run, 0, true};
    return (Symbol){(uint8_t)(length + size), (uint8_t)size, (uint8_t)run, false};
}

static bool set_table(Table *t, const uint8_t *table, Kind kind, int shift)
{
    if (!table || !set_codes(&t->codes, table, kind == FIRST_DC))
        return false;
    Symbol *to = memset(t->lookup, 0, sizeof t->lookup);
    const uint8_t *symbol = t->codes.symbols;
    for (int length = 1; length <= LOOKUP_BITS; length++)
        for (int n = t->codes.counts[length - 1]; n; n--) {
            Symbol meaning = meaning_of(*symbol++, length, kind, shift);
            for (int i = 0; i < 1 << (LOOKUP_BITS - length); i++)
                memcpy(to++, &meaning, sizeof meaning);
        }
    return true;
}

static inline Reader reader_at(uint64_t position) { return (Reader){.next = byte_at(position)}; }

/* To at least 56 bits. */
INLINE void refill(Reader *r)
{
    r->bits |= big_endian_word(r->next) >> r->count;
    r->next += (63 - r->count) / 8;
    r->count |= 56;
}

INLINE uint64_t take(Reader *r, uint64_t count)
{
    uint64_t taken = r->bits >> 1 >> (63 - count);
    r->bits <<= count;
    r->count -= count;
    return taken;
}

/* Whether only padding is left before `end`, and no run of blocks goes on. */
static inline bool is_at(Reader r, uint64_t end)
{
    return end - ((uintptr_t)r.next * 8 - r.count) < 8 && !r.ended;
}

/* `extra` gets the bits after the code. At least 26 are left in the reader. */
INLINE Symbol next_symbol(Reader *r, const Table *t, Kind kind, int shift, int *extra)
{
    refill(r);
    const Symbol *entry = &t->lookup[r->bits >> (64 - LOOKUP_BITS)];
    Symbol s = {entry->length, entry->size, entry->run, entry->ends};
    if (__builtin_expect(!s.length, 0)) {
        int length, symbol = find_symbol(&t->codes, r->bits, &length);
        s = meaning_of(symbol, length, kind, shift);
    }
    *extra = (int)_bzhi_u64(take(r, s.length), s.size);
    return s;
}

INLINE bool first_dc(Reader *r, const Table *t, int shift, int *prediction, int16_t *block)
{
    int extra;
    Symbol s = next_symbol(r, t, FIRST_DC, shift, &extra);
    int value = (*prediction += extended(extra, s.size)) * (1 << shift);
    *block = (int16_t)value;
    return !s.run && value >= -DC_RANGE && value < DC_RANGE;
}

INLINE bool first_ac(Reader *r, const Table *t, Scan scan, int16_t *block, uint64_t *mask)
{
    if (r->ended) {
        r->ended--;
        return true;
    }
    uint64_t found = 0;
    for (int k = scan.first, extra; k <= scan.last; k++) {
        Symbol s = next_symbol(r, t, FIRST_AC, scan.shift, &extra);
        if (s.ends) {
            r->ended = (1 << s.size) + extra - 1;
            break;
        }
        if ((k += s.run) > scan.last)
            return false;
        block[k] = (int16_t)(extended(extra, s.size) * (1 << scan.shift));
        found |= (uint64_t)(s.size > 0) << (63 - k);
    }
    *mask |= found;
    return true;
}

/* Appends up to 63 bits to `word`. The reader has at least 26. */
INLINE uint64_t append(Reader *r, uint64_t word, uint64_t count)
{
    if (__builtin_expect(count > 26, 0)) {
        word = word << 26 | take(r, 26);
        count -= 26;
        refill(r);
    }
    return word << count | take(r, count);
}

/* Moves the coefficients in `mask` away from zero. */
INLINE void correct(int16_t *block, uint64_t mask, int amount)
{
    const __m256i each = _mm256_setr_epi16(-32768, 16384, 8192, 4096, 2048, 1024, 512, 256, 128, 64,
                                           32, 16, 8, 4, 2, 1);
    for (int i = 0; i < 4; i++) {
        __m256i *values = (__m256i *)block + i;
        __m256i bits = _mm256_set1_epi16((short)(mask >> (48 - 16 * i))) & each;
        __m256i amounts = _mm256_cmpeq_epi16(bits, each) & _mm256_set1_epi16((short)amount);
        *values = _mm256_add_epi16(*values, _mm256_sign_epi16(amounts, *values));
    }
}

/* A run counts only the places that are still zero, and each other place that it passes has a bit
 * of correction. With a list of the zeros, neither needs a loop over the places. */
INLINE bool refine_ac(Reader *r, const Table *t, Scan scan, const uint64_t *places, int16_t *block,
                      uint64_t *mask)
{
    const uint64_t band = ~0ull >> scan.first & ~0ull << (63 - scan.last), old = *mask & band;
    uint64_t corrections = 0, left = (uint64_t)__builtin_popcountll(old);
    if (r->ended)
        r->ended--;
    else {
        uint8_t zeros[64 + 8];
        size_t count = 0, next = 0;
        for (unsigned i = 0; i < 8; i++) {
            unsigned byte = (uint8_t)((band ^ old) >> (56 - 8 * i));
            uint64_t eight = places[byte] + i * 0x0808080808080808u;
            memcpy(zeros + count, &eight, sizeof eight);
            count += (size_t)__builtin_popcount(byte);
        }
        uint64_t found = 0;
        for (size_t k = (size_t)scan.first; k <= (size_t)scan.last; k++, next++) {
            int extra;
            Symbol s = next_symbol(r, t, REFINE_AC, scan.shift, &extra);
            if (s.ends) {
                r->ended = (1 << s.size) + extra - 1;
                break;
            }
            if ((next += s.run) >= count)
                return false;
            uint64_t passed = zeros[next] - (k + s.run);
            k = zeros[next];
            corrections = append(r, corrections, passed);
            left -= passed;
            block[k] = (int16_t)((2 * extra - s.size) * (1 << scan.shift));
            found |= (uint64_t)s.size << (63 - k);
        }
        *mask |= found;
    }
    if (old) {
        refill(r);
        correct(block, _pdep_u64(append(r, corrections, left), old), 1 << scan.shift);
    }
    return true;
}

/* Before each MCU, which cannot then read past the stream's padding. */
INLINE bool start_mcu(Pass *p, Reader *r)
{
    if (p->scan.restart_interval && !p->until_restart--) {
        uint64_t marker = p->stream.markers[p->restarts++];
        if (!is_at(*r, marker))
            return false;
        *r = reader_at(marker + MARKER_BITS);
        p->until_restart = p->scan.restart_interval - 1;
        memset(p->prediction, 0, sizeof p->prediction);
    }
    return r->next <= byte_at(p->stream.end) + sizeof r->bits;
}

/* The nth block of the row, which is of the scan's ith component. */
INLINE bool decode_block(Pass *p, Reader *r, Scan scan, const Kind kind, int i, Row *row, int n)
{
    int16_t *block = row->blocks + 64 * n;
    if (kind == FIRST_DC)
        return first_dc(r, &p->tables[i], scan.shift, &p->prediction[i], block);
    if (kind == FIRST_AC)
        return first_ac(r, p->tables, scan, block, row->masks + n);
    if (kind == REFINE_AC)
        return refine_ac(r, p->tables, scan, row->places, block, row->masks + n);
    refill(r);
    *block |= (int16_t)(take(r, 1) << scan.shift);
    return true;
}

/* The scan's part of this row of MCUs. `kind` is a constant in each copy. */
INLINE bool decode_row_as(Pass *p, const Kind kind, Row *row, int y)
{
    const Header *h = row->h;
    const Scan scan = p->scan;
    const int per_mcu = mcu_blocks(h), columns = p->columns;
    Reader r = p->reader;
    if (kind <= REFINE_DC && scan.components > 1) {
        for (int x = 0; x < columns; x++) {
            if (!start_mcu(p, &r))
                return false;
            for (int i = 0; i < scan.components; i++) {
                int c = p->scan.component[i];
                for (int n = first_block(h, c); n < first_block(h, c + 1); n++)
                    if (!decode_block(p, &r, scan, kind, i, row, x * per_mcu + n))
                        return false;
            }
        }
    } else {
        const int c = scan.component[0], down = c ? 1 : h->down, paired = !c && h->across == 2;
        for (int line = 0; line < least(down, p->rows - y * down); line++)
            for (int x = 0, first = first_block(h, c) + line * h->across; x < columns; x++) {
                int n = first + (x >> paired) * per_mcu + (x & paired);
                if (!start_mcu(p, &r) || !decode_block(p, &r, scan, kind, 0, row, n))
                    return false;
            }
    }
    p->reader = r;
    return true;
}

static __attribute__((noinline)) bool decode_row(Pass *p, Row *row, int y)
{
    switch (p->kind) {
    case FIRST_DC:
        return decode_row_as(p, FIRST_DC, row, y);
    case REFINE_DC:
        return decode_row_as(p, REFINE_DC, row, y);
    case FIRST_AC:
        return decode_row_as(p, FIRST_AC, row, y);
    default:
        return decode_row_as(p, REFINE_AC, row, y);
    }
}

/* Whether the scan may come next. `missing` has how many low bits each coefficient lacks, or -1
 * before its first scan. */
static bool follows(const Scan *scan, int8_t missing[3][64])
{
    if (scan->first > scan->last || scan->last > 63 || scan->shift >= MOST_AC_BITS ||
        (scan->first ? scan->components > 1 : scan->last > 0) ||
        (scan->shift_before && scan->shift != scan->shift_before - 1))
        return false;
    for (int i = 0; i < scan->components; i++) {
        int8_t *own = missing[scan->component[i]];
        if (scan->first && own[0] < 0)
            return false;
        for (int k = scan->first; k <= scan->last; k++) {
            if (own[k] != (scan->shift_before ? scan->shift_before : -1))
                return false;
            own[k] = (int8_t)scan->shift;
        }
    }
    return true;
}

/* Just after the first marker that is not for a restart, or else the end of the file. */
static const uint8_t *scan_end(const uint8_t *at, const uint8_t *end)
{
    for (; (at = memchr(at, 0xFF, (size_t)(end - at))) && end - at >= 2; at += 2)
        if (at[1] && (at[1] & 0xF8) != 0xD0)
            return at + 2;
    return end;
}

/* For the header's latest scan. */
static Pass *start_pass(Arena *arena, const Header *h)
{
    const Scan *scan = &h->scan;
    Kind kind = (scan->first ? FIRST_AC : FIRST_DC) + (scan->shift_before > 0);
    int tables = kind == REFINE_DC ? 0 : scan->components;
    Pass *p = allocate(arena, sizeof *p + (size_t)tables * sizeof *p->tables);
    if (!p)
        return NULL;
    bool is_luma = scan->components == 1 && scan->component[0] == 0;
    *p = (Pass){.scan = *scan,
                .kind = kind,
                .columns = is_luma ? divide_up(h->width, 8) : mcus_across(h),
                .rows = is_luma ? divide_up(h->height, 8) : mcus_down(h),
                .until_restart = scan->restart_interval};
    for (int i = 0; i < tables; i++)
        if (!set_table(&p->tables[i], scan->first ? scan->ac[i] : scan->dc[i], kind, scan->shift))
            return NULL;
    if (!unstuff(arena, scan->data, scan_end(scan->data, h->end), p->columns * p->rows,
                 scan->restart_interval, &p->stream))
        return NULL;
    p->reader = reader_at(p->stream.start);
    return p;
}

/* Returns how many scans there are, or 0. */
static int start_passes(Arena *arena, Header *h, Pass **passes)
{
    int8_t missing[3][64];
    memset(missing, -1, sizeof missing);
    for (int count = 0; count < MOST_SCANS;) {
        if (!follows(&h->scan, missing) || !(passes[count] = start_pass(arena, h)))
            return 0;
        const uint8_t *marker = passes[count++]->stream.next_marker;
        if (marker[1] == END_OF_IMAGE) {
            static const int8_t none[3][64];
            return memcmp(missing, none, (size_t)h->components * 64) ? 0 : count;
        }
        if (!read_next_scan(marker, h))
            return 0;
    }
    return 0;
}

const uint8_t *decode_progressive(Arena *arena, Header *h, Strips *strips)
{
    Pass *passes[MOST_SCANS];
    const int count = start_passes(arena, h, passes);
    const size_t blocks = (size_t)(mcus_across(h) * mcu_blocks(h));
    const size_t block_bytes = blocks * 64 * sizeof(int16_t), mask_bytes = blocks * 8;
    Row row = {h, allocate(arena, block_bytes), allocate(arena, mask_bytes), {0}};
    if (!count || !row.blocks || !row.masks)
        return NULL;
    for (unsigned byte = 1; byte < 256; byte++) {
        unsigned place = (unsigned)__builtin_clz(byte) - 24;
        row.places[byte] = row.places[byte ^ 128 >> place] << 8 | place;
    }
    for (int y = 0; y < mcus_down(h); y++) {
        if (!y || !strips) /* The strips zero what they are given. */
            memset(row.blocks, 0, block_bytes);
        memset(row.masks, 0, mask_bytes);
        for (int n = 0; n < count; n++)
            if (!decode_row(passes[n], &row, y))
                return NULL;
        if (strips && !strips_add(strips, row.blocks, mcus_across(h)))
            return NULL;
    }
    for (int n = 0; n < count; n++)
        if (!is_at(passes[n]->reader, passes[n]->stream.end))
            return NULL;
    return passes[count - 1]->stream.next_marker;
}
