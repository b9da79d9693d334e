#include "common/options/routing_methods.h"
#include "validate/ops/ops.h"
#include "validate/ops/unread.h"

#include <math.h>

typedef struct arguments {
    moebit_route_args call; /* first, for the sake of the shared table */
    moebit_dtype out_dtype;
    moebit_dtype index_dtype;
} arguments;

const moebit_field moebit_router_fields[] = {
    {MOEBIT_CHOICE("routing_method", call.method, "routing_method"), .flags = MOEBIT_STATED},
    {MOEBIT_INTEGER("top_k", call.top_k), .flags = MOEBIT_STATED},
    {MOEBIT_INTEGER("n_group", call.n_group), .samples = "2 3 4 8"},
    {MOEBIT_INTEGER("topk_group", call.topk_group)},
    {MOEBIT_INTEGER("num_shared_experts", call.num_shared_experts), .samples = "0 1 2"},
    {MOEBIT_REAL("routed_scaling_factor", call.routed_scaling_factor), .samples = "2.5 2.827"},
    {MOEBIT_CHOICE("scoring", call.scoring, "scoring")},
    {MOEBIT_CHOICE("logits_dtype", call.logits_dtype, "precision"),
     .only = MOEBIT_BIT(MOEBIT_PRECISION_F32) | MOEBIT_BIT(MOEBIT_PRECISION_BF16)},
    {MOEBIT_FLAG("renormalize", call.renormalize)},
    {MOEBIT_REAL("logit_scale", call.logit_scale), .flags = MOEBIT_RARE, .samples = "0.177 -2"},
    {MOEBIT_REAL("logit_softcap", call.logit_softcap), .flags = MOEBIT_RARE, .samples = "0.7 30"},
    {MOEBIT_INTEGER("group_keys", call.group_keys), .samples = "1 2"},
    {MOEBIT_REAL("gate_norm_eps", call.gate_norm_eps), .samples = "1e-5 0.25"},
    {MOEBIT_INPUT("logits", call.logits), .flags = MOEBIT_PER_TOKEN},
    {MOEBIT_INPUT("gate_weight", call.gate_weight)},
    {MOEBIT_INPUT("gate_bias", call.gate_bias)},
    {MOEBIT_INPUT("routing_bias", call.routing_bias)},
    {MOEBIT_INPUT("gate_norm_weight", call.gate_norm_weight)},
    {MOEBIT_INPUT("per_expert_scale", call.per_expert_scale)},
    {MOEBIT_INPUT("hash_table", call.hash_table)},
    {MOEBIT_INPUT("token_ids", call.token_ids), .flags = MOEBIT_PER_TOKEN | MOEBIT_DENSE},
    {0},
};

static const moebit_field fields[] = {
    {MOEBIT_OUT_DTYPE(out_dtype)},
    {MOEBIT_INDEX_DTYPE(index_dtype)},
    {MOEBIT_INPUT("x", call.x), .flags = MOEBIT_PER_TOKEN},
    {MOEBIT_OUTPUT("topk_ids")},
    {MOEBIT_OUTPUT("topk_weights")},
    {0},
};

static void defaults(void *given)
{
    arguments *args = given;
    moebit_route_defaults(&args->call, sizeof args->call);
    args->out_dtype = MOEBIT_DTYPE_F32;
    args->index_dtype = MOEBIT_DTYPE_I32;
}

void moebit_check_router_keys(moebit_runner *runner, const moebit_route_args *route)
{
    static const char *const needed[] = {"routing_method", "top_k"};
    for (size_t i = 0; i < sizeof needed / sizeof *needed; i++)
        if (!moebit_file_get(runner->file, needed[i]))
            moebit_runner_refuse(runner, "the key %s is missing", needed[i]);
    if (route->top_k > MOEBIT_MAX_SLOTS - route->num_shared_experts)
        moebit_runner_refuse(runner, "top_k (%d) and num_shared_experts (%d) exceed the %d slots",
                             route->top_k, route->num_shared_experts, MOEBIT_MAX_SLOTS);
}

static void run(moebit_runner *runner, void *given)
{
    arguments *args = given;
    moebit_route_args *call = &args->call;
    call->numerics = runner->numerics;
    moebit_drop_unread(runner);
    moebit_check_router_keys(runner, call);
    int64_t tokens = moebit_tensor_rows(moebit_present(&call->logits) ? &call->logits : &call->x);
    moebit_tensor slots = moebit_tensor_2d(NULL, args->index_dtype, tokens,
                                           (int64_t)call->top_k + call->num_shared_experts);
    call->topk_ids = moebit_runner_output(runner, "out.topk_ids", slots, 0);
    slots.dtype = args->out_dtype;
    call->topk_weights = moebit_runner_output(runner, "out.topk_weights", slots, 0);
    MOEBIT_RUNNER_CALL(runner, moebit_route, call);
}

static void fit_groups(moebit_generator *generator, moebit_route_args *route)
{
    int32_t experts = generator->shape.experts;
    while (route->n_group > 1 && (experts % route->n_group != 0 || experts < 2 * route->n_group))
        route->n_group--;
    route->topk_group = (int32_t)moebit_draw(generator, 1, route->n_group, 0);
    int32_t reachable = experts / route->n_group * route->topk_group;
    if (moebit_method_reads(route->method, MOEBIT_METHOD_GROUPS) && route->top_k > reachable)
        route->top_k = reachable;
    if (route->n_group == 1 || !moebit_method_reads(route->method, MOEBIT_METHOD_SCORING))
        route->group_keys = 0;
}

