/* Operands on which every parameter of a tensor core shows. */
#ifndef MOEBIT_PROBE_STIMULI_H
#define MOEBIT_PROBE_STIMULI_H

#include "probe/device.h"

#define PROBE_ROWS 4096
#define PROBE_PLAIN_ROWS 256 /* the first: their sums are exact under every model */
#define PROBE_TINY_ROWS 128  /* of NVFP4, the next: the grid cuts tiny groups, and c is 0 */

/* Adds the tensors of a paired `dot` case to `file`, with a zeroed out.d, and points `args` at
 * them. */
moebit_status probe_make_stimuli(const probe_instruction *instruction, uint64_t seed,
                                 moebit_file *file, moebit_dot_args *args, moebit_error *error);

#endif
