/* The memory for one image, which is freed all at once.
 *
 * Each piece begins on a cache line, so that no vector straddles two. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

enum { CACHE_LINE = 64 };

typedef struct {
    void *last; /* The line before each piece points to that of the piece before. */
} Arena;

/* NULL if memory runs out. */
static inline void *allocate(Arena *arena, size_t size)
{
    void *piece;
    if (posix_memalign(&piece, CACHE_LINE, CACHE_LINE + size))
        return NULL;
    *(void **)piece = arena->last;
    arena->last = piece;
    return (char *)piece + CACHE_LINE;
}

static inline void free_all(Arena *arena)
{
    for (void *piece; (piece = arena->last); free(piece))
        arena->last = *(void **)piece;
}

/* For the caller's memory, which has a line to spare. */
static inline void *first_line(void *memory)
{
    return (char *)memory + -(uintptr_t)memory % CACHE_LINE;
}
