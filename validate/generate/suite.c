#include "moebit/suite.h"

#include "common/options/routing_methods.h"
#include "io/c_environment.h"
#include "io/safetensors.h"
#include "validate/case/inputs.h"
#include "validate/case/key_values.h"
#include "validate/generate/data_kinds.h"

#include <stdio.h>
#include <string.h>

enum {
    POISONED = 1 << 0,
    ONE_EXPERT = 1 << 1,   /* every token visits it */
    INVALID_IDS = 1 << 2,  /* ids are given, and some are -1 */
    UNCALIBRATED = 1 << 3, /* that expert's input scales are 0 */
    ROUTER = 1 << 4,       /* a strict layer has logits */
    ONE_SCALE = 1 << 5,    /* for gate and up, as the kernels of these formats need */
    FROM_F16 = 1 << 6,     /* a quantizer's input */
    FROM_F32 = 1 << 7,
    ROUTED = 1 << 8, /* a dense layer has ids and weights */
};

typedef struct probe {
    const char *name;
    const char *op;
    const char *shape;
    int64_t tokens;
    moebit_data data;
    unsigned flags;
    const char *keys; /* "key=value", between spaces */
    const char *purpose;
} probe;

#define STRICT MOEBIT_DATA_STRICT
#define DENSE MOEBIT_DATA_REALISTIC
#define EDGES MOEBIT_DATA_EDGES
#define OAI "activation=swiglu_oai swiglu_alpha=1.702 swiglu_beta=1 "
#define SITU "activation=situ situ_beta=4 situ_linear_beta=25"
#define DEEPSEEK "routing_method=deepseek_v3 n_group=4 topk_group=2 routed_scaling_factor=2.5 "

/* Each pair of formats has a strict layer, and a dense one with and without a router. */
#define STRICT_PAIR(name, keys, text)                                          \
    {                                                                          \
        "strict-" name, "moe", "256,128,4,2", 6, STRICT, ONE_SCALE, keys, text \
    }
#define ROUTED_PAIR(name, keys, text)                                             \
    {                                                                             \
        "routed-" name, "moe", "256,128,4,3", 8, DENSE, ONE_SCALE | ROUTED, keys, \
            "given routes and their weights in " text                             \
    }
#define DENSE_PAIR(name, keys, text)                                            \
    {                                                                           \
        "dense-" name, "moe",     "256,128,4,2", 8,                             \
        DENSE,         ONE_SCALE, keys,          "all of both GEMMs in " text}, \
        ROUTED_PAIR(name, keys, text)
#define PAIR(name, keys, text) STRICT_PAIR(name, keys, text), DENSE_PAIR(name, keys, text)
#define QUANTIZER(name, keys, flag, text)                                       \
    {                                                                           \
        "quantize-" name, "quantize", "256,16,1,1", 24, EDGES, flag, keys, text \
    }
#define OTHER_INPUTS(name, keys)                                                               \
    QUANTIZER(name "-f16", keys, FROM_F16, "FP16 input, its subnormals and its narrow range"), \
        QUANTIZER(name "-f32", keys, FROM_F32,                                                 \
                  "fp32 input that must not be rounded to 16 bits first")
#define ROUTE(name, keys, shape)                                             \
    {                                                                        \
        "route-" name, "route", shape, 16, DENSE, 0, "routing_method=" keys, \
            "this router's scores, choice and weights"                       \
    }

