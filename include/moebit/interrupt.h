/* Ending a long call early, as for Ctrl-C. */
#ifndef MOEBIT_INTERRUPT_H
#define MOEBIT_INTERRUPT_H

#include "moebit/base.h"

typedef bool (*moebit_interrupt_check)(void *user);

/* While this thread computes, on any context, it calls `check` about every `seconds`. If that
 * returns true, the call in progress fails with MOEBIT_IO_ERROR and its outputs are undefined.
 * Work that a GPU has been given is not ended. A NULL `check` removes it. */
MOEBIT_API void moebit_set_interrupt_check(moebit_interrupt_check check, void *user,
                                           double seconds);

#endif
