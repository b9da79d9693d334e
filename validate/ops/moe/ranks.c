#include "validate/ops/moe/ranks.h"

#include <string.h>

typedef moebit_rank_keys arguments;

const moebit_field moebit_rank_fields[] = {
    {MOEBIT_CHOICE(MOEBIT_PARALLEL_KEY, parallel.scheme, "scheme"), .flags = MOEBIT_UNDRAWN},
    {MOEBIT_INTEGER(MOEBIT_RANKS_KEY, ranks), .flags = MOEBIT_UNDRAWN},
    {MOEBIT_INTEGER("tp_size", parallel.tp_size), .flags = MOEBIT_UNDRAWN},
    {MOEBIT_FLAG("fp8_combine", parallel.fp8_combine), .flags = MOEBIT_UNDRAWN},
    {MOEBIT_FLAG("rank_input_scales", parallel.rank_input_scales), .flags = MOEBIT_UNDRAWN},
    {MOEBIT_INTEGER("token_threshold", parallel.token_threshold), .flags = MOEBIT_UNDRAWN},
    {0},
};

/* The ranks that this process plays: all of them, or the runner's own. */
typedef struct players {
    moebit_runner *runner;
    moebit_parallel parallel;
    int32_t count;
    moebit_comm *comms[MOEBIT_MAX_COMM_RANKS];
    moebit_weights *weights[MOEBIT_MAX_COMM_RANKS];
} players;

bool moebit_has_ranks(moebit_runner *runner, const moebit_rank_keys *keys)
{
    const moebit_parallel *parallel = &keys->parallel;
    if (moebit_file_get(runner->file, MOEBIT_PARALLEL_KEY))
        return true;
    const char *unread = runner->options->comm || keys->ranks > 1           ? "ranks"
                         : parallel->tp_size                                ? "tp_size"
                         : parallel->fp8_combine                            ? "fp8_combine"
                         : parallel->rank_input_scales                      ? "rank_input_scales"
                         : moebit_file_get(runner->file, "token_threshold") ? "token_threshold"
                                                                            : NULL;
    if (unread)
        moebit_runner_refuse(runner, "cases with %s need a scheme, in the key parallel", unread);
    return false;
}

static bool holds_intermediates(const moebit_file *file)
{
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        if (moebit_is_output_name(at->name) && strcmp(at->name, "out.y") != 0 &&
            strcmp(at->name, "out.residual") != 0 && strcmp(at->name, "out.norm") != 0)
            return true;
    return false;
}

bool moebit_ranks_show_stages(const moebit_runner *runner, const moebit_rank_keys *keys)
{
    const moebit_runner_options *options = runner->options;
    const moebit_parallel *parallel = &keys->parallel;
    const int32_t slices = parallel->tp_size                      ? parallel->tp_size
                           : parallel->scheme == MOEBIT_SCHEME_TP ? keys->ranks
                                                                  : 1;
    /* A replica is chosen by the token's index on its own rank. */
    const bool cuts_tokens =
        parallel->scheme != MOEBIT_SCHEME_TEP && parallel->scheme != MOEBIT_SCHEME_TP;
    const bool other_replicas =
        cuts_tokens && (moebit_file_get(runner->file, "num_redundant_experts") ||
                        moebit_file_find(runner->file, "physical_to_logical") ||
                        moebit_file_find(runner->file, "logical_to_physical"));
    return (options->all_outputs ||
            (options->stored_outputs && holds_intermediates(runner->file))) &&
           !options->comm && slices == 1 && !parallel->rank_input_scales && !other_replicas &&
           parallel->scheme != MOEBIT_SCHEME_HYBRID;
}

static bool note(moebit_runner *runner, moebit_status status)
{
    if (moebit_runner_ok(runner))
        runner->status = moebit_context_status(runner->context, status, runner->error);
    return moebit_runner_ok(runner);
}

