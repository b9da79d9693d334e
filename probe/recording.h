/* Recordings are case files, and are judged by running them as `moebit check` would. */
#ifndef MOEBIT_PROBE_RECORDING_H
#define MOEBIT_PROBE_RECORDING_H

#include "probe/probe.h"
#include "validate/judge/compare.h"

/* Makes finding->recording, without tensors. */
moebit_status probe_start_recording(const probe_setup *setup, const probe_item *item,
                                    const char *op, probe_finding *finding, moebit_error *error);

/* Sets a key to a value of the enumeration `choices`. */
moebit_status probe_set_choice(moebit_file *file, const char *key, const char *choices, int value,
                               moebit_error *error);

/* Holds a `dot` recording to its keys. `detail` may be NULL, and is left alone if all agree. */
moebit_status probe_replay(const probe_setup *setup, const moebit_file *recording,
                           moebit_difference *difference, char *detail, size_t size,
                           moebit_error *error);

#endif
