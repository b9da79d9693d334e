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

static int32_t flashinfer_tile(int64_t routes, int32_t num_experts, int32_t limit)
{
    const int64_t share = moebit_least(routes / num_experts, limit) * 13 / 10;
    return (int32_t)moebit_least(moebit_most(power_of_two_from(share, limit), LEAST_TILE), limit);
}

static int32_t launcher_tile(int64_t routes, int32_t num_experts, int32_t limit, bool has_192)
{
    moebit_fp_state caller;
    moebit_fp_enter(&caller);
    const volatile float share = (float)routes / (float)num_experts;
    moebit_fp_leave(&caller);
    const int64_t centre = moebit_least(power_of_two_from((int64_t)ceilf(share), limit), limit);
    if (has_192 && centre == 256)
        return 192;
    return (int32_t)moebit_most(power_of_two_from(centre, limit) / 2, LEAST_TILE);
}

int32_t moebit_tile_tokens_dim(moebit_tile_rule rule, int32_t tokens, int32_t num_experts,
                               int32_t top_k, int32_t limit)
{
    if (tokens < 0 || top_k < 0 || num_experts <= 0 || limit <= 0)
        return -1;
    const int64_t routes = (int64_t)tokens * top_k;
    switch (rule) {
    case MOEBIT_TILE_RULE_FLASHINFER:
        return flashinfer_tile(routes, num_experts, limit);
    case MOEBIT_TILE_RULE_LAUNCHER:
        return launcher_tile(routes, num_experts, limit, false);
    case MOEBIT_TILE_RULE_LAUNCHER_192:
        return launcher_tile(routes, num_experts, limit, true);
    }
    return -1;
}
