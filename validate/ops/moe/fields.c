#include "validate/ops/moe/moe.h"

typedef moebit_layer_arguments arguments;

#define TOKENS MOEBIT_PER_TOKEN
#define TABLE (MOEBIT_AS_I32 | MOEBIT_ON_HOST)

static const moebit_field layer_fields[] = {
    {MOEBIT_CHOICE("w13_layout", w13_layout, "weight_layout"), .flags = MOEBIT_RARE},
    {MOEBIT_CHOICE("scale_layout", scale_layout, "scale_layout"), .flags = MOEBIT_RARE},
    {MOEBIT_INTEGER("num_experts", call.num_experts)},
    {MOEBIT_INTEGER("local_expert_offset", call.local_expert_offset), .samples = "0 1 2"},
    {MOEBIT_INTEGER("num_redundant_experts", redundant), .flags = MOEBIT_RARE, .samples = "1 3 5"},
    {MOEBIT_CHOICE("router_weight_on_input", call.router_weight_on_input,
                   "router_weight_on_input")},
    {MOEBIT_FLAG("apply_routed_scale_to_output", call.apply_routed_scale_to_output)},
    {MOEBIT_CHOICE("finalize_variant", finalize.variant, "finalize_variant")},
    {MOEBIT_CHOICE("first_stage", call.first_stage, "stage"), .flags = MOEBIT_RARE},
    {MOEBIT_CHOICE("last_stage", call.last_stage, "stage"), .flags = MOEBIT_RARE},
    {MOEBIT_INTEGER("chunk_tokens", call.chunk_tokens), .samples = "0 1 3"},
    {MOEBIT_INTEGER("tile_tokens_dim", call.tile_tokens_dim), .flags = MOEBIT_RARE,
     .samples = "1 3 8"},
    {MOEBIT_CHOICE("x_scale_layout", call.x_scale_layout, "scale_layout")},
    {MOEBIT_REAL("latent_norm_eps", call.latent_norm_eps), .flags = MOEBIT_UNDRAWN},
    {MOEBIT_OUT_DTYPE(out_dtype)},

    {MOEBIT_INPUT("x", call.x), .flags = TOKENS},
    {MOEBIT_INPUT("gate_input", route.x), .flags = TOKENS},
    {MOEBIT_INPUT("topk_ids", call.topk_ids), .flags = TOKENS},
    {MOEBIT_INPUT("topk_weights", call.topk_weights), .flags = TOKENS},
    {MOEBIT_INPUT("topk_packed", call.topk_packed), .flags = TOKENS | MOEBIT_AS_I32},
    {MOEBIT_INPUT("shared_input", call.shared_input), .flags = TOKENS},
    {MOEBIT_INPUT("shared_gate_weight", call.shared_gate_weight)},
    {MOEBIT_INPUT("shared_weights", call.shared_weights), .flags = TOKENS},
    {MOEBIT_INPUT("latent_in_norm_weight", call.latent_in_norm_weight)},
    {MOEBIT_INPUT("latent_out_norm_weight", call.latent_out_norm_weight)},
    {MOEBIT_INPUT("expert_map", call.expert_map), .flags = TABLE},
    {MOEBIT_INPUT("keep", keep), .flags = TABLE},
    {MOEBIT_INPUT("physical_to_logical", placement), .flags = TABLE},
    {MOEBIT_INPUT("logical_to_physical", replicas.logical_to_physical), .flags = TABLE},
    {MOEBIT_INPUT("replica_count", replicas.replica_count), .flags = TABLE},
    {MOEBIT_INPUT("x_scale", call.x_scale), .flags = MOEBIT_BYTES | MOEBIT_AS_F32 | MOEBIT_ON_HOST},
    {MOEBIT_INPUT("x_token_scale", call.x_token_scale), .flags = MOEBIT_AS_F32},
    {MOEBIT_INPUT("gemm1", call.gemm1), .flags = MOEBIT_AS_F32},
    {MOEBIT_INPUT("activation", call.activation), .flags = MOEBIT_AS_F32},
    {MOEBIT_INPUT("h", call.h)},
    {MOEBIT_INPUT("h_scale", call.h_scale), .flags = MOEBIT_BYTES | MOEBIT_AS_F32},
    {MOEBIT_INPUT("h_token_scale", call.h_token_scale), .flags = MOEBIT_AS_F32},
    {MOEBIT_INPUT("gemm2", call.gemm2)},

    {MOEBIT_OUTPUT("topk_ids"), .flags = MOEBIT_DENSE},
    {MOEBIT_OUTPUT("topk_weights"), .flags = MOEBIT_DENSE},
    {MOEBIT_OUTPUT("expanded_idx_to_permuted_idx"), .flags = MOEBIT_DENSE},
    {MOEBIT_OUTPUT("x")},
    {MOEBIT_OUTPUT("x_scale")},
    {MOEBIT_OUTPUT("x_token_scale")},
    {MOEBIT_OUTPUT("gemm1")},
    {MOEBIT_OUTPUT("activation")},
    {MOEBIT_OUTPUT("h")},
    {MOEBIT_OUTPUT("h_scale")},
    {MOEBIT_OUTPUT("h_token_scale")},
    {MOEBIT_OUTPUT("gemm2")},
    {0},
};

