/* The configuration of AMD's Quark. `settings` is the quantization_config. */
#ifndef MOEBIT_IO_CHECKPOINT_QUARK_H
#define MOEBIT_IO_CHECKPOINT_QUARK_H

#include "io/checkpoint/scheme.h"

#define MOEBIT_QUARK "quark"

/* As their namesakes in scheme.h. */
moebit_status moebit_quark_check(const json_t *settings, moebit_error *error);
const json_t *moebit_quark_block(const json_t *settings);
moebit_status moebit_quark_of_module(const json_t *settings, const char *path, moebit_format format,
                                     moebit_input_scheme *input, moebit_error *error);

#endif
