#include "comm/scheme.h"

#include "comm/hybrid.h"

void moebit_parallel_defaults(moebit_parallel *parallel, size_t size)
{
    const moebit_parallel defaults = {.token_threshold = 16};
    moebit_sized_write(parallel, size, &defaults, sizeof defaults);
}

static bool expect_unset(moebit_context *context, const moebit_parallel *parallel, bool set,
                         const char *name)
{
    return !set || moebit_invalid(context, "%s does not apply to the scheme %s", name,
                                  moebit_choice_name("scheme", (int)parallel->scheme));
}

bool moebit_place(const moebit_comm *comm, const moebit_parallel *parallel,
                  moebit_placement *placement)
{
    moebit_context *context = comm->context;
    const int32_t ranks = comm->config.ranks;
    moebit_parallel *own = &placement->parallel;
    moebit_parallel_defaults(own, sizeof *own);
    if ((parallel && !moebit_adopt(context, own, sizeof *own, parallel)) ||
        !moebit_expect_choice(context, "scheme", (int)own->scheme) ||
        !moebit_expect_range(context, "tp_size", own->tp_size, 0, ranks))
        return false;
    const moebit_scheme scheme = own->scheme;
    if (scheme == MOEBIT_SCHEME_HYBRID) /* whose weights are those of its first path */
        return expect_unset(context, own, own->tp_size > 1, "tp_size") &&
               expect_unset(context, own, own->fp8_combine, "fp8_combine") &&
               moebit_place_hybrid(comm, true, placement);
    placement->hybrid = false;
    placement->dispatches = scheme != MOEBIT_SCHEME_TEP && scheme != MOEBIT_SCHEME_TP;
    placement->per_route =
        scheme == MOEBIT_SCHEME_EP_PER_ROUTE || scheme == MOEBIT_SCHEME_SP_PER_ROUTE;
    placement->gathers = scheme == MOEBIT_SCHEME_SP || scheme == MOEBIT_SCHEME_SP_PER_ROUTE;
    placement->slices = own->tp_size ? own->tp_size : scheme == MOEBIT_SCHEME_TP ? ranks : 1;
    placement->shares = ranks / placement->slices;
    placement->slice = comm->config.rank / placement->shares;
    placement->share = comm->config.rank % placement->shares;
    return expect_unset(context, own, placement->dispatches && placement->slices > 1, "tp_size") &&
           expect_unset(context, own, placement->dispatches && own->rank_input_scales,
                        "rank_input_scales") &&
           expect_unset(context, own,
                        own->fp8_combine && (!placement->dispatches || placement->per_route),
                        "fp8_combine") &&
           moebit_expect_multiple(context, "the number of ranks", ranks, placement->slices,
                                  "tp_size");
}

bool moebit_own_experts(moebit_context *context, const moebit_placement *placement, int32_t experts,
                        moebit_range *own)
{
    *own = moebit_linear_share(experts, placement->shares, placement->share);
    return experts >= placement->shares ||
           moebit_invalid(context, "%d experts are too few for %d ranks to have one each", experts,
                          placement->shares);
}
