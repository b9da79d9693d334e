/* One rank's experts, and its slice of them, out of a whole layer's tensors. */
#include "comm/scheme.h"

#include "common/options/layouts.h"
#include "common/weights/weights.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_COPIES 3

typedef struct rank_weights {
    moebit_context *context;
    moebit_weights_args args;
    int32_t *keep;
    moebit_weights_origin origin;
    moebit_range slice; /* this rank's columns of the intermediate */
    void *copies[MAX_COPIES];
    int copy_count;
} rank_weights;

static void *zeroed(moebit_context *context, int64_t count, size_t element_bytes)
{
    void *memory = calloc((size_t)count, element_bytes);
    if (!memory)
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "no memory for this rank's weights");
    return memory;
}

static bool keep_own_experts(rank_weights *rank, const moebit_rank_share *rank_share,
                             const moebit_weights_source *whole)
{
    const int32_t shared = rank->args.num_shared_experts, routed = whole->kept - shared;
    moebit_range own;
    if (!moebit_own_experts(rank->context, rank_share, routed, &own))
        return false;
    const int32_t count = (int32_t)own.count + shared;
    rank->keep = zeroed(rank->context, count, sizeof *rank->keep);
    for (int32_t i = 0; rank->keep && i < count; i++)
        rank->keep[i] = moebit_kept_expert(
            whole, (int32_t)(i < own.count ? own.first + i : routed + i - own.count));
    rank->args.keep = rank->keep;
    rank->args.keep_count = count;
    return rank->keep != NULL;
}

/* Columns need no copy. */
static void slice_columns(const rank_weights *rank, moebit_tensor *tensor)
{
    const int64_t cols = moebit_tensor_cols(tensor);
    tensor->row_stride = moebit_stride(tensor);
    tensor->data = (uint8_t *)tensor->data + rank->slice.first * cols / rank->origin.intermediate *
                                                 (int64_t)moebit_dtype_size(tensor->dtype);
    tensor->shape[tensor->rank - 1] = rank->slice.count * cols / rank->origin.intermediate;
}

/* Slices each of an expert's `runs`, gate and up or a single one, which are `along` the rows or
 * the one row that the expert has. Experts that are not kept get pages that are never touched. */
static void slice_runs(rank_weights *rank, moebit_tensor *tensor, int64_t runs, bool along_rows)
{
    if (!moebit_present(tensor))
        return;
    const int64_t experts = rank->args.w2.shape[0];
    const int64_t rows = moebit_tensor_rows(tensor) / experts, cols = moebit_tensor_cols(tensor);
    const int64_t element = (int64_t)moebit_dtype_size(tensor->dtype);
    const int64_t unit = along_rows ? moebit_stride_bytes(tensor) : element;
    const int64_t length = (along_rows ? rows : cols) / runs;
    const int64_t first = rank->slice.first * length / rank->origin.intermediate;
    const int64_t count = rank->slice.count * length / rank->origin.intermediate;
    const int64_t bytes = (count - 1) * unit + (along_rows ? cols * element : element);
    uint8_t *copy = zeroed(rank->context, experts * runs * count, (size_t)unit);
    rank->copies[rank->copy_count++] = copy;
    for (int32_t i = 0; copy && i < rank->args.keep_count; i++) {
        const uint8_t *expert = moebit_slice(tensor, rank->keep[i] * rows, 0).data;
        for (int64_t run = 0; run < runs; run++)
            moebit_transfer(rank->context, copy + (rank->keep[i] * runs + run) * count * unit,
                            expert + (run * length + first) * unit, bytes);
    }
    *tensor = along_rows ? moebit_tensor_3d(copy, tensor->dtype, experts, runs * count, cols)
                         : moebit_tensor_2d(copy, tensor->dtype, experts, runs * count);
    tensor->row_stride = along_rows ? unit / element : 0;
}

