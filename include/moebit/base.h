/* Version, status codes and the names of enumerated values. */
#ifndef MOEBIT_BASE_H
#define MOEBIT_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MOEBIT_VERSION_MAJOR 0
#define MOEBIT_VERSION_MINOR 1
#define MOEBIT_VERSION_PATCH 0

#ifdef __cplusplus
#define MOEBIT_LINKAGE extern "C"
#else
#define MOEBIT_LINKAGE
#endif

#ifdef __GNUC__
#define MOEBIT_API MOEBIT_LINKAGE __attribute__((visibility("default")))
#else
#define MOEBIT_API MOEBIT_LINKAGE
#endif

typedef enum moebit_status {
    MOEBIT_OK,
    MOEBIT_INVALID,       /* the input breaks a rule */
    MOEBIT_UNSUPPORTED,   /* valid, but this build, backend or machine cannot give those bits */
    MOEBIT_OUT_OF_MEMORY, /* host or device memory */
    MOEBIT_DEVICE_ERROR,  /* the GPU or its driver failed; outputs are undefined */
    MOEBIT_IO_ERROR,
} moebit_status;

/* "major.minor.patch" of the library that is loaded. */
MOEBIT_API const char *moebit_version(void);

/* The names of an enumeration, indexed by value and ended by NULL, or NULL for an unknown key.
 * `key` is the enumeration's type name without its prefix ("format", "routing_method", "status")
 * or a field of moebit_numerics ("accumulate", "gemm1_out"). The strings are static. */
MOEBIT_API const char *const *moebit_choices(const char *key);

/* The name of one value, or "?" if there is none. */
MOEBIT_API const char *moebit_choice_name(const char *key, int value);

/* The value of one name, in any letter case, or -1. */
MOEBIT_API int moebit_choice_value(const char *key, const char *name);

#endif
