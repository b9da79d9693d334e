/* Every field of moebit_numerics, described once. The core takes the names and the choices of
 * `exact` from this list, and the tools take the rest. */
#ifndef MOEBIT_COMMON_OPTIONS_OPTIONS_H
#define MOEBIT_COMMON_OPTIONS_OPTIONS_H

#include "moebit/numerics.h"

#define MOEBIT_BIT(value) (UINT32_C(1) << (value))

/* The parts of the numerics. An operation reads some of them. */
enum {
    MOEBIT_READS_DOT = 1 << 0,
    MOEBIT_READS_QUANTIZER = 1 << 1,
    MOEBIT_READS_BLOCK_SCALES = 1 << 2,
    MOEBIT_READS_ROUTING = 1 << 3,
    MOEBIT_READS_EXPERTS = 1 << 4,
    MOEBIT_READS_COMBINE = 1 << 5,
    MOEBIT_READS_NORM = 1 << 6,
};

/* The layer takes the steps from ROUTE to FINALIZE; any other operation is one step. */
typedef enum moebit_judge_step {
    MOEBIT_STEP_ROUTE,
    MOEBIT_STEP_QUANTIZE,
    MOEBIT_STEP_GEMM1, /* also `dot` */
    MOEBIT_STEP_ACTIVATION,
    MOEBIT_STEP_REQUANTIZE,
    MOEBIT_STEP_GEMM2,
    MOEBIT_STEP_FINALIZE,
    MOEBIT_STEP_NORM,
    MOEBIT_STEP_OTHER,
} moebit_judge_step;

#define MOEBIT_AT(step) MOEBIT_BIT(MOEBIT_STEP_##step)
#define MOEBIT_AT_QUANTIZERS (MOEBIT_AT(QUANTIZE) | MOEBIT_AT(REQUANTIZE) | MOEBIT_AT(NORM))
#define MOEBIT_AT_GEMMS (MOEBIT_AT(GEMM1) | MOEBIT_AT(GEMM2))
#define MOEBIT_AT_NORMS (MOEBIT_AT(FINALIZE) | MOEBIT_AT(NORM))

/* How the judge treats an option when it looks for the variant nearest to a result. */
typedef enum moebit_option_search {
    MOEBIT_SEARCH_MAJOR, /* always varied */
    MOEBIT_SEARCH_MINOR, /* varied once the result is near */
    MOEBIT_SEARCH_HELD,  /* says what is computed and not how it is rounded; presets keep it */
    MOEBIT_SEARCH_NEVER, /* a split of K, which is costly to try */
} moebit_option_search;

/* What a layer must have for an option to move its bits. */
typedef enum moebit_option_need {
    MOEBIT_NEEDS_NOTHING,
    MOEBIT_NEEDS_4OVER6, /* in any operation */
    MOEBIT_NEEDS_FP8_BLOCK,
    MOEBIT_NEEDS_8_BIT_INSTRUCTION,
    MOEBIT_NEEDS_TANH,
    MOEBIT_NEEDS_W2_BIAS,
    MOEBIT_NEEDS_RANKS,
    MOEBIT_NEEDS_NORM,
} moebit_option_need;

/* X(field, the names of its values, the choice of `exact`, part, steps, search, need), in the order
 * in which the judge varies them: the largest effect first. A choice of 0 is made by a rule in
 * presets.c or by the operation. The names are expanded only in choices.c. */
