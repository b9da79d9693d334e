/* What the ranks should do, written out from the rules and sharing nothing with comm/. */
#ifndef TESTS_COMM_MODEL_H
#define TESTS_COMM_MODEL_H

#include "tests/comm/world.h"

/* Linear placement, by dealing. */
static inline moebit_range dealt(int64_t count, int parts, int part)
{
    moebit_range range = {0, 0};
    for (int64_t i = 0; i < count; i++) {
        range.first += i % parts < part;
        range.count += i % parts == part;
    }
    return range;
}

/* The rank to which a slot sends its token, or -1. */
static inline int target_of(moebit_tensor ids, int64_t token, int64_t slot, int experts)
{
    int owners[MOEBIT_MAX_SLOTS];
    for (int64_t k = 0; k <= slot; k++) {
        owners[k] = -1;
        EACH_RANK (rank)
            if (get(ids, token, k) >= (float)dealt(experts, ranks, rank).first)
                owners[k] = rank;
    }
    for (int64_t k = 0; k < slot; k++)
        if (owners[k] == owners[slot])
            return -1;
    return owners[slot];
}

/* Spoils `terms`. */
static inline float combined(float *terms, int count)
{
    if (count == 12 || count == 14 || count == 18)
        for (int i = 1; i < count; i++)
            terms[0] += terms[i];
    else
        for (int step = 1; step < count; step *= 2)
            for (int i = 0; i + step < count; i += 2 * step)
                terms[i] += terms[i + step];
    return terms[0];
}

static inline moebit_range chunk_of(int64_t tokens, int rank)
{
    const int64_t size = (tokens + ranks - 1) / ranks;
    const int64_t first = rank * size < tokens ? rank * size : tokens;
    return (moebit_range){first, first + size < tokens ? size : tokens - first};
}

/* A view of some rows. An absent tensor stays absent. */
static inline moebit_tensor rows_in(moebit_tensor tensor, moebit_range range)
{
    return tensor.dtype ? slice(tensor, range.first, range.count) : tensor;
}

#endif
