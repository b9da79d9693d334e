/* moebit: low-precision mixture-of-experts layers, to the bit.
 *
 * Every operation takes a context and one struct of arguments. Fill the struct with its
 * `_defaults` function first: it records the struct's size, which lets later releases add fields.
 * Arguments are checked before anything is written, so a call that returns MOEBIT_INVALID or
 * MOEBIT_UNSUPPORTED leaves its outputs as they were. The library keeps no pointer to arguments.
 *
 * This header is the library moebit. Those of moebit_tools are included one by one: file.h, case.h,
 * judge.h, suite.h, fuzz.h and checkpoint.h. */
#ifndef MOEBIT_MOEBIT_H
#define MOEBIT_MOEBIT_H

#include "moebit/balance.h"
#include "moebit/base.h"
#include "moebit/comm.h"
#include "moebit/context.h"
#include "moebit/dot.h"
#include "moebit/evaluate.h"
#include "moebit/finalize.h"
#include "moebit/interrupt.h"
#include "moebit/layout.h"
#include "moebit/moe.h"
#include "moebit/norm.h"
#include "moebit/numerics.h"
#include "moebit/parallel.h"
#include "moebit/quantize.h"
#include "moebit/route.h"
#include "moebit/tensor.h"
#include "moebit/weights.h"

#endif