/* Some tokens are padding, and have the id -1. */
static void make_hash(moebit_generator *generator, moebit_route_args *route)
{
    int64_t rows = moebit_draw(generator, 1, 20, 0);
    route->n_group = route->topk_group = 1;
    route->group_keys = 0;
    moebit_make_ids(generator, "hash_table",
                    moebit_tensor_2d(NULL, moebit_draw_index_type(generator), rows, route->top_k),
                    generator->shape.experts);
    moebit_tensor ids = moebit_make_zeros(
        generator, "token_ids",
        moebit_tensor_1d(NULL, moebit_draw_index_type(generator), generator->tokens));
    moebit_random random = moebit_tensor_stream(generator, "token_ids");
    for (int64_t token = 0; token < moebit_count_elements(&ids); token++) {
        const int64_t id = moebit_random_between(&random, 0, rows);
        moebit_element_put(&ids, token, (uint64_t)(id < rows ? id : -1));
    }
}

static void make_gate_norm(moebit_generator *generator, moebit_route_args *route, bool with_gate)
{
    if (with_gate && moebit_draw_one_in(generator, 2, moebit_key_given(generator, "gate_norm_eps")))
        moebit_make_around(generator, "gate_norm_weight",
                           moebit_tensor_1d(NULL,
                                            moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16),
                                            generator->shape.hidden),
                           1, 0.5f);
    else if (generator->randomized)
        route->gate_norm_eps = 1e-6f;
}

void moebit_make_router(moebit_generator *generator, moebit_route_args *route, bool with_gate)
{
    if (route->top_k == 0)
        route->top_k = route->method == MOEBIT_ROUTING_LLAMA4 ? 1 : generator->shape.top_k;
    if (generator->randomized)
        fit_groups(generator, route);

    int64_t experts = generator->shape.experts;
    int64_t hidden = generator->shape.hidden;
    moebit_tensor bias =
        moebit_tensor_1d(NULL, moebit_draw_float_type(generator, MOEBIT_DTYPE_F32), experts);
    moebit_dtype dtype =
        moebit_draw_float_type(generator, with_gate ? MOEBIT_DTYPE_BF16 : MOEBIT_DTYPE_F32);
    if (with_gate)
        moebit_make_values(generator, "gate_weight", moebit_tensor_2d(NULL, dtype, experts, hidden),
                           -1 / sqrtf((float)hidden));
    else
        moebit_make_logits(generator, "logits",
                           moebit_tensor_2d(NULL, dtype, generator->tokens, experts));
    if (with_gate && moebit_draw_one_in(generator, 2, false))
        moebit_make_around(generator, "gate_bias", bias, 0, 0.5f);
    make_gate_norm(generator, route, with_gate);
    if (moebit_draw_one_in(generator, 6, false))
        moebit_make_around(generator, "per_expert_scale", bias, 1, 0.5f);
    if (moebit_method_reads(route->method, MOEBIT_METHOD_SCORING) &&
        moebit_draw_one_in(generator, 3, false)) {
        make_hash(generator, route);
        return;
    }
    /* A method that takes any scoring is as often run without a bias. */
    bool biased = moebit_method_reads(route->method, MOEBIT_METHOD_BIAS) &&
                  !moebit_method_reads(route->method, MOEBIT_METHOD_SCORING);
    if (moebit_draw_one_in(generator, 2, biased))
        moebit_make_around(generator, "routing_bias", bias, (float)moebit_draw(generator, -1, 4, 0),
                           0.1f);
}

static void make(moebit_generator *generator, void *given)
{
    moebit_shape *shape = &generator->shape;
    bool with_gate = moebit_draw_one_in(generator, 4,
                                        moebit_key_given(generator, "logits_dtype") ||
                                            moebit_key_given(generator, "gate_norm_eps"));
    if (moebit_draw_one_in(generator, 2, false)) {
        int64_t step = moebit_draw_one_in(generator, 2, false) ? 24 : 1;
        int64_t most = !with_gate && moebit_draw_one_in(generator, 8, false) ? 2100 : 130;
        shape->experts = (int32_t)moebit_draw_width(generator, step, most, 0);
        shape->top_k =
            (int32_t)moebit_draw(generator, 1, shape->experts < 40 ? shape->experts : 40, 0);
    }
    if (with_gate) {
        shape->hidden = (int32_t)moebit_draw_width(generator, 1, 150, shape->hidden);
        moebit_dtype dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16);
        moebit_make_values(generator, "x",
                           moebit_tensor_2d(NULL, dtype, generator->tokens, shape->hidden), 1);
    }
    moebit_make_router(generator, &((arguments *)given)->call, with_gate);
}

const moebit_operation moebit_route_operation = {
    .name = "route",
    .arguments_size = sizeof(arguments),
    .groups = {{moebit_router_fields, 0}, {fields, 0}},
    .numerics = MOEBIT_READS_ROUTING | MOEBIT_READS_DOT,
    .slots_unordered = true,
    .rounds = 1200,
    .defaults = defaults,
    .run = run,
    .make = make,
};
