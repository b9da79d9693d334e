#include "comm/reduce.h"

#define OUTPUTS 3

void moebit_settle_reduction(moebit_comm *comm, moebit_reduction *reduction,
                             const moebit_finalize_plan *plan)
{
    const moebit_finalize_args *args = &plan->args;
    reduction->tokens = plan->tokens;
    reduction->hidden = plan->hidden;
    reduction->dtype = plan->rounding;
    moebit_agree(comm, "the hidden size", plan->hidden);
    moebit_agree_choice(comm, "the outputs' type", "dtype", (int)plan->rounding);
    moebit_agree_numerics(comm, &plan->numerics);
    moebit_agree_choice(comm, "the finalize variant", "finalize_variant", (int)args->variant);
    moebit_agree_choice(comm, "norm_variant", "norm_variant", (int)args->norm_variant);
    moebit_agree_choice(comm, "residual_rounding", "order", (int)args->residual_rounding);
    moebit_agree(comm, "weight_before_norm", args->weight_before_norm);
#define AGREE_REAL(name) moebit_agree_real(comm, #name, args->name)
    AGREE_REAL(routed_scale);
    AGREE_REAL(eps);
    AGREE_REAL(gain_center);
    AGREE_REAL(post_eps);
    AGREE_REAL(next_eps);
    AGREE_REAL(branch_scale);
    AGREE_REAL(residual_scale);
#define AGREE_PRESENT(name) \
    moebit_agree(comm, "whether there is " #name, moebit_present(&args->name))
    AGREE_PRESENT(residual);
    AGREE_PRESENT(norm_weight);
    AGREE_PRESENT(post_weight);
    AGREE_PRESENT(next_weight);
    AGREE_PRESENT(y);
    AGREE_PRESENT(residual_out);
    AGREE_PRESENT(norm_out);
}

static void drop_post_norm(moebit_finalize_args *args)
{
    args->post_eps = MOEBIT_NO_NORM;
    args->post_weight = (moebit_tensor){0};
}

static void drop_last_outputs(moebit_finalize_args *args)
{
    args->next_eps = MOEBIT_NO_NORM;
    args->next_weight = args->residual_out = args->norm_out = (moebit_tensor){0};
}

moebit_finalize_args moebit_partial_args(const moebit_reduction *reduction, moebit_tensor y)
{
    moebit_finalize_args args = reduction->args;
    args.numerics = &reduction->numerics;
    args.y = y;
    drop_post_norm(&args);
    drop_last_outputs(&args);
    return args;
}

void moebit_finalize_partials(moebit_comm *comm, const moebit_reduction *reduction,
                              moebit_finalize_args args)
{
    moebit_numerics numerics = reduction->numerics;
    numerics.combine_dtype = MOEBIT_COMBINE_DTYPE_BF16; /* that was for the experts' rows */
    args.numerics = &numerics;
    args.weights = args.arrival = (moebit_tensor){0};
    if (args.variant == MOEBIT_FINALIZE_EXPERT_NORM) {
        args.norm_variant = MOEBIT_NORM_NONE;
        args.norm_weight = (moebit_tensor){0};
        args.eps = 1e-6f;
        args.gain_center = 0;
        args.weight_before_norm = false;
    }
    const bool by_rank = args.row_map.rank == 3;
    if (by_rank && args.variant == MOEBIT_FINALIZE_EXPERT_NORM) {
        /* The same sum of ranks without the rows' norm. It insists on a residual, read or not. */
        args.variant = MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE;
        numerics.rank_sum = MOEBIT_RANK_SUM_SWITCH;
        args.residual = moebit_present(&args.residual) ? args.residual : args.y;
    } else if (!by_rank && args.variant != MOEBIT_FINALIZE_BOUNDARY) {
        args.variant = MOEBIT_FINALIZE_CUTEDSL_TWO_STAGE;
    }
    MOEBIT_COMM_CALL(comm, moebit_finalize, &args);
}

/* The boundary sends its sum alone, and every rank does the rest on all tokens. */
static void list_gathered(const moebit_reduction *reduction, moebit_tensor gathered[OUTPUTS])
{
    const moebit_finalize_args *args = &reduction->args;
    const bool boundary = args->variant == MOEBIT_FINALIZE_BOUNDARY;
    gathered[0] =
        boundary ? moebit_tensor_2d(NULL, reduction->dtype, 0, reduction->hidden) : args->y;
    gathered[1] = boundary ? (moebit_tensor){0} : args->residual_out;
    gathered[2] = boundary ? (moebit_tensor){0} : args->norm_out;
}

void moebit_post_share(moebit_comm *comm, const moebit_reduction *reduction,
                       moebit_finalize_args *args)
{
    const moebit_range own = moebit_own_tokens(comm, reduction->tokens);
    moebit_tensor gathered[OUTPUTS];
    list_gathered(reduction, gathered);
    const moebit_tensor records = moebit_take_records(comm, gathered, OUTPUTS, own.count);
    args->residual = moebit_rows_in(&args->residual, own);
    args->y = moebit_record_column(&records, gathered, 0);
    args->residual_out = moebit_record_column(&records, gathered, 1);
    args->norm_out = moebit_record_column(&records, gathered, 2);
    if (args->variant == MOEBIT_FINALIZE_BOUNDARY)
        drop_last_outputs(args);
    moebit_post(comm, records, NULL);
}

void moebit_store_shares(moebit_comm *comm)
{
    const moebit_reduction *reduction = comm->call;
    moebit_tensor gathered[OUTPUTS];
    list_gathered(reduction, gathered);
    if (reduction->args.variant == MOEBIT_FINALIZE_BOUNDARY) {
        moebit_finalize_args args = reduction->args;
        args.rows = moebit_record_column(&comm->inbox.rows, gathered, 0);
        args.row_map = moebit_counting(comm, reduction->tokens);
        args.routed_scale = 1;
        args.shared_output = (moebit_tensor){0};
        drop_post_norm(&args);
        moebit_finalize_partials(comm, reduction, args);
        return;
    }
    for (int i = 0; i < OUTPUTS; i++) {
        const moebit_tensor rows = moebit_record_column(&comm->inbox.rows, gathered, i);
        if (moebit_present(&rows))
            moebit_copy_rows(comm, &gathered[i], &rows);
    }
}

void moebit_post_partials(moebit_comm *comm, moebit_tensor partials)
{
    moebit_range shares[MOEBIT_MAX_COMM_RANKS];
    for (int32_t rank = 0; rank < comm->config.ranks; rank++)
        shares[rank] = moebit_sequence_share(partials.shape[0], comm->config.ranks, rank);
    moebit_post(comm, partials, shares);
}

/* The inbox is [R, tokens, H]. A variant with ranks takes it so; for the others a rank is a slot.
 */
static void add_partials(moebit_comm *comm)
{
    const moebit_reduction *reduction = comm->call;
    const int32_t ranks = comm->config.ranks;
    const int32_t tokens = (int32_t)moebit_own_tokens(comm, reduction->tokens).count;
    const bool by_rank = moebit_finalize_has_ranks(reduction->args.variant);
    int32_t *rows = moebit_host_take(comm, (int64_t)ranks * tokens, sizeof *rows);
    for (int32_t i = 0; rows && i < ranks * tokens; i++)
        rows[i] = by_rank ? i % tokens : i % ranks * tokens + i / ranks;

    moebit_finalize_args args = reduction->args;
    args.rows = comm->inbox.rows;
    args.row_map = moebit_upload(comm, rows, MOEBIT_DTYPE_I32, tokens, ranks);
    if (by_rank) {
        args.rows =
            moebit_tensor_3d(args.rows.data, reduction->dtype, ranks, tokens, reduction->hidden);
        args.row_map = moebit_tensor_3d(args.row_map.data, MOEBIT_DTYPE_I32, ranks, tokens, 1);
    }
    args.routed_scale = 1;
    args.shared_output = (moebit_tensor){0};
    moebit_post_share(comm, reduction, &args);
    moebit_finalize_partials(comm, reduction, args);
}

moebit_comm_step *const moebit_all_reduce_steps[] = {add_partials, moebit_store_shares, NULL};
