/* Structs that begin with their size, which the caller's release decides. Both libraries compile
 * this, so that they treat such a struct alike. */
#ifndef MOEBIT_COMMON_RUNTIME_SIZED_H
#define MOEBIT_COMMON_RUNTIME_SIZED_H

#include "moebit/base.h"

#include <stdio.h>
#include <string.h>

/* Fills in the caller's struct of `size` bytes from ours. */
static inline void moebit_sized_write(void *theirs, size_t size, const void *ours, size_t our_size)
{
    if (!theirs || size < sizeof size)
        return;
    memset(theirs, 0, size);
    memcpy(theirs, ours, size < our_size ? size : our_size);
    memcpy(theirs, &size, sizeof size);
}

/* Whether the caller's struct has its size set, and to no more than this release knows. */
static inline moebit_status moebit_sized_check(const void *theirs, size_t our_size,
                                               moebit_error *error)
{
    size_t size = 0;
    if (theirs)
        memcpy(&size, theirs, sizeof size);
    const bool set = size > sizeof size && size % sizeof size == 0;
    if (set && size <= our_size)
        return MOEBIT_OK;
    const moebit_status status = set ? MOEBIT_UNSUPPORTED : MOEBIT_INVALID;
    if (!error)
        return status;
    error->status = status;
    if (!theirs)
        (void)snprintf(error->message, sizeof error->message, "a struct is NULL");
    else if (!set)
        (void)snprintf(error->message, sizeof error->message,
                       "a struct's size is %zu; call its defaults function first, or set `size` "
                       "in a struct of results",
                       size);
    else
        (void)snprintf(error->message, sizeof error->message,
                       "a struct has %zu bytes, and release %s knows only %zu", size,
                       moebit_version(), our_size);
    return status;
}

/* Overwrites our defaults with the fields that the caller's struct has, unless that is NULL. */
static inline moebit_status moebit_sized_read(void *ours, size_t our_size, const void *theirs,
                                              moebit_error *error)
{
    const moebit_status status = theirs ? moebit_sized_check(theirs, our_size, error) : MOEBIT_OK;
    if (theirs && status == MOEBIT_OK) {
        size_t size;
        memcpy(&size, theirs, sizeof size);
        memcpy(ours, theirs, size);
        memcpy(ours, &our_size, sizeof our_size);
    }
    return status;
}

#endif