/* clang-format off */
#define MOEBIT_OPTIONS(X) \
    X(recipe, RECIPES, 0, MOEBIT_READS_QUANTIZER, MOEBIT_AT_QUANTIZERS, MAJOR, NOTHING) \
    X(requantize_recipe, RECIPES, 0, MOEBIT_READS_EXPERTS, MOEBIT_AT(REQUANTIZE), MAJOR, NOTHING) \
    X(scale_type, VALUES("f32", "ue8m0"), MOEBIT_SCALE_TYPE_F32, \
      MOEBIT_READS_BLOCK_SCALES, MOEBIT_AT_QUANTIZERS, MAJOR, FP8_BLOCK) \
    X(scale_folding, VALUES("real", "raw", "deferred"), MOEBIT_SCALE_FOLDING_REAL, \
      MOEBIT_READS_EXPERTS, \
      MOEBIT_AT_GEMMS | MOEBIT_AT(ACTIVATION) | MOEBIT_AT(REQUANTIZE), MAJOR, NOTHING) \
    X(gemm1_out, VALUES("fp32", "bf16", "fp8_block"), MOEBIT_GEMM1_OUT_FP32, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT(GEMM1), MAJOR, NOTHING) \
    X(gate_type, PRECISIONS, MOEBIT_PRECISION_F32, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT(ACTIVATION), MAJOR, NOTHING) \
    X(combine, VALUES("ordered", "atomic", "rounded", "sorted", "unfused"), \
      MOEBIT_COMBINE_ORDERED, \
      MOEBIT_READS_COMBINE, MOEBIT_AT(GEMM2) | MOEBIT_AT(FINALIZE), MAJOR, NOTHING) \
    X(weights_type, PRECISIONS, MOEBIT_PRECISION_F32, \
      MOEBIT_READS_ROUTING, MOEBIT_AT(ROUTE), MAJOR, NOTHING) \
    X(router_weight_at, VALUES("sum", "activation", "accumulator", "accumulator_bf16", "row", \
                               "row_folded"), MOEBIT_ROUTER_WEIGHT_AT_SUM, MOEBIT_READS_EXPERTS, \
      MOEBIT_AT(ACTIVATION) | MOEBIT_AT(GEMM2) | MOEBIT_AT(FINALIZE), MAJOR, NOTHING) \
    X(scale_max, VALUES("448", "256"), MOEBIT_SCALE_MAX_448, \
      MOEBIT_READS_QUANTIZER, MOEBIT_AT_QUANTIZERS, MINOR, 4OVER6) \
    X(error_metric, VALUES("mae", "mse"), MOEBIT_ERROR_METRIC_MAE, \
      MOEBIT_READS_QUANTIZER, MOEBIT_AT_QUANTIZERS, MINOR, 4OVER6) \
    X(error_domain, VALUES("input", "scaled"), MOEBIT_ERROR_DOMAIN_INPUT, \
      MOEBIT_READS_QUANTIZER, MOEBIT_AT_QUANTIZERS, MINOR, 4OVER6) \
    X(error_sum, VALUES("ordered", "halves"), MOEBIT_ERROR_SUM_ORDERED, \
      MOEBIT_READS_QUANTIZER, MOEBIT_AT_QUANTIZERS, MINOR, 4OVER6) \
    X(intermediate, VALUES("fp32", "bf16"), MOEBIT_PRECISION_F32, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT(ACTIVATION), MINOR, NOTHING) \
    X(sigmoid, VALUES("exact", "ex2_rcp", "ex2_div", "tanh_approx", "expf", "polynomial"), \
      MOEBIT_SIGMOID_EXACT, MOEBIT_READS_EXPERTS, MOEBIT_AT(ACTIVATION), MINOR, NOTHING) \
    X(tanh, VALUES("exact", "sigmoid", "approx"), MOEBIT_TANH_EXACT, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT(ACTIVATION), MINOR, TANH) \
    X(activation_form, ACTIVATION_FORMS, MOEBIT_ACTIVATION_FORM_PLAIN, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT(ACTIVATION), MINOR, NOTHING) \
    X(accumulate, ARCHITECTURES, MOEBIT_ACCUMULATE_EXACT, \
      MOEBIT_READS_DOT, MOEBIT_AT_GEMMS, MINOR, NOTHING) \
    X(instruction, VALUES("native", "mxf8f6f4", "mma_sync", "k96"), MOEBIT_INSTRUCTION_NATIVE, \
      MOEBIT_READS_DOT, MOEBIT_AT_GEMMS, MINOR, 8_BIT_INSTRUCTION) \
    X(promotion, VALUES("none", "128"), MOEBIT_PROMOTION_NONE, \
      MOEBIT_READS_DOT, MOEBIT_AT_GEMMS, MINOR, 8_BIT_INSTRUCTION) \
    X(scale_order, VALUES("together", "input_first", "weight_first"), MOEBIT_SCALE_ORDER_TOGETHER, \
      MOEBIT_READS_DOT | MOEBIT_READS_EXPERTS, MOEBIT_AT_GEMMS, MINOR, 8_BIT_INSTRUCTION) \
    X(bias1, VALUES("before", "after", "activation"), MOEBIT_BIAS1_BEFORE, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT(GEMM1), MINOR, NOTHING) \
    X(bias2, ORDERS, MOEBIT_ORDER_BEFORE, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT(GEMM2) | MOEBIT_AT(FINALIZE), MINOR, W2_BIAS) \
    X(atomic_order, VALUES("expert", "slot", "slot_reversed"), MOEBIT_ATOMIC_ORDER_EXPERT, \
      MOEBIT_READS_COMBINE, MOEBIT_AT(FINALIZE), MINOR, NOTHING) \
    X(shared_sum, VALUES("fused", "separate"), MOEBIT_SHARED_SUM_FUSED, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT(FINALIZE), MINOR, NOTHING) \
    X(rank_sum, VALUES("ordered", "two_lanes", "switch"), MOEBIT_RANK_SUM_ORDERED, \
      MOEBIT_READS_COMBINE, MOEBIT_AT(FINALIZE), MINOR, RANKS) \
    X(score_type, PRECISIONS, MOEBIT_PRECISION_F32, \
      MOEBIT_READS_ROUTING, MOEBIT_AT(ROUTE), MINOR, NOTHING) \
    X(bias_type, PRECISIONS, MOEBIT_PRECISION_F32, \
      MOEBIT_READS_ROUTING, MOEBIT_AT(ROUTE), MINOR, NOTHING) \
    X(router_sigmoid, VALUES("exact", "tanh", "tanh_approx", "exp"), MOEBIT_ROUTER_SIGMOID_EXACT, \
      MOEBIT_READS_ROUTING, MOEBIT_AT(ROUTE), MINOR, NOTHING) \
    X(router_exp, ACCURACIES, MOEBIT_ACCURACY_EXACT, \
      MOEBIT_READS_ROUTING, MOEBIT_AT(ROUTE), MINOR, NOTHING) \
    X(softmax, VALUES("divide", "reciprocal"), MOEBIT_SOFTMAX_DIVIDE, \
      MOEBIT_READS_ROUTING, MOEBIT_AT(ROUTE), MINOR, NOTHING) \
    X(naive_softmax, VALUES("all", "chosen"), MOEBIT_NAIVE_SOFTMAX_ALL, \
      MOEBIT_READS_ROUTING, MOEBIT_AT(ROUTE), MINOR, NOTHING) \
    X(normalize, VALUES("scale_first", "factor_first", "divide_first"), 0, \
      MOEBIT_READS_ROUTING, MOEBIT_AT(ROUTE), MINOR, NOTHING) \
    X(sum_order, VALUES("butterfly", "slot"), MOEBIT_SUM_ORDER_BUTTERFLY, \
      MOEBIT_READS_ROUTING, MOEBIT_AT(ROUTE), MINOR, NOTHING) \
    X(division, ACCURACIES, MOEBIT_ACCURACY_EXACT, MOEBIT_READS_ROUTING | MOEBIT_READS_NORM, \
      MOEBIT_AT(ROUTE) | MOEBIT_AT_NORMS, MINOR, NOTHING) \
    X(norm_tree, VALUES("block256", "flashinfer_cute", "flashinfer_cuda", "expert_norm", \
                        "boundary", "boundary_2", "boundary_4"), 0, \
      MOEBIT_READS_NORM, MOEBIT_AT_NORMS, MINOR, NORM) \
    X(norm_mean, VALUES("divide", "multiply", "rcp"), 0, \
      MOEBIT_READS_NORM, MOEBIT_AT_NORMS, MINOR, NORM) \
    X(rsqrt, ACCURACIES, MOEBIT_ACCURACY_EXACT, MOEBIT_READS_NORM, MOEBIT_AT_NORMS, MINOR, NORM) \
    X(subnormals, VALUES("keep", "flush"), MOEBIT_SUBNORMALS_KEEP, \
      MOEBIT_READS_NORM, MOEBIT_AT_NORMS, MINOR, NOTHING) \
    X(overflow, VALUES("infinity", "saturate"), MOEBIT_OVERFLOW_INFINITY, MOEBIT_READS_EXPERTS, \
      MOEBIT_AT_GEMMS | MOEBIT_AT(ACTIVATION), MINOR, NOTHING) \
    X(input_scales, VALUES("max", "per_expert"), MOEBIT_INPUT_SCALES_MAX, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT_QUANTIZERS, HELD, NOTHING) \
    X(combine_dtype, VALUES("bf16", "mxfp8", "nvfp4"), MOEBIT_COMBINE_DTYPE_BF16, \
      MOEBIT_READS_COMBINE, MOEBIT_AT(FINALIZE), HELD, NOTHING) \
    X(warp_split, VALUES("none", "2x32", "4x32", "2x64", "4x64"), MOEBIT_WARP_SPLIT_NONE, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT_GEMMS, NEVER, NOTHING) \
    X(stream_k1, SLICES, MOEBIT_STREAM_K_NONE, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT(GEMM1), NEVER, NOTHING) \
    X(stream_k2, SLICES, MOEBIT_STREAM_K_NONE, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT(GEMM2), NEVER, NOTHING) \
    X(stream_k_sum, PRECISIONS, MOEBIT_PRECISION_F32, \
      MOEBIT_READS_EXPERTS, MOEBIT_AT_GEMMS, NEVER, NOTHING) \
    X(tile_k, VALUES("128", "256", "512"), MOEBIT_TILE_K_128, \
      MOEBIT_READS_DOT, MOEBIT_AT_GEMMS, NEVER, NOTHING) \
    X(split_k, NULL, 1, MOEBIT_READS_DOT, MOEBIT_AT_GEMMS, NEVER, NOTHING)
