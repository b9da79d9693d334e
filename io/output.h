/* An output file that appears whole or not at all. */
#ifndef MOEBIT_IO_OUTPUT_H
#define MOEBIT_IO_OUTPUT_H

#include "io/error.h"

#include <signal.h>

/* The signals that wait while an unfinished file has a name. */
#define MOEBIT_INTERRUPTS SIGHUP, SIGINT, SIGTERM

typedef struct moebit_span {
    const void *data;
    size_t bytes;
} moebit_span;

/* Writes the spans one after another. A symbolic link is followed, and a file that is
 * replaced keeps its permissions. A pipe or device is written to directly. */
moebit_status moebit_write_whole(const char *path, const moebit_span *spans, size_t count,
                                 moebit_error *error);

#endif
