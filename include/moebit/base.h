/* Version, errors and the names of enumerated values.
 *
 * Later releases of the same major version may add functions, values at the end of an enumeration,
 * and fields at the end of two kinds of struct:
 *   - one that begins with `size`. Its `_defaults` function sets that; in a struct of results,
 *     which has no such function, the caller does. A size beyond the library's own is unsupported.
 *   - one that only the library makes, and hands out by pointer.
 * Every other struct keeps its layout. */
#ifndef MOEBIT_BASE_H
#define MOEBIT_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MOEBIT_VERSION_MAJOR 1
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
    MOEBIT_IO_ERROR,      /* a file cannot be read or written, or a rank does not answer */
} moebit_status;

/* Why a call failed, for the calls that do not leave that in a context. Wherever one is asked for,
 * it may be NULL, and it says nothing after a success. */
typedef struct moebit_error {
    moebit_status status;
    char message[1024];
} moebit_error;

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
