/* Dense tensors on the way to and from a context's memory. Absent tensors stay absent. */
#ifndef TESTS_SUPPORT_DEVICE_H
#define TESTS_SUPPORT_DEVICE_H

#include "tests/support/tensors.h"

/* The caller frees its data with moebit_free(). */
moebit_tensor uploaded(moebit_context *device, moebit_tensor host);

/* Into scratch memory; it frees the device's side. */
moebit_tensor taken_back(moebit_context *device, moebit_tensor tensor);

#endif
