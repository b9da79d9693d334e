#ifndef MOEBIT_COMMON_RUNTIME_INTERRUPT_H
#define MOEBIT_COMMON_RUNTIME_INTERRUPT_H

#include "common/runtime/context.h"

/* Makes `context` the one whose call an interrupt of this thread fails. Gives the former one. */
moebit_context *moebit_interruptible(moebit_context *context);

/* Whether this thread's call is to end. It asks the thread's interrupt check if that is due. */
bool moebit_interrupted(void);

#endif
