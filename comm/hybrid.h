/* The scheme hybrid, which each call turns into one of two others. */
#ifndef MOEBIT_COMM_HYBRID_H
#define MOEBIT_COMM_HYBRID_H

#include "comm/layer.h"

/* Replaces a placement by that of the path for few tokens, or for many. */
bool moebit_place_hybrid(const moebit_comm *comm, bool few, moebit_placement *placement);

/* Takes the copied arguments of a call, and settles its placement and numerics. */
bool moebit_choose_hybrid_path(const moebit_comm *comm, moebit_layer_call *call);

#endif
