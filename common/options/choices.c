/* The names of enumerated values, as case files and messages spell them. */
#include "moebit/base.h"

#include <string.h>

#define NAMES(...)        \
    (const char *const[]) \
    {                     \
        __VA_ARGS__, NULL \
    }
#define OVERRIDES(...) NAMES("preset", __VA_ARGS__)

#define RECIPES                                                                                 \
    OVERRIDES("flashinfer", "flashinfer_ieee", "flashinfer_4over6", "flashinfer_ieee_4over6",   \
              "vllm", "vllm_ref", "modelopt", "compressed_tensors", "rceil", "ocp", "deepgemm", \
              "cutedsl", "trtllm", "vllm_norm", "flashinfer_norm", "megamoe", "cutedsl_wire")
#define ACCURACIES OVERRIDES("exact", "approx")
#define PRECISIONS OVERRIDES("f32", "bf16")
#define ORDERS OVERRIDES("before", "after")

static const struct {
    const char *key;
    const char *const *names;
} enumerations[] = {
    {"status", NAMES("ok", "invalid", "unsupported", "out_of_memory", "device_error", "io_error")},
    {"backend", NAMES("cpu", "ref", "cuda")},
    {"isa", NAMES("auto", "c", "avx2", "avx512", "sm100_twins", "sm120_twins")},
    {"dtype", NAMES("none", "F32", "BF16", "F16", "F8_E4M3", "F8_E5M2", "U8", "I32", "I64")},
    {"format", NAMES("none", "nvfp4", "mxfp4", "mxfp8", "fp8_tensor", "fp8_token", "fp8_block",
                     "bf16", "fp16", "e4m3", "e5m2", "fp32")},
    {"function",
     NAMES("rcp_approx", "rsqrt_approx", "ex2_approx", "tanh_approx", "exp", "tanh", "erf", "rsqrt",
           "round_bf16", "round_f16", "round_e4m3", "round_e5m2", "round_e2m1", "round_e8m0")},
    {"scale_layout", NAMES("linear", "128x4", "8x4", "transposed", "packed")},
    {"weight_layout", NAMES("gate_up", "interleaved", "trtllm", "cutedsl", "cutlass", "megamoe")},
    {"tile_rule", NAMES("flashinfer", "launcher", "launcher_192")},
    {"pairing", NAMES("all", "rows")},
    {"routing_method",
     NAMES("default", "renormalize", "deepseek_v3", "llama4", "renormalize_naive", "topk",
           "sigmoid_renorm", "minimax2", "sigmoid", "topk_sigmoid", "grouped_topk")},
    {"scoring", NAMES("softmax", "sigmoid")},
    {"norm_variant", NAMES("none", "single_rounding", "round_then_weight", "weight_first")},
    {"finalize_variant", NAMES("trtllm", "cutedsl_two_stage", "cutedsl_atomic", "trtllm_allreduce",
                               "cutedsl_allreduce", "expert_norm", "boundary")},
    {"activation",
     NAMES("silu", "swiglu_oai", "swiglu_step", "gelu", "gelu_tanh", "relu2", "situ")},
    {"scale_terms", NAMES("checkpoint", "compressed_tensors", "trtllm", "cutedsl", "cutlass")},
    {"stage", NAMES("quantize", "gemm1", "activation", "requantize", "gemm2", "finalize")},
    {"router_weight_on_input", NAMES("none", "x", "accumulator")},
    {"transport", NAMES("emulated", "mpi", "callback", "nccl", "peer")},
    {"scheme", NAMES("ep", "tep", "tp", "sp", "ep_per_route", "sp_per_route", "hybrid")},
    {"preset", NAMES("exact", "hopper", "blackwell", "trtllm", "cutedsl", "cutlass", "deepgemm",
                     "deepgemm_nvfp4", "cutedsl_wire")},
    {"verdict", NAMES("identical", "consistent", "undecided", "wrong")},
    {"data", NAMES("gaussian", "outliers", "spread", "cancelling", "extreme", "nonfinite",
                   "realistic", "edges", "strict")},
    {"accuracy", ACCURACIES},
    {"precision", PRECISIONS},
    {"order", ORDERS},

    {"accumulate", OVERRIDES("exact", "sm80", "sm89", "sm90", "sm100", "sm120")},
    {"instruction", OVERRIDES("native", "mxf8f6f4", "mma_sync")},
    {"promotion", OVERRIDES("none", "128")},
    {"recipe", RECIPES},
    {"requantize_recipe", RECIPES},
    {"error_metric", OVERRIDES("mae", "mse")},
    {"error_domain", OVERRIDES("input", "scaled")},
    {"error_sum", OVERRIDES("ordered", "halves")},
    {"scale_max", OVERRIDES("448", "256")},
    {"scale_type", OVERRIDES("f32", "ue8m0")},
    {"router_sigmoid", OVERRIDES("exact", "tanh", "tanh_approx", "exp")},
    {"router_exp", ACCURACIES},
    {"division", ACCURACIES},
    {"softmax", OVERRIDES("divide", "reciprocal")},
    {"naive_softmax", OVERRIDES("all", "chosen")},
    {"score_type", PRECISIONS},
    {"bias_type", PRECISIONS},
    {"weights_type", PRECISIONS},
    {"normalize", OVERRIDES("scale_first", "factor_first", "divide_first")},
    {"sum_order", OVERRIDES("butterfly", "slot")},
    {"scale_folding", OVERRIDES("real", "raw")},
    {"gemm1_out", OVERRIDES("fp32", "bf16", "fp8_block")},
    {"sigmoid", OVERRIDES("exact", "ex2_rcp", "ex2_div", "tanh_approx")},
    {"tanh", OVERRIDES("exact", "sigmoid", "approx")},
    {"activation_form", OVERRIDES("plain", "cutedsl", "cutlass", "deepgemm", "cutedsl_wire")},
    {"intermediate", OVERRIDES("fp32", "bf16")},
    {"bias2", ORDERS},
    {"input_scales", OVERRIDES("max", "per_expert")},
    {"router_weight_at", OVERRIDES("sum", "activation")},
    {"combine", OVERRIDES("ordered", "atomic", "rounded")},
    {"combine_dtype", OVERRIDES("bf16", "mxfp8", "nvfp4")},
    {"atomic_order", OVERRIDES("expert", "slot", "slot_reversed")},
    {"shared_sum", OVERRIDES("fused", "separate")},
    {"rank_sum", OVERRIDES("ordered", "two_lanes", "switch")},
    {"norm_tree", OVERRIDES("block256", "flashinfer_cute", "flashinfer_cuda", "expert_norm",
                            "boundary", "boundary_2", "boundary_4")},
    {"norm_mean", OVERRIDES("divide", "multiply", "rcp")},
    {"rsqrt", ACCURACIES},
    {"subnormals", OVERRIDES("keep", "flush")},
};

