/* The values that the oracle has been taught. Its branches would take a new value for an old one,
 * and might agree with a library that did the same. Add a name here once the oracle computes it.
 * Activations and functions are absent, since each has a case in a switch. */
#include "tests/oracle/oracle.h"

#include <string.h>

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})
#define RECIPES                                                                              \
    "flashinfer", "flashinfer_ieee", "flashinfer_4over6", "flashinfer_ieee_4over6", "vllm",  \
        "vllm_ref", "modelopt", "compressed_tensors", "rceil", "ocp", "deepgemm", "cutedsl", \
        "trtllm", "vllm_norm", "flashinfer_norm", "megamoe", "cutedsl_wire", "trtllm_gemm",  \
        "batch_invariant", "vllm_fused", "vllm_triton", "ceil", "even", "torchao"

static const struct {
    const char *key;
    const char *const *names;
} known[] = {
    {"format",
     NAMES("none", "nvfp4", "mxfp4", "mxfp8", "fp8_tensor", "fp8_token", "fp8_block", "bf16",
           "fp16", "e4m3", "e5m2", "fp32", "int4", "int4_g128", "int4_fp16", "int4_g128_fp16")},
    {"pairing", NAMES("all", "rows")},
    {"routing_method", NAMES("default", "renormalize", "deepseek_v3", "llama4", "renormalize_naive",
                             "topk", "sigmoid_renorm", "minimax2", "sigmoid", "topk_sigmoid",
                             "grouped_topk", "logit_bias_sigmoid_renorm", "logit_bias_sigmoid")},
    {"scoring", NAMES("softmax", "sigmoid", "sqrtsoftplus", "none")},
    {"norm_variant", NAMES("none", "single_rounding", "round_then_weight", "weight_first")},
    {"finalize_variant", NAMES("trtllm", "cutedsl_two_stage", "cutedsl_atomic", "trtllm_allreduce",
                               "cutedsl_allreduce", "expert_norm", "boundary")},
    {"scale_terms", NAMES("checkpoint", "compressed_tensors", "trtllm", "cutedsl", "cutlass")},
    {"router_weight_on_input", NAMES("none", "x", "accumulator")},
    {"accumulate", NAMES("exact", "sm80", "sm89", "sm90", "sm100", "sm120")},
    {"instruction", NAMES("native", "mxf8f6f4", "mma_sync", "k96")},
    {"promotion", NAMES("none", "128")},
    {"recipe", NAMES(RECIPES)},
    {"requantize_recipe", NAMES(RECIPES)},
    {"error_metric", NAMES("mae", "mse")},
    {"error_domain", NAMES("input", "scaled")},
    {"error_sum", NAMES("ordered", "halves")},
    {"scale_max", NAMES("448", "256")},
    {"scale_type", NAMES("f32", "ue8m0")},
    {"router_sigmoid", NAMES("exact", "tanh", "tanh_approx", "exp")},
    {"router_exp", NAMES("exact", "approx")},
    {"division", NAMES("exact", "approx")},
    {"softmax", NAMES("divide", "reciprocal")},
    {"naive_softmax", NAMES("all", "chosen")},
    {"score_type", NAMES("f32", "bf16")},
    {"bias_type", NAMES("f32", "bf16")},
    {"weights_type", NAMES("f32", "bf16")},
    {"normalize", NAMES("scale_first", "factor_first", "divide_first")},
    {"sum_order", NAMES("butterfly", "slot")},
    {"scale_folding", NAMES("real", "raw", "deferred")},
    {"gemm1_out", NAMES("fp32", "bf16", "fp8_block")},
    {"sigmoid", NAMES("exact", "ex2_rcp", "ex2_div", "tanh_approx", "expf", "polynomial")},
    {"tanh", NAMES("exact", "sigmoid", "approx")},
    {"activation_form", NAMES("plain", "cutedsl", "cutlass", "deepgemm", "cutedsl_wire", "trtllm",
                              "vllm", "vllm_oai", "triton", "torch", "swap_ab")},
    {"intermediate", NAMES("fp32", "bf16")},
    {"bias2", NAMES("before", "after")},
    {"input_scales", NAMES("max", "per_expert")},
    {"router_weight_at",
     NAMES("sum", "activation", "accumulator", "accumulator_bf16", "row", "row_folded")},
    {"combine", NAMES("ordered", "atomic", "rounded", "sorted", "unfused")},
    {"combine_dtype", NAMES("bf16", "mxfp8", "nvfp4")},
    {"atomic_order", NAMES("expert", "slot", "slot_reversed")},
    {"shared_sum", NAMES("fused", "separate")},
    {"rank_sum", NAMES("ordered", "two_lanes", "switch")},
    {"norm_tree", NAMES("block256", "flashinfer_cute", "flashinfer_cuda", "expert_norm", "boundary",
                        "boundary_2", "boundary_4")},
    {"norm_mean", NAMES("divide", "multiply", "rcp")},
    {"rsqrt", NAMES("exact", "approx")},
    {"subnormals", NAMES("keep", "flush")},
    {"scale_order", NAMES("together", "input_first", "weight_first")},
    {"tile_k", NAMES("128", "256", "512")},
    {"bias1", NAMES("before", "after", "activation")},
    {"warp_split", NAMES("none", "2x32", "4x32", "2x64", "4x64")},
    {"stream_k1", NAMES("none", "64", "128", "256", "512", "1024")},
    {"stream_k2", NAMES("none", "64", "128", "256", "512", "1024")},
    {"stream_k_sum", NAMES("f32", "bf16")},
    {"gate_type", NAMES("f32", "bf16")},
    {"overflow", NAMES("infinity", "saturate")},
};

_Noreturn void oracle_unknown(const char *key, int value)
{
    fail_case("the oracle does not know %s = %s (%d) here", key, moebit_choice_name(key, value),
              value);
}

void oracle_require(const char *key, int value)
{
    for (int i = 0; i < COUNT(known); i++) {
        if (strcmp(known[i].key, key) != 0)
            continue;
        for (const char *const *name = known[i].names; *name; name++)
            if (strcmp(*name, moebit_choice_name(key, value)) == 0)
                return;
    }
    oracle_unknown(key, value);
}

void oracle_require_numerics(const moebit_numerics *numerics)
{
    const char *key = NULL;
    for (int i = 0; (key = moebit_numerics_key(i)); i++) {
        int value = moebit_numerics_get(numerics, key);
        if (value != 0 && strcmp(key, "split_k") != 0)
            oracle_require(key, value);
    }
}
