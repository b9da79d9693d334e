#include "comm/scheme.h"

void moebit_parallel_defaults(moebit_parallel *parallel, size_t size)
{
    const moebit_parallel defaults = {.token_threshold = MOEBIT_USUAL_TOKEN_THRESHOLD};
    moebit_sized_write(parallel, size, &defaults, sizeof defaults);
}

static bool all_reduces(moebit_scheme scheme)
{
    switch (scheme) {
    case MOEBIT_SCHEME_TEP:
    case MOEBIT_SCHEME_TP:
        return true;
    case MOEBIT_SCHEME_EP:
    case MOEBIT_SCHEME_SP:
    case MOEBIT_SCHEME_EP_PER_ROUTE:
    case MOEBIT_SCHEME_SP_PER_ROUTE:
    case MOEBIT_SCHEME_HYBRID:
        break;
    }
    return false;
}

/* The name of an option that is set and that the scheme would ignore, or NULL. */
static const char *stray_option(const moebit_parallel *parallel)
{
    const moebit_scheme scheme = parallel->scheme;
    if (parallel->tp_size > 1 && !all_reduces(scheme))
        return "tp_size";
    if (parallel->rank_input_scales && !all_reduces(scheme))
        return "rank_input_scales";
    if (parallel->fp8_combine && scheme != MOEBIT_SCHEME_EP && scheme != MOEBIT_SCHEME_SP)
        return "fp8_combine";
    if (parallel->token_threshold != MOEBIT_USUAL_TOKEN_THRESHOLD && scheme != MOEBIT_SCHEME_HYBRID)
        return "token_threshold";
    return NULL;
}

static bool check_options(moebit_context *context, const moebit_parallel *parallel, int32_t ranks)
{
    if (!moebit_expect_choice(context, "scheme", (int)parallel->scheme) ||
        !moebit_expect_range(context, "tp_size", parallel->tp_size, 0, ranks) ||
        !moebit_expect_range(context, "token_threshold", parallel->token_threshold, 0, INT32_MAX))
        return false;
    const char *stray = stray_option(parallel);
    if (stray)
        return moebit_invalid(context, "%s does not apply to the scheme %s", stray,
                              moebit_choice_name("scheme", (int)parallel->scheme));
    return parallel->tp_size == 0 || moebit_expect_multiple(context, "the number of ranks", ranks,
                                                            parallel->tp_size, "tp_size");
}

void moebit_take_path(moebit_rank_share *rank_share, moebit_scheme path)
{
    rank_share->dispatches = !all_reduces(path);
    rank_share->per_route =
        path == MOEBIT_SCHEME_EP_PER_ROUTE || path == MOEBIT_SCHEME_SP_PER_ROUTE;
    rank_share->gathers = path == MOEBIT_SCHEME_SP || path == MOEBIT_SCHEME_SP_PER_ROUTE;
}

bool moebit_share_layer(const moebit_comm *comm, const moebit_parallel *parallel,
                        moebit_rank_share *rank_share)
{
    const int32_t ranks = comm->config.ranks;
    moebit_parallel *own = &rank_share->parallel;
    moebit_parallel_defaults(own, sizeof *own);
    if ((parallel && !moebit_adopt(comm->context, own, sizeof *own, parallel)) ||
        !check_options(comm->context, own, ranks))
        return false;
    const bool hybrid = own->scheme == MOEBIT_SCHEME_HYBRID;
    rank_share->slices = own->tp_size ? own->tp_size : own->scheme == MOEBIT_SCHEME_TP ? ranks : 1;
    rank_share->shares = ranks / rank_share->slices;
    rank_share->slice = comm->config.rank / rank_share->shares;
    rank_share->share = comm->config.rank % rank_share->shares;
    rank_share->rank_input_scales = own->rank_input_scales || hybrid;
    moebit_take_path(rank_share, hybrid ? MOEBIT_SCHEME_TEP : own->scheme);
    return true;
}

bool moebit_own_experts(moebit_context *context, const moebit_rank_share *rank_share,
                        int32_t experts, moebit_range *own)
{
    *own = moebit_linear_share(experts, rank_share->shares, rank_share->share);
    return experts >= rank_share->shares ||
           moebit_invalid(context, "%d experts are too few for %d ranks to have one each", experts,
                          rank_share->shares);
}
