/* Arguments with fresh outputs of the right shapes. */
#ifndef TESTS_SUPPORT_CALLS_H
#define TESTS_SUPPORT_CALLS_H

#include "tests/support/tensors.h"

moebit_quantize_args quantize_args_for(moebit_format format, moebit_tensor x, const char *numerics);

/* Replaces the outputs, to suit the options that are now set. */
moebit_quantize_args with_quantize_outputs(moebit_quantize_args args);

/* States NVFP4's global scale of 1, which the library would otherwise fit to the values. */
moebit_quantize_args with_unit_scale(moebit_quantize_args args);

/* Runs the library on fresh outputs, and returns the arguments that hold them. */
moebit_quantize_args quantized(moebit_quantize_args args);

moebit_tensor swizzled(moebit_tensor linear, moebit_scale_layout layout);

#endif
