/* A vector that straddles two cache lines takes twice as long to load or store. */
#pragma once

#include <stdlib.h>

enum { CACHE_LINE = 64 };

static inline void *allocate_lines(size_t size)
{
    return aligned_alloc(CACHE_LINE, (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE);
}