static bool slice_experts(rank_weights *rank, const moebit_rank_share *rank_share,
                          const moebit_weights_plan *whole)
{
    moebit_weights_args *args = &rank->args;
    const moebit_format_traits *traits = moebit_format_describe(args->format);
    const int64_t block =
        moebit_most(moebit_most(traits->block, moebit_format_describe(args->act_format)->block), 1);
    const int64_t blocks = whole->w2.expert.cols / block;
    if (moebit_is_kernel_layout(args->layout))
        return moebit_unsupported(rank->context,
                                  "weights in the layout %s cannot be sliced; slice them first",
                                  moebit_choice_name("weight_layout", (int)args->layout));
    if (blocks < rank_share->slices)
        return moebit_invalid(rank->context,
                              "the intermediate size (%" PRId64
                              ") is too small for %d slices of whole blocks of %" PRId64,
                              whole->w2.expert.cols, rank_share->slices, block);
    const moebit_range own = moebit_linear_share(blocks, rank_share->slices, rank_share->slice);
    rank->slice = (moebit_range){own.first * block, own.count * block};

    const int64_t runs = whole->w13.gated && args->layout == MOEBIT_WEIGHT_LAYOUT_GATE_UP ? 2 : 1;
    const bool scale_rows = moebit_tensor_rows(&args->w13_scale) > args->w2.shape[0];
    slice_runs(rank, &args->w13, runs, true);
    slice_runs(rank, &args->w13_scale, runs, scale_rows || traits->block != 0);
    slice_runs(rank, &args->w13_bias, runs, false);
    slice_columns(rank, &args->w2);
    if (traits->block != 0)
        slice_columns(rank, &args->w2_scale);
    if (rank_share->slice > 0)
        args->w2_bias = (moebit_tensor){0};
    moebit_wait(rank->context);
    return moebit_ok(rank->context);
}

static bool describe(rank_weights *rank, moebit_comm *comm, const moebit_parallel *parallel,
                     const moebit_weights_args *given)
{
    moebit_weights_args whole;
    moebit_weights_plan plan;
    moebit_rank_share rank_share;
    moebit_weights_defaults(&whole, sizeof whole);
    if (!moebit_share_layer(comm, parallel, &rank_share) ||
        !moebit_adopt(rank->context, &whole, sizeof whole, given) ||
        !moebit_weights_check(rank->context, &whole, &plan))
        return false;
    rank->args = whole;
    rank->args.input_scales_of_all = !rank_share.rank_input_scales;
    rank->origin = (moebit_weights_origin){
        .rank = comm->config.rank,
        .ranks = comm->config.ranks,
        .slices = rank_share.slices,
        .rank_input_scales = rank_share.rank_input_scales,
        .intermediate = plan.w2.expert.cols,
        .layout = whole.layout,
        .scale_terms = whole.scale_terms,
        .swiglu_alpha = whole.swiglu_alpha.value,
        .swiglu_beta = whole.swiglu_beta.value,
        .swiglu_limit = whole.swiglu_limit.value,
        .situ_beta = whole.situ_beta.value,
        .situ_linear_beta = whole.situ_linear_beta.value,
    };
    return keep_own_experts(rank, &rank_share, &plan.source) &&
           (rank_share.slices == 1 || slice_experts(rank, &rank_share, &plan));
}

moebit_status moebit_parallel_weights_create(moebit_comm *comm, const moebit_parallel *parallel,
                                             const moebit_weights_args *whole,
                                             moebit_weights **weights)
{
    if (weights)
        *weights = NULL;
    if (!comm)
        return MOEBIT_INVALID;
    rank_weights rank = {.context = comm->context};
    if (moebit_begin(rank.context, "weights"))
        describe(&rank, comm, parallel, whole);
    moebit_status status = moebit_end(rank.context);
    if (status == MOEBIT_OK)
        status = moebit_weights_create(rank.context, &rank.args, weights);
    if (status == MOEBIT_OK && weights)
        (*weights)->origin = rank.origin;
    for (int i = 0; i < rank.copy_count; i++)
        free(rank.copies[i]);
    free(rank.keep);
    return status;
}