/* Other spellings that kernels' documents use. Either of a pair finds the other. */
static const char *const synonyms[][2] = {
    {"f32", "fp32"},
    {"f16", "fp16"},
    {"fp8_token", "fp8_channel"},
    {"scale_first", "(s*c)/(\xCE\xA3+eps)"},
    {"factor_first", "s*(c/(\xCE\xA3+eps))"},
    {"divide_first", "(s/\xCE\xA3)*c"},
};

const char *const *moebit_choices(const char *key)
{
    for (size_t i = 0; key && i < sizeof enumerations / sizeof *enumerations; i++)
        if (strcmp(enumerations[i].key, key) == 0)
            return enumerations[i].names;
    return NULL;
}

const char *moebit_choice_name(const char *key, int value)
{
    const char *const *names = moebit_choices(key);
    for (int i = 0; names && names[i]; i++)
        if (i == value)
            return names[i];
    return "?";
}

/* tolower() follows the locale. */
static int lower(char letter)
{
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

static bool same_word(const char *a, const char *b)
{
    for (; *a && lower(*a) == lower(*b); a++)
        b++;
    return *a == *b;
}

static bool means(const char *word, const char *name)
{
    for (size_t i = 0; i < sizeof synonyms / sizeof *synonyms; i++)
        for (int side = 0; side < 2; side++)
            if (same_word(word, synonyms[i][side]) && same_word(name, synonyms[i][!side]))
                return true;
    return same_word(word, name);
}

int moebit_choice_value(const char *key, const char *name)
{
    const char *const *names = moebit_choices(key);
    for (int i = 0; name && names && names[i]; i++)
        if (means(name, names[i]))
            return i;
    return -1;
}
