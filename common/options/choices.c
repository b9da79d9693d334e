/* The names of enumerated values, as case files and messages spell them. */
#include "common/options/activations.h"
#include "common/options/formats.h"
#include "common/options/mma_models.h"
#include "common/options/presets.h"
#include "common/options/routing_methods.h"

#include <string.h>

#define NAMES(...)        \
    (const char *const[]) \
    {                     \
        __VA_ARGS__, NULL \
    }
#define NAMED(...) \
    ((const char *const[]){__VA_ARGS__ NULL}) /* of a list whose entries end in commas */
#define VALUES(...) NAMES("preset", __VA_ARGS__)

#define RECIPES                                                                                    \
    VALUES("flashinfer", "flashinfer_ieee", "flashinfer_4over6", "flashinfer_ieee_4over6", "vllm", \
           "vllm_ref", "modelopt", "compressed_tensors", "rceil", "ocp", "deepgemm", "cutedsl",    \
           "trtllm", "vllm_norm", "flashinfer_norm", "megamoe", "cutedsl_wire", "trtllm_gemm",     \
           "vllm_fused", "vllm_triton", "ceil", "even", "torchao", "batch_invariant")
#define ACTIVATION_FORMS                                        \
    (const char *const[])                                       \
    {                                                           \
        "preset", MOEBIT_ACTIVATION_FORMS(MOEBIT_ROW_NAME) NULL \
    }
#define ARCHITECTURES NAMED("preset", MOEBIT_ARCHITECTURES(ARCHITECTURE_NAME))
#define ACCURACIES VALUES("exact", "approx")
#define PRECISIONS VALUES("f32", "bf16")
#define SLICES VALUES("none", "64", "128", "256", "512", "1024")
#define ORDERS VALUES("before", "after")

#define ARCHITECTURE_NAME(value, name, ...) [MOEBIT_ACCUMULATE_##value] = (name),
#define METHOD_NAME(value, name, ...) [MOEBIT_ROUTING_##value] = (name),
#define OPTION(field, names, ...) {#field, names},

static const struct {
    const char *key;
    const char *const *names;
} enumerations[] = {
    {"status", NAMES("ok", "invalid", "unsupported", "out_of_memory", "device_error", "io_error")},
    {"backend", NAMES("cpu", "ref", "cuda")},
    {"isa", NAMES("auto", "c", "avx2", "avx512", "sm100_twins", "sm120_twins")},
    {"dtype", NAMES("none", "F32", "BF16", "F16", "F8_E4M3", "F8_E5M2", "U8", "I32", "I64")},
    {"format", (const char *const[]){MOEBIT_FORMAT_NAMES NULL}},
    {"function",
     NAMES("rcp_approx", "rsqrt_approx", "ex2_approx", "tanh_approx", "exp", "tanh", "erf", "rsqrt",
           "round_bf16", "round_f16", "round_e4m3", "round_e5m2", "round_e2m1", "round_e8m0")},
    {"scale_layout", NAMES("linear", "128x4", "8x4", "transposed", "packed")},
    {"weight_layout", NAMES("gate_up", "interleaved", "trtllm", "cutedsl", "cutlass", "megamoe")},
    {"tile_rule", NAMES("flashinfer", "launcher", "launcher_192")},
    {"pairing", NAMES("all", "rows")},
    {"routing_method", NAMED(MOEBIT_ROUTING_METHODS(METHOD_NAME))},
    {"scoring", NAMES("softmax", "sigmoid", "sqrtsoftplus", "none")},
    {"norm_variant", NAMES("none", "single_rounding", "round_then_weight", "weight_first")},
    {"finalize_variant", NAMES("trtllm", "cutedsl_two_stage", "cutedsl_atomic", "trtllm_allreduce",
                               "cutedsl_allreduce", "expert_norm", "boundary")},
    {"activation", (const char *const[]){MOEBIT_ACTIVATIONS(MOEBIT_ROW_NAME) NULL}},
    {"scale_terms", NAMES("checkpoint", "compressed_tensors", "trtllm", "cutedsl", "cutlass")},
    {"stage", NAMES("quantize", "gemm1", "activation", "requantize", "gemm2", "finalize")},
    {"router_weight_on_input", NAMES("none", "x", "accumulator")},
    {"transport", NAMES("emulated", "mpi", "callback", "nccl", "peer")},
    {"scheme", NAMES("ep", "tep", "tp", "sp", "ep_per_route", "sp_per_route", "hybrid")},
    {"preset", moebit_preset_names},
    {"verdict", NAMES("identical", "consistent", "undecided", "wrong")},
    {"data", NAMES("gaussian", "outliers", "spread", "cancelling", "extreme", "nonfinite",
                   "realistic", "edges", "strict")},
    {"accuracy", ACCURACIES},
    {"precision", PRECISIONS},
    {"order", ORDERS},
    {"stream_k", SLICES},

    MOEBIT_OPTIONS(OPTION)};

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
    for (size_t i = 0; key && *key && i < sizeof enumerations / sizeof *enumerations; i++)
        if (memcmp(enumerations[i].key, key, 2) == 0 && strcmp(enumerations[i].key, key) == 0)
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
