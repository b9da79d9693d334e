/* The choice among an expert's replicas as a step of the layer. */
#ifndef MOEBIT_COMMON_BALANCE_REPLICAS_H
#define MOEBIT_COMMON_BALANCE_REPLICAS_H

#include "common/runtime/arguments.h"
#include "moebit/balance.h"

/* Checks everything but the ids. */
bool moebit_replicas_check(moebit_context *context, const moebit_replicas_args *given,
                           moebit_replica_tables *tables);

#endif
