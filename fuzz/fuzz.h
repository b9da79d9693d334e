/* What the libFuzzer targets share. A finding aborts the process. */
#ifndef MOEBIT_FUZZ_TARGETS_H
#define MOEBIT_FUZZ_TARGETS_H

#include "validate/selftest/selftest.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

_Noreturn void fuzz_fail(const char *format, ...) MOEBIT_FORMAT_STRING(1);

/* For calls that have no reason to fail. */
extern moebit_error fuzz_error;
void fuzz_require(moebit_status status);

/* `ref`, and `cpu` in each instruction set that the machine has. */
const moebit_panel *fuzz_panel(void);

moebit_tensor fuzz_view(const moebit_file *file, const char *name);
void fuzz_expect_same(const char *what, moebit_tensor expected, moebit_tensor got);

/* The first eight bytes draw a case of the operation, of any kind. The rest are patches to its
 * tensors: a tensor's number, three bytes of offset, a length, and up to 16 bytes to write there.
 * All backends must then agree. If they compute the case, `check` gets it with its results. */
typedef void fuzz_check(moebit_file *file, const moebit_file *results);
void fuzz_operation(const char *name, const uint8_t *data, size_t size, fuzz_check *check);

/* The bytes as a file, or NULL if the reader refuses them. */
moebit_file *fuzz_open(const uint8_t *data, size_t size);

/* second_opinion.c. Starts the oracle's memory anew, and gives the case's arguments with their
 * inputs in place, under no preset, which the oracle does not know. `*results` are the
 * reference's; the caller closes them. NULL if the case is valid only under its preset. */
void *fuzz_oracle_arguments(moebit_file *file, moebit_numerics **numerics, moebit_file **results);

#endif