static const probe probes[] = {
    {"strict-nvfp4", "moe", "512,128,8,4", 14, STRICT, 0, "",
     "global scales, quantizer rounding, gate and up, nibble order, narrow sums, a lost slot"},
    {"strict-factor", "moe", "256,128,4,2", 7, STRICT, 0,
     "routed_scaling_factor=2.5 apply_routed_scale_to_output=1 num_shared_experts=1",
     "the routed factor and the shared expert"},
    {"strict-clamp", "moe", "256,128,4,2", 7, STRICT, 0, OAI "swiglu_limit=3",
     "the clamp, the +1 on up and the sigmoid's factor"},
    {"strict-situ", "moe", "256,128,4,2", 7, STRICT, 0, SITU, "SiTU's betas"},
    {"strict-weight-on-input", "moe", "256,128,4,1", 7, STRICT, 0, "router_weight_on_input=x",
     "the end of the expert at which the routing weight applies"},
    {"strict-tail", "moe", "272,144,4,2", 7, STRICT, POISONED, "scale_layout=128x4",
     "the tail of K, swizzled weight scales and their padding"},
    {"strict-tile-edge", "moe", "256,64,4,2", 129, STRICT, ONE_EXPERT, "",
     "the last row of an expert's tile"},
    {"strict-one-token", "moe", "256,64,4,2", 1, STRICT, 0, "",
     "ids and rows left from the longer batch before it"},
    {"strict-mxfp4", "moe", "256,128,4,2", 6, STRICT, 0, "format=mxfp4", "MXFP4 x MXFP8"},
    {"strict-mxfp4-bf16", "moe", "256,128,4,2", 7, STRICT, 0, "format=mxfp4 act_format=bf16",
     "MXFP4 x BF16"},
    {"strict-fp8-tensor", "moe", "256,128,4,2", 8, STRICT, 0, "format=fp8_tensor",
     "FP8 with static scales"},
    {"strict-fp8-block", "moe", "256,128,4,2", 8, STRICT, 0, "format=fp8_block", "block FP8"},

    {"dense-nvfp4", "moe", "512,256,8,4", 16, DENSE, 0, "routing_method=renormalize",
     "all of both GEMMs, sums of several experts, renormalizing, the output's rounding"},
    {"dense-square", "moe", "128,128,8,2", 16, DENSE, 0, "routing_method=default",
     "a transposed matrix, and weights that must not be renormalized"},
    {"dense-deepseek", "moe", "256,64,16,4", 16, DENSE, 0, DEEPSEEK "num_shared_experts=1",
     "the routing bias, the routed factor and the shared expert"},
    {"dense-top1", "moe", "256,64,4,1", 8, DENSE, 0,
     "routing_method=deepseek_v3 routed_scaling_factor=1.5", "shortcuts for one slot"},
    {"dense-llama4", "moe", "256,64,4,1", 8, DENSE, 0,
     "routing_method=llama4 router_weight_on_input=x", "the routing weight on the input"},
    {"dense-gpt-oss", "moe", "256,128,8,4", 16, DENSE, 0,
     OAI "swiglu_limit=7 format=mxfp4 routing_method=renormalize w13_layout=interleaved",
     "both biases, and interleaved gate and up"},
    {"dense-fp8-block", "moe", "512,128,4,2", 8, DENSE, 0, "format=fp8_block",
     "fp32 scales taken for powers of two, and weights that are quantized again"},
    {"dense-uncalibrated", "moe", "256,64,4,2", 16, DENSE, UNCALIBRATED | ONE_EXPERT,
     "input_scales=max", "an input scale of 0"},
    {"dense-divisors", "moe", "256,64,4,2", 8, DENSE, 0, "scale_terms=compressed_tensors",
     "scales that are stored as divisors"},
    {"dense-second-rank", "moe", "256,64,8,2", 16, DENSE, INVALID_IDS, "local_expert_offset=4",
     "global ids taken for local ones, and the id -1"},
    {"dense-swizzled-tokens", "moe", "272,64,4,2", 3, DENSE, POISONED, "x_scale_layout=128x4",
     "swizzled token scales and their padding"},
    {"ranks-ep", "moe", "256,64,8,2", 12, DENSE, 0, "parallel=ep ranks=4 num_shared_experts=1",
     "global ids taken for local ones, a shared expert on every rank, stale rows and unloaded "
     "scales"},
    {"ranks-tep-norm", "moe", "256,64,7,4", 8, DENSE, 0,
     "parallel=tep ranks=2 norm_variant=single_rounding",
     "uneven shares of the experts, and a norm before the ranks are added"},
    {"edges-nvfp4", "moe", "256,64,4,2", 20, EDGES, 0, "",
     "saturating, vanishing and all-zero blocks, and negative logits"},
    {"edges-fp8-tensor", "moe", "256,64,4,2", 20, EDGES, 0, "format=fp8_tensor",
     "FP8 elements that saturate or are subnormal"},

    {"quantize-nvfp4", "quantize", "272,16,1,1", 129, EDGES, 0, "scale_layout=128x4",
     "ties, saturation, underflow, zeros and the swizzle"},
    {"quantize-mxfp4", "quantize", "288,16,1,1", 24, EDGES, 0, "format=mxfp4", "ties and zeros"},
    {"quantize-mxfp8", "quantize", "288,16,1,1", 24, EDGES, 0, "format=mxfp8",
     "ties and subnormal codes"},
    {"quantize-fp8-tensor", "quantize", "256,16,1,1", 24, EDGES, 0, "format=fp8_tensor",
     "ties and saturation"},
    {"quantize-fp8-block", "quantize", "384,16,1,1", 24, EDGES, 0, "format=fp8_block",
     "ties, zeros and the floors of the scale"},
    {"dot-nvfp4", "dot", "1040,16,1,1", 8, STRICT, 0, "a_format=nvfp4 b_format=nvfp4",
     "the tail of K, nibble order and narrow sums"},
    {"route-negative", "route", "16,16,256,8", 16, EDGES, 0, "routing_method=renormalize",
     "top-k without a positive score, large logits and ties"},
    {"route-bias", "route", "16,16,64,4", 32, DENSE, 0, DEEPSEEK, "the routing bias and its type"},
    {"norm-quiet", "norm", "256,16,1,1", 12, EDGES, 0, "variant=single_rounding eps=1e-5",
     "epsilon, and the place of the gain"},
    {"norm-centered", "norm", "256,16,1,1", 12, EDGES, 0,
     "variant=single_rounding eps=1e-6 gain_center=1 residual_rounding=after",
     "a gain of 1 + w, and the residual"},
    {"finalize-padded", "finalize", "256,16,8,4", 9, DENSE, POISONED | INVALID_IDS,
     "variant=trtllm routed_scale=2.5", "rows and columns that must not be read, and rounding"},
    {"finalize-ranks", "finalize", "256,16,8,4", 9, DENSE, POISONED, "variant=trtllm_allreduce",
     "a norm before the ranks are added"},

    {"strict-router", "moe", "256,64,8,4", 7, STRICT, ROUTER | ONE_SCALE,
     "routing_method=renormalize", "a softmax router inside the layer, to the bit"},
    {"strict-router-sigmoid", "moe", "256,64,8,4", 7, STRICT, ROUTER | ONE_SCALE,
     "routing_method=deepseek_v3 routed_scaling_factor=2",
     "a sigmoid router inside the layer, to the bit, and a bias that reaches the weights"},
    {"strict-router-bf16", "moe", "256,64,8,4", 7, STRICT, ROUTER,
     "routing_method=renormalize format=bf16", "a softmax router inside a BF16 layer, to the bit"},
    {"strict-router-fp8-block", "moe", "256,128,8,4", 7, STRICT, ROUTER,
     "routing_method=renormalize format=fp8_block",
     "a softmax router inside a block FP8 layer, to the bit"},
    {"strict-router-mxfp4", "moe", "256,64,8,4", 7, STRICT, ROUTER,
     "routing_method=renormalize format=mxfp4",
     "a softmax router inside an MXFP4 layer, to the bit"},
    {"strict-bias", "moe", "256,128,4,2", 7, STRICT, 0,
     OAI "swiglu_limit=7 format=mxfp4 act_format=bf16", "GEMM1's bias, before or after a rounding"},
    PAIR("nvfp4-one-scale", "", "NVFP4 with one global scale for gate and up"),
    PAIR("nvfp4-per-token", "per_token_scale=1", "NVFP4 with a scale for each token"),
    PAIR("nvfp4-bf16", "act_format=bf16", "NVFP4 x BF16"),
    PAIR("mxfp4-mxfp4", "format=mxfp4 act_format=mxfp4", "MXFP4 x MXFP4"),
    DENSE_PAIR("mxfp4", "format=mxfp4", "MXFP4 x MXFP8"),
    DENSE_PAIR("mxfp4-bf16", "format=mxfp4 act_format=bf16", "MXFP4 x BF16"),
    PAIR("mxfp8", "format=mxfp8", "MXFP8"),
    PAIR("mxfp8-bf16", "format=mxfp8 act_format=bf16", "MXFP8 x BF16"),
    STRICT_PAIR("fp8-tensor-one-scale", "format=fp8_tensor",
                "FP8 with one static scale for gate and up"),
    DENSE_PAIR("fp8-tensor", "format=fp8_tensor", "FP8 with static scales"),
    PAIR("fp8-tensor-bf16", "format=fp8_tensor act_format=bf16", "per-tensor FP8 x BF16"),
    PAIR("fp8-token", "format=fp8_token", "FP8 with a scale for each row"),
    PAIR("fp8-token-bf16", "format=fp8_token act_format=bf16", "per-row FP8 x BF16"),
    ROUTED_PAIR("fp8-block", "format=fp8_block", "block FP8"),
    PAIR("fp8-block-ue8m0", "format=fp8_block scale_type=ue8m0", "block FP8 with UE8M0 scales"),
    PAIR("fp8-block-bf16", "format=fp8_block act_format=bf16", "block FP8 x BF16"),
    DENSE_PAIR("int4", "format=int4", "INT4 x BF16"),
    DENSE_PAIR("int4-g128", "format=int4_g128", "INT4 in groups of 128"),
    DENSE_PAIR("int4-fp16", "format=int4_fp16", "INT4 with FP16 scales"),
    DENSE_PAIR("int4-g128-fp16", "format=int4_g128_fp16",
               "INT4 with FP16 scales for groups of 128"),
    PAIR("bf16", "format=bf16", "BF16"),
    {"quantize-nvfp4-linear", "quantize", "256,16,1,1", 24, EDGES, 0, "",
     "ties, saturation, underflow and zeros, with linear scales"},
    {"quantize-fp8-token", "quantize", "256,16,1,1", 24, EDGES, 0, "format=fp8_token",
     "ties, zeros and the floor of the scale"},
    ROUTE("default", "default", "16,16,60,4"),
    ROUTE("renormalize", "renormalize", "16,16,128,8"),
    ROUTE("renormalize-naive", "renormalize_naive", "16,16,60,4"),
    ROUTE("llama4", "llama4", "16,16,16,1"),
    ROUTE("topk", "topk", "16,16,16,2"),
    ROUTE("sigmoid", "sigmoid", "16,16,32,4"),
    ROUTE("sigmoid-renorm", "sigmoid_renorm", "16,16,72,6"),
    ROUTE("topk-sigmoid", "topk_sigmoid", "16,16,64,4"),
    ROUTE("minimax2", "minimax2", "16,16,256,8"),
    ROUTE("grouped-topk", "grouped_topk n_group=8 topk_group=3", "16,16,160,6"),
    ROUTE("sqrtsoftplus", "grouped_topk scoring=sqrtsoftplus routed_scaling_factor=1.5",
          "16,16,256,6"),
    ROUTE("logit-bias-renorm", "logit_bias_sigmoid_renorm routed_scaling_factor=2.5", "16,16,64,4"),
    OTHER_INPUTS("nvfp4", ""),
    OTHER_INPUTS("mxfp4", "format=mxfp4"),
    OTHER_INPUTS("mxfp8", "format=mxfp8"),
    OTHER_INPUTS("fp8-tensor", "format=fp8_tensor"),
    OTHER_INPUTS("fp8-token", "format=fp8_token"),
    OTHER_INPUTS("fp8-block", "format=fp8_block"),
};

