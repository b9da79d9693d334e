/* Functions of libraries that are loaded at run time. */
#ifndef MOEBIT_COMMON_RUNTIME_DYNLIB_H
#define MOEBIT_COMMON_RUNTIME_DYNLIB_H

#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

/* The first of `names`, which end with NULL, that loads; or NULL. It stays loaded, because such
 * libraries keep threads and handlers that outlive their last call. */
static inline void *moebit_load_library(const char *const *names)
{
    void *library = NULL;
    for (; *names && !library; names++)
        library = dlopen(*names, RTLD_NOW | RTLD_LOCAL);
    return library;
}

/* `pointer` is the address of a function pointer. */
static inline bool moebit_find_function(void *library, const char *name, void *pointer)
{
    void *address = library ? dlsym(library, name) : NULL;
    memcpy(pointer, &address, sizeof address);
    return address != NULL;
}

#endif
