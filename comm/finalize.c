/* Finalize fused with an all-reduce or an all-gather. */
#include "comm/reduce.h"

#include "common/options/overrides.h"
#include "common/options/presets.h"
#include "moebit/parallel.h"

/* Checks what concerns all tokens. moebit_finalize() will check the rank's own inputs. */
static bool check(moebit_comm *comm, moebit_reduction *reduction, const moebit_finalize_args *given)
{
    moebit_context *context = comm->context;
    moebit_finalize_args *args = &reduction->args;
    moebit_finalize_defaults(args, sizeof *args);
    if (!moebit_adopt(context, args, sizeof *args, given) ||
        !moebit_resolve(context, args->numerics, &reduction->numerics) ||
        !moebit_expect_overrides_read(context, args->numerics, &reduction->numerics,
                                      moebit_options_of_finalizer(&reduction->numerics, args)))
        return false;
    args->numerics = &reduction->numerics;
    moebit_finalize_plan plan = {.args = *args,
                                 .numerics = reduction->numerics,
                                 .tokens = moebit_tensor_rows(moebit_finalize_output(args)),
                                 .hidden = moebit_tensor_cols(moebit_finalize_output(args)),
                                 .ranks = 1};
    plan.args.arrival = plan.args.shared_output = (moebit_tensor){0};
    if (!moebit_finalize_check(context, &plan))
        return false;
    if (args->row_map.rank == 3 && args->row_map.shape[0] != 1)
        return moebit_invalid(context, "row_map must be this rank's alone");
    moebit_agree(comm, "the number of tokens", plan.tokens);
    moebit_agree(comm, "the number of slots", moebit_tensor_cols(&args->row_map));
    moebit_settle_reduction(comm, reduction, &plan);
    return true;
}

moebit_status moebit_finalize_all_reduce(moebit_comm *comm, const moebit_finalize_args *args)
{
    moebit_reduction *reduction = moebit_call_begin(comm, "finalize_all_reduce", sizeof *reduction);
    if (reduction && check(comm, reduction, args)) {
        const moebit_finalize_args own = moebit_partial_args(
            reduction,
            moebit_comm_matrix(comm, reduction->dtype, reduction->tokens, reduction->hidden));
        MOEBIT_COMM_CALL(comm, moebit_finalize, &own);
        moebit_post_partials(comm, own.y);
        comm->steps = moebit_all_reduce_steps;
    }
    return moebit_call_started(comm);
}

static void keep_first_rows(moebit_context *context, const char *name, moebit_tensor *tensor,
                            int64_t rows)
{
    if (!moebit_present(tensor) || !moebit_expect_tensor(context, name, tensor, MOEBIT_ANY_DTYPE))
        return;
    if (moebit_tensor_rows(tensor) >= rows)
        *tensor = moebit_slice(tensor, 0, rows);
    else
        moebit_fail(context, MOEBIT_INVALID, "%s has %d rows, but this rank has %d tokens", name,
                    (int)moebit_tensor_rows(tensor), (int)rows);
}

moebit_status moebit_finalize_all_gather(moebit_comm *comm, const moebit_finalize_args *args)
{
    static moebit_comm_step *const steps[] = {moebit_store_shares, NULL};
    moebit_reduction *reduction = moebit_call_begin(comm, "finalize_all_gather", sizeof *reduction);
    if (reduction && check(comm, reduction, args)) {
        const int64_t tokens = moebit_own_tokens(comm, reduction->tokens).count;
        moebit_finalize_args own = reduction->args;
        keep_first_rows(comm->context, "row_map", &own.row_map, tokens);
        keep_first_rows(comm->context, "weights", &own.weights, tokens);
        keep_first_rows(comm->context, "arrival", &own.arrival, tokens);
        keep_first_rows(comm->context, "shared_output", &own.shared_output, tokens);
        moebit_post_share(comm, reduction, &own);
        MOEBIT_COMM_CALL(comm, moebit_finalize, &own);
        comm->steps = steps;
    }
    return moebit_call_started(comm);
}