/* These follow, for the methods that have no case above. */
#define PLAIN_ROUTE(value, name, ...) ROUTE(name, name, "16,16,64,4"),
static const probe plain_routes[] = {MOEBIT_ROUTING_METHODS(PLAIN_ROUTE)};

#define LISTED ((int)(sizeof probes / sizeof *probes))

static bool is_listed(const probe *route)
{
    size_t length = strlen(route->keys);
    for (const probe *at = probes; at < probes + LISTED; at++)
        if (strcmp(at->op, route->op) == 0 && strcspn(at->keys, " ") == length &&
            strncmp(at->keys, route->keys, length) == 0)
            return true;
    return false;
}

static const probe *probe_at(int index)
{
    if (index < LISTED)
        return index >= 0 ? &probes[index] : NULL;
    for (size_t i = 0; i < sizeof plain_routes / sizeof *plain_routes; i++)
        if (!is_listed(&plain_routes[i]) && index-- == LISTED)
            return &plain_routes[i];
    return NULL;
}

int moebit_suite_count(void)
{
    int count = LISTED;
    while (probe_at(count))
        count++;
    return count;
}

const char *moebit_suite_name(int index)
{
    const probe *found = probe_at(index);
    return found ? found->name : NULL;
}

const char *moebit_suite_purpose(int index)
{
    const probe *found = probe_at(index);
    return found ? found->purpose : NULL;
}