/* The weights stay in host memory, from where only the experts that are kept are read. */
#define WEIGHT(name) MOEBIT_INPUT(#name, weights.name), .flags = MOEBIT_ON_HOST
#define CONSTANT(name) MOEBIT_REAL(#name, weights.name.value)
#define PER_EXPERT(name) MOEBIT_INPUT(#name, weights.name.per_expert), .flags = MOEBIT_ON_HOST

const moebit_field moebit_expert_fields[] = {
    {MOEBIT_CHOICE("format", weights.format, "format"), .flags = MOEBIT_REQUIRED,
     .only = MOEBIT_WEIGHT_FORMATS},
    {MOEBIT_CHOICE("act_format", weights.act_format, "format"), .flags = MOEBIT_REQUIRED,
     .only = MOEBIT_TOKEN_FORMATS},
    {MOEBIT_CHOICE("activation", weights.activation, "activation"), .flags = MOEBIT_REQUIRED},
    {MOEBIT_CHOICE("weight_layout", weights.layout, "weight_layout")},
    {MOEBIT_INTEGER("epilogue_tile_m", weights.epilogue_tile_m), .samples = "0 64"},
    {MOEBIT_INTEGER("block_bytes", weights.block_bytes), .samples = "128"},
    {MOEBIT_INTEGER("shards", weights.shards), .flags = MOEBIT_RARE, .samples = "2 2 4"},
    {MOEBIT_CHOICE("scale_terms", weights.scale_terms, "scale_terms")},
    {MOEBIT_FLAG("per_token_scale", weights.per_token_scale)},
    {MOEBIT_FLAG("input_scales_of_all", weights.input_scales_of_all)},
    {CONSTANT(swiglu_alpha), .samples = "1.702"},
    {CONSTANT(swiglu_beta), .samples = "1 -0.5"},
    {CONSTANT(swiglu_limit), .samples = "1.5 7"},
    {CONSTANT(situ_beta), .samples = "1.5 4"},
    {CONSTANT(situ_linear_beta), .samples = "5 25"},

    {WEIGHT(w13) | MOEBIT_REQUIRED},
    {WEIGHT(w13_scale) | MOEBIT_BYTES | MOEBIT_AS_F32},
    {WEIGHT(w13_bias)},
    {WEIGHT(w2) | MOEBIT_REQUIRED},
    {WEIGHT(w2_scale) | MOEBIT_BYTES | MOEBIT_AS_F32},
    {WEIGHT(w2_bias)},
    {WEIGHT(w13_global_scale)},
    {WEIGHT(w2_global_scale)},
    {WEIGHT(w13_input_scale)},
    {WEIGHT(w2_input_scale)},
    {WEIGHT(output1_scale_gate_scalar)},
    {WEIGHT(output1_scale_scalar)},
    {WEIGHT(output2_scale_scalar)},
    {WEIGHT(w1_alpha)},
    {WEIGHT(w2_alpha)},
    {WEIGHT(fc2_input_scale)},
    {WEIGHT(fc1_input_scale)},
    {WEIGHT(expert_norm_weight)},
    {PER_EXPERT(swiglu_alpha)},
    {PER_EXPERT(swiglu_beta)},
    {PER_EXPERT(swiglu_limit)},
    {PER_EXPERT(situ_beta)},
    {PER_EXPERT(situ_linear_beta)},
    {0},
};

static void defaults(void *given)
{
    arguments *layer = given;
    moebit_moe_defaults(&layer->call, sizeof layer->call);
    moebit_weights_defaults(&layer->weights, sizeof layer->weights);
    layer->shared = layer->latent = layer->weights;
    moebit_route_defaults(&layer->route, sizeof layer->route);
    moebit_finalize_defaults(&layer->finalize, sizeof layer->finalize);
    moebit_replicas_defaults(&layer->replicas, sizeof layer->replicas);
    moebit_parallel_defaults(&layer->ranks.parallel, sizeof layer->ranks.parallel);
    layer->out_dtype = MOEBIT_DTYPE_BF16;
}

/* The hybrid counts the tokens. A replica is chosen by a token's index, which shows in the bits
 * where the slots decide how rows are added. */
static bool reads_whole_batch(const moebit_file *file, const void *given,
                              const moebit_numerics *numerics)
{
    const arguments *layer = given;
    bool replicas = layer->redundant || moebit_file_find(file, "physical_to_logical") ||
                    moebit_file_find(file, "logical_to_physical");
    bool atomic = layer->finalize.variant == MOEBIT_FINALIZE_CUTEDSL_ATOMIC ||
                  moebit_numerics_in_force(numerics, "combine") == MOEBIT_COMBINE_ATOMIC;
    return layer->ranks.parallel.scheme == MOEBIT_SCHEME_HYBRID ||
           (replicas && (atomic || layer->ranks.ranks > 1));
}

const moebit_operation moebit_moe_operation = {
    .name = "moe",
    .arguments_size = sizeof(arguments),
    .groups = {{moebit_expert_fields, 0},
               {moebit_router_fields, offsetof(arguments, route)},
               {layer_fields, 0},
               {moebit_shared_fields, offsetof(arguments, shared)},
               {moebit_latent_fields, offsetof(arguments, latent)},
               {moebit_finalizer_fields, offsetof(arguments, finalize)},
               {moebit_rank_fields, offsetof(arguments, ranks)}},
    .numerics = ~0U,
    .recipe_key = "act_format",
    .rounds = 900,
    .defaults = defaults,
    .run = moebit_run_layer,
    .make = moebit_make_layer,
    .reads_whole_batch = reads_whole_batch,
};
