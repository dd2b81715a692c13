/* The size of a cache line, and memory that begins on one, so that no vector straddles two. */
#pragma once

#include <stdlib.h>

enum { CACHE_LINE = 64 };

static inline void *allocate_lines(size_t size)
{
    return aligned_alloc(CACHE_LINE, (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE);
}