static moebit_status set_keys(moebit_file *file, const char *keys, moebit_error *error)
{
    char key[32], value[32];
    for (int length = 0; sscanf(keys, " %31[^=]=%31s%n", key, value, &length) == 2; keys += length)
        MOEBIT_PROPAGATE(moebit_case_set(file, key, value, error));
    return MOEBIT_OK;
}

static moebit_status fill(const probe *wanted, uint64_t seed, bool one_scale, moebit_file *file,
                          moebit_error *error)
{
    moebit_generator generator = {.file = file,
                                  .seed = seed,
                                  .tokens = wanted->tokens,
                                  .poisoned = wanted->flags & POISONED,
                                  .one_scale = one_scale || wanted->flags & ONE_SCALE,
                                  .given_routes = wanted->flags & ROUTED,
                                  .strict_router = wanted->flags & ROUTER};
    moebit_choose_data(&generator, wanted->data);
    if (wanted->flags & (FROM_F16 | FROM_F32))
        generator.input_type = wanted->flags & FROM_F16 ? MOEBIT_DTYPE_F16 : MOEBIT_DTYPE_F32;
    if (wanted->flags & (ONE_EXPERT | INVALID_IDS))
        generator.routes =
            wanted->flags & ONE_EXPERT ? MOEBIT_ROUTES_ONE_EXPERT : MOEBIT_ROUTES_INVALID_IDS;
    MOEBIT_PROPAGATE(set_keys(file, wanted->keys, error));
    MOEBIT_PROPAGATE(moebit_shape_parse(wanted->shape, &generator.shape, error));
    MOEBIT_PROPAGATE(moebit_make_case(&generator, error));
    for (int i = 0; wanted->flags & UNCALIBRATED && i < 2; i++) {
        moebit_tensor scales =
            moebit_made_tensor(&generator, i ? "w2_input_scale" : "w13_input_scale");
        if (!scales.data) /* a kernel's keys may have left the case without them */
            continue;
        size_t each = moebit_count_bytes(&scales) / (size_t)generator.shape.experts;
        memset((char *)scales.data + seed % (uint64_t)generator.shape.experts * each, 0, each);
    }
    return generator.status;
}