static bool open_ranks(players *all, int32_t ranks)
{
    moebit_runner *runner = all->runner;
    moebit_comm *own = runner->options->comm;
    if (!moebit_file_get(runner->file, MOEBIT_RANKS_KEY))
        moebit_runner_refuse(runner, "a scheme needs the number of ranks, in the key ranks");
    else if (own && moebit_comm_settings(own)->ranks != ranks)
        moebit_runner_refuse(runner, "the case is for %d ranks, but %d are running", ranks,
                             moebit_comm_settings(own)->ranks);
    else if (own)
        all->comms[0] = own;
    else
        MOEBIT_RUNNER_CALL(runner, moebit_comm_emulate, ranks, all->comms);
    all->count = !moebit_runner_ok(runner) ? 0 : own ? 1 : ranks;
    return moebit_runner_ok(runner);
}

static void close_ranks(players *all)
{
    for (int32_t i = 0; i < all->count; i++) {
        moebit_weights_destroy(all->runner->context, all->weights[i]);
        if (!all->runner->options->comm)
            moebit_comm_destroy(all->comms[i]);
    }
}

static bool has_own_tokens(moebit_scheme scheme)
{
    return scheme == MOEBIT_SCHEME_EP || scheme == MOEBIT_SCHEME_EP_PER_ROUTE;
}

static moebit_range own_tokens(const moebit_comm *comm, int64_t tokens)
{
    const moebit_comm_config *config = moebit_comm_settings(comm);
    return moebit_sequence_share(tokens, config->ranks, config->rank);
}

/* A tensor that has not a row for each token stays whole, for the library to refuse. */
static void cut(moebit_tensor *tensor, int64_t tokens, moebit_range own)
{
    if (!moebit_present(tensor) || moebit_tensor_rows(tensor) != tokens)
        return;
    const int64_t cols = moebit_tensor_cols(tensor);
    const int64_t stride = tensor->row_stride ? tensor->row_stride : cols;
    char *first = tensor->data;
    if (first)
        first += own.first * stride * (int64_t)moebit_dtype_size(tensor->dtype);
    *tensor = moebit_tensor_2d(first, tensor->dtype, own.count, cols);
    tensor->row_stride = stride;
}

static void start_layer(players *all, int32_t index, moebit_moe_args call)
{
    moebit_comm *comm = all->comms[index];
    const moebit_scheme scheme = all->parallel.scheme;
    const int64_t tokens = moebit_tensor_rows(&call.y);
    moebit_route_args route = call.route ? *call.route : (moebit_route_args){0};
    moebit_finalize_args last;
    moebit_finalize_defaults(&last, sizeof last);
    last = call.finalize ? *call.finalize : last;
    call.route = call.route ? &route : NULL;
    call.finalize = &last;
    call.weights = all->weights[index];
    if (has_own_tokens(scheme)) {
        moebit_tensor *const by_token[] = {&call.x,
                                           &call.x_data,
                                           &call.x_scale,
                                           &call.x_token_scale,
                                           &call.topk_ids,
                                           &call.topk_weights,
                                           &call.topk_packed,
                                           &call.y,
                                           &route.logits,
                                           &route.x,
                                           &last.arrival,
                                           &last.shared_output,
                                           &last.residual,
                                           &last.norm_out,
                                           &last.residual_out,
                                           &route.token_ids,
                                           &call.shared_input,
                                           &call.shared_weights,
                                           NULL};
        if (moebit_count_elements(&call.x_token_scale) == tokens)
            call.x_token_scale =
                moebit_tensor_2d(call.x_token_scale.data, call.x_token_scale.dtype, tokens, 1);
        if (moebit_count_elements(&route.token_ids) == tokens)
            route.token_ids =
                moebit_tensor_2d(route.token_ids.data, route.token_ids.dtype, tokens, 1);
        for (int i = 0; by_token[i]; i++)
            cut(by_token[i], tokens, own_tokens(comm, tokens));
    } else if ((scheme == MOEBIT_SCHEME_TEP || scheme == MOEBIT_SCHEME_TP) &&
               moebit_comm_settings(comm)->rank > 0) {
        last.shared_output = (moebit_tensor){0}; /* the whole term counts as rank 0's part */
    }
    note(all->runner, moebit_parallel_moe(comm, &all->parallel, &call));
}

