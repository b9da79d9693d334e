/* Filling in a moebit_error. */
#ifndef MOEBIT_IO_ERROR_H
#define MOEBIT_IO_ERROR_H

#include "moebit/file.h"

#include <errno.h>

#ifdef __GNUC__
#define MOEBIT_FORMAT_STRING(position) __attribute__((format(printf, position, (position) + 1)))
#else
#define MOEBIT_FORMAT_STRING(position)
#endif

/* Leaves the calling function if `call` fails. */
#define MOEBIT_PROPAGATE(call)             \
    do {                                   \
        moebit_status propagated = (call); \
        if (propagated != MOEBIT_OK)       \
            return propagated;             \
    } while (0)

void moebit_error_format(moebit_error *error, moebit_status status, const char *format, ...)
    MOEBIT_FORMAT_STRING(3);

/* Gives `status`. A macro, so that compilers and analysers see which status a caller returns. */
#define moebit_error_set(error, status, ...) \
    (moebit_error_format((error), (status), __VA_ARGS__), (status))

#define moebit_error_memory(error) moebit_error_set(error, MOEBIT_OUT_OF_MEMORY, "out of memory")

/* The failure that errno tells of, after "what: ". */
void moebit_error_errno(moebit_error *error, const char *what);
#define moebit_error_system(error, what)          \
    (errno == ENOMEM ? moebit_error_memory(error) \
                     : (moebit_error_errno((error), (what)), MOEBIT_IO_ERROR))

/* Puts "prefix: " before the message. */
void moebit_error_prefix(moebit_error *error, const char *prefix);

#endif