/* `keys` may be NULL. */
static moebit_status make(const probe *wanted, const moebit_file *keys, uint64_t seed,
                          bool one_scale, moebit_file **file, moebit_error *error)
{
    moebit_c_environment saved = moebit_c_environment_enter();
    moebit_status status = keys ? moebit_file_alias(keys, file, error)
                                : moebit_case_create(wanted->op, NULL, file, error);
    if (status == MOEBIT_OK)
        status = fill(wanted, seed, one_scale, *file, error);
    moebit_c_environment_leave(&saved);
    return status;
}

/* Not every case has the sizes or the kind of data that some keys need, which running it tells. */
static moebit_status remake(const probe *wanted, const moebit_file *keys, uint64_t seed,
                            bool one_scale, moebit_file **file, moebit_error *error)
{
    moebit_context *context = NULL;
    moebit_file *results = NULL;
    moebit_file_close(*file);
    *file = NULL;
    moebit_status status = make(wanted, keys, seed, one_scale, file, error);
    if (status == MOEBIT_OK)
        status = moebit_remove_unread(*file, NULL, error);
    if (status == MOEBIT_OK)
        status = moebit_context_create(NULL, &context, error);
    if (status == MOEBIT_OK)
        status = moebit_case_run(context, *file, NULL, &results, error);
    moebit_file_close(results);
    moebit_context_destroy(context);
    if (status != MOEBIT_INVALID)
        return status;
    if (error)
        error->status = MOEBIT_UNSUPPORTED;
    return MOEBIT_UNSUPPORTED;
}

moebit_status moebit_suite_case_for(const moebit_file *keys, int index, uint64_t seed,
                                    bool one_scale, moebit_file **file, moebit_error *error)
{
    *file = NULL;
    const probe *wanted = probe_at(index);
    if (!wanted)
        return moebit_error_set(error, MOEBIT_INVALID, "the suite has no case %d", index);
    if (keys && !moebit_key_agrees(keys, "op", wanted->op))
        return MOEBIT_OK;
    moebit_status status = make(wanted, NULL, seed, one_scale, file, error);
    bool agrees = true, lacks = false;
    for (const char *key = NULL;
         status == MOEBIT_OK && keys && (key = moebit_file_next_key(keys, key));) {
        agrees &= moebit_key_agrees(*file, key, moebit_file_get(keys, key));
        lacks |= !moebit_file_get(*file, key);
    }
    if (agrees && lacks)
        status = remake(wanted, keys, seed, one_scale, file, error);
    if (status != MOEBIT_OK || !agrees) {
        moebit_file_close(*file);
        *file = NULL;
    }
    return status;
}

moebit_status moebit_suite_case(int index, uint64_t seed, moebit_file **file, moebit_error *error)
{
    return moebit_suite_case_for(NULL, index, seed, false, file, error);
}
