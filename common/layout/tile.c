/* The token tiles that real kernels pick. */
#include "common/runtime/arguments.h"

#define LEAST_TILE 8

static int64_t power_of_two_from(int64_t least, int64_t limit)
{
    int64_t power = 1;
    while (power < least && power < limit)
        power *= 2;
    return power;
}

int32_t moebit_tile_tokens_dim(moebit_tile_rule rule, int32_t tokens, int32_t num_experts,
                               int32_t top_k, int32_t limit)
{
    if (tokens < 0 || top_k < 0 || num_experts <= 0 || limit <= 0 ||
        (unsigned)rule > MOEBIT_TILE_RULE_LAUNCHER_192)
        return -1;
    const int64_t routes = (int64_t)tokens * top_k;
    if (rule == MOEBIT_TILE_RULE_FLASHINFER) {
        const int64_t share = moebit_least(routes / num_experts, limit) * 13 / 10;
        return (int32_t)moebit_least(moebit_most(power_of_two_from(share, limit), LEAST_TILE),
                                     limit);
    }
    moebit_fp_state caller;
    moebit_fp_enter(&caller);
    const volatile float share = (float)routes / (float)num_experts;
    moebit_fp_leave(&caller);
    const int64_t centre = moebit_least(power_of_two_from((int64_t)ceilf(share), limit), limit);
    if (rule == MOEBIT_TILE_RULE_LAUNCHER_192 && centre == 256)
        return 192;
    return (int32_t)moebit_most(power_of_two_from(centre, limit) / 2, LEAST_TILE);
}
