/* A ring of the latest rows of some planes. */
#pragma once

#include "arena.h"
#include "kernel.h"

/* Loops work on whole vectors, so they may read and write this far past a row's end. */
enum { ROW_SLACK = 128 };

typedef struct {
    uint8_t *memory;
    ptrdiff_t plane_stride, row_stride;
    int count;
} Rows;

/* At least `count` rows: a power of two, which saves dividing. False if memory runs out. */
static inline bool rows_create(Arena *arena, Rows *rows, int length, int count, int planes)
{
    while (count & (count - 1))
        count += count & -count;
    /* An odd number of cache lines, so that the rows of a block do not evict one another. */
    ptrdiff_t stride = (ptrdiff_t)(divide_up(length + ROW_SLACK, CACHE_LINE) | 1) * CACHE_LINE;
    uint8_t *memory = allocate(arena, (size_t)(stride * planes * count));
    *rows = (Rows){memory, stride, stride * planes, count};
    return memory;
}

static inline uint8_t *row_of(const Rows *rows, int y, int plane)
{
    return rows->memory + (y & (rows->count - 1)) * rows->row_stride + plane * rows->plane_stride;
}