/* Brings the rows of other processes into an output of which this one has made its own. */
static void collect(moebit_runner *runner, moebit_tensor output)
{
    moebit_comm *comm = runner->options->comm;
    moebit_all_gather_args args;
    moebit_all_gather_defaults(&args, sizeof args);
    args.x = args.y = output;
    cut(&args.x, output.shape[0], own_tokens(comm, output.shape[0]));
    if (moebit_runner_ok(runner) && moebit_present(&output) &&
        note(runner, moebit_all_gather(comm, &args)))
        note(runner, moebit_comm_wait(comm));
}

static void play(players *all, const moebit_weights_args *whole, const moebit_moe_args *call)
{
    moebit_runner *runner = all->runner;
    for (int32_t i = 0; i < all->count && moebit_runner_ok(runner); i++)
        note(runner, moebit_parallel_weights_create(all->comms[i], &all->parallel, whole,
                                                    &all->weights[i]));
    for (int32_t i = 0; i < all->count && moebit_runner_ok(runner); i++)
        start_layer(all, i, *call);
    for (int32_t i = 0; i < all->count && moebit_runner_ok(runner); i++)
        note(runner, moebit_comm_wait(all->comms[i]));
    if (!runner->options->comm || !has_own_tokens(all->parallel.scheme))
        return;
    collect(runner, call->y);
    if (call->finalize) {
        collect(runner, call->finalize->residual_out);
        collect(runner, call->finalize->norm_out);
    }
}

/* The arguments without the intermediates that the unsplit layer has filled. */
static moebit_moe_args without_stages(moebit_moe_args call)
{
    const moebit_tensor none = {0};
    if (call.first_stage == MOEBIT_STAGE_QUANTIZE)
        call.x_data = call.x_scale = call.x_token_scale = none;
    call.topk_ids_out = call.topk_weights_out = call.row_map = call.gemm1 = call.activation = none;
    call.h = call.h_scale = call.h_token_scale = call.gemm2 = none;
    call.tile_tokens_dim = 0;
    return call;
}

void moebit_run_on_ranks(moebit_runner *runner, const moebit_rank_keys *keys,
                         const moebit_weights_args *whole, moebit_moe_args call)
{
    players all = {.runner = runner, .parallel = keys->parallel};
    const int32_t held = (int32_t)(whole->keep ? whole->keep_count : whole->w13.shape[0]) -
                         whole->num_shared_experts;
    if (call.local_expert_offset || moebit_present(&call.expert_map))
        moebit_runner_refuse(runner, "a case with a scheme holds all experts, and so has no "
                                     "local_expert_offset or expert_map");
    if (call.num_experts > held)
        moebit_runner_refuse(runner,
                             "a case with a scheme holds all experts, but this has %d of %d", held,
                             call.num_experts);
    if (call.first_stage > MOEBIT_STAGE_GEMM1 || call.last_stage != MOEBIT_STAGE_FINALIZE)
        moebit_runner_refuse(runner, "a case with a scheme runs from quantize or gemm1 to the end");
    if (!call.route && !call.replicas && !call.num_experts)
        call.num_experts = held;
    /* Swizzled scales cannot be cut by token here, and sp cuts the same tokens to the same bits. */
    if (call.x_scale_layout != MOEBIT_SCALE_LAYOUT_LINEAR && has_own_tokens(all.parallel.scheme))
        all.parallel.scheme =
            all.parallel.scheme == MOEBIT_SCHEME_EP ? MOEBIT_SCHEME_SP : MOEBIT_SCHEME_SP_PER_ROUTE;
    call = without_stages(call);
    if (moebit_runner_ok(runner) && open_ranks(&all, keys->ranks))
        play(&all, whole, &call);
    close_ranks(&all);
}