/* clang-format on */

typedef struct moebit_option {
    const char *key;
    size_t offset;  /* in moebit_numerics, of a 32-bit integer */
    unsigned parts; /* MOEBIT_READS_ */
    uint32_t steps; /* MOEBIT_AT */
    moebit_option_search search;
    moebit_option_need need;
} moebit_option;

#define MOEBIT_OPTION_INDEX(field, ...) MOEBIT_OPTION_##field,
enum {
    MOEBIT_OPTIONS(MOEBIT_OPTION_INDEX) MOEBIT_OPTION_COUNT
};

#define MOEBIT_OPTION_ROW(field, names, exact, parts, steps, search, need) \
    {#field, offsetof(moebit_numerics, field), parts,                      \
     steps,  MOEBIT_SEARCH_##search,           MOEBIT_NEEDS_##need},

/* MOEBIT_OPTION_COUNT rows, in the order of the list. */
static inline const moebit_option *moebit_options(void)
{
    static const moebit_option rows[] = {MOEBIT_OPTIONS(MOEBIT_OPTION_ROW)};
    return rows;
}

#define FOR_EACH_OPTION(option)                            \
    for (const moebit_option *(option) = moebit_options(); \
         (option) < moebit_options() + MOEBIT_OPTION_COUNT; (option)++)

#endif
