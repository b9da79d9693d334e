/* Structs that begin with their size, which a caller built against another release may have
 * shorter or longer. */
#ifndef MOEBIT_VALIDATE_SIZED_H
#define MOEBIT_VALIDATE_SIZED_H

#include <stddef.h>
#include <string.h>

static inline void moebit_sized_copy(void *to, size_t to_size, const void *from, size_t from_size)
{
    size_t common = to_size < from_size ? to_size : from_size;
    if (common > sizeof(size_t))
        memcpy((size_t *)to + 1, (const size_t *)from + 1, common - sizeof(size_t));
}

/* Fills in the caller's struct from ours. */
static inline void moebit_sized_write(void *theirs, size_t size, const void *ours, size_t our_size)
{
    if (!theirs || size < sizeof size)
        return;
    memset(theirs, 0, size);
    *(size_t *)theirs = size;
    moebit_sized_copy(theirs, size, ours, our_size);
}

/* Overwrites our defaults with the fields that the caller's struct has, if there is one. */
static inline void moebit_sized_read(void *ours, const void *theirs)
{
    if (theirs)
        moebit_sized_copy(ours, *(size_t *)ours, theirs, *(const size_t *)theirs);
}

#endif
