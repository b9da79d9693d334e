/* The choices on which correct kernels differ. A result is a function of the inputs and of these.
 *
 * A preset makes every choice; a field that is not 0 overrides it. Some presets choose by format
 * or routing method, which is why their choices are not stored in the struct. */
#ifndef MOEBIT_NUMERICS_H
#define MOEBIT_NUMERICS_H

#include "moebit/base.h"
#include "moebit/tensor.h"

typedef enum moebit_preset {
    MOEBIT_PRESET_EXACT,
    MOEBIT_PRESET_HOPPER,
    MOEBIT_PRESET_BLACKWELL,
    MOEBIT_PRESET_TRTLLM,
    MOEBIT_PRESET_CUTEDSL,
    MOEBIT_PRESET_CUTLASS,
    MOEBIT_PRESET_DEEPGEMM,       /* DeepGEMM's MegaMoE for MXFP8 tokens and MXFP4 weights */
    MOEBIT_PRESET_DEEPGEMM_NVFP4, /* the same for NVFP4 */
    MOEBIT_PRESET_CUTEDSL_WIRE,   /* FlashInfer's MegaMoE */
    /* Kernels on Hopper. moebit_preset_title() says which. */
    MOEBIT_PRESET_VLLM_TRITON,
    MOEBIT_PRESET_VLLM_TRITON_SWAP_AB,
    MOEBIT_PRESET_VLLM_FUSED_EXPERTS,
    MOEBIT_PRESET_VLLM_FUSED_EXPERTS_SWAP_AB,
    MOEBIT_PRESET_VLLM_CUTLASS,
    MOEBIT_PRESET_DEEPGEMM_HOPPER,
    MOEBIT_PRESET_SCALED_MM,
    MOEBIT_PRESET_TRITON_KERNELS,
    MOEBIT_PRESET_TRANSFORMERS,
    MOEBIT_PRESET_TRANSFORMERS_EAGER,
    MOEBIT_PRESET_MARLIN,
    MOEBIT_PRESET_HUMMING,
    MOEBIT_PRESET_CUTLASS_HOPPER,
    MOEBIT_PRESET_MARLIN_STREAM_K,
    MOEBIT_PRESET_HUMMING_STREAM_K,
    /* More of FlashInfer's layers on Blackwell. */
    MOEBIT_PRESET_CUTEDSL_SWAP_AB,
    MOEBIT_PRESET_CUTEDSL_SWAP_AB_B300,
    MOEBIT_PRESET_BATCH_INVARIANT,
} moebit_preset;

typedef enum moebit_accumulate {
    MOEBIT_ACCUMULATE_EXACT = 1, /* the true sum, rounded once */
    MOEBIT_ACCUMULATE_SM80,
    MOEBIT_ACCUMULATE_SM89,
    MOEBIT_ACCUMULATE_SM90,
    MOEBIT_ACCUMULATE_SM100,
    MOEBIT_ACCUMULATE_SM120,
} moebit_accumulate;

/* Where an architecture has two instructions for a format pair. Other pairs ignore it. */
typedef enum moebit_instruction {
    MOEBIT_INSTRUCTION_NATIVE = 1,
    MOEBIT_INSTRUCTION_MXF8F6F4, /* MXFP4 x MXFP4 on the 8-bit instruction of sm100 and sm120 */
    MOEBIT_INSTRUCTION_MMA_SYNC, /* FP8 x FP8 as nvcc lowers mma.sync on sm90 and sm100 */
    MOEBIT_INSTRUCTION_K96,      /* NVFP4 x NVFP4 in B300's steps of 96 */
} moebit_instruction;

/* FP8 x FP8 chains restart every 128 elements and are added in fp32. fp8_block always does. */
typedef enum moebit_promotion {
    MOEBIT_PROMOTION_NONE = 1,
    MOEBIT_PROMOTION_128,
} moebit_promotion;

/* How a sum meets the fp32 scales of its two operands. */
typedef enum moebit_scale_order {
    MOEBIT_SCALE_ORDER_TOGETHER = 1, /* sum * (input scale * weight scale) */
    MOEBIT_SCALE_ORDER_INPUT_FIRST,
    MOEBIT_SCALE_ORDER_WEIGHT_FIRST,
} moebit_scale_order;

/* The depth of a kernel's tile. Split-K cuts between tiles, and steps of 96 restart in each. */
typedef enum moebit_tile_k {
    MOEBIT_TILE_K_128 = 1,
    MOEBIT_TILE_K_256,
    MOEBIT_TILE_K_512,
} moebit_tile_k;

/* Warps that take turns along K, and the elements of a turn. Their sums are added in fp32. */
typedef enum moebit_warp_split {
    MOEBIT_WARP_SPLIT_NONE = 1,
    MOEBIT_WARP_SPLIT_2X32,
    MOEBIT_WARP_SPLIT_4X32, /* added from the last warp to the first */
    MOEBIT_WARP_SPLIT_2X64,
    MOEBIT_WARP_SPLIT_4X64,
} moebit_warp_split;

/* The elements in a slice of stream-K. Slices are added from the last to the first. */
typedef enum moebit_stream_k {
    MOEBIT_STREAM_K_NONE = 1,
    MOEBIT_STREAM_K_64,
    MOEBIT_STREAM_K_128,
    MOEBIT_STREAM_K_256,
    MOEBIT_STREAM_K_512,
    MOEBIT_STREAM_K_1024,
} moebit_stream_k;

/* Where GEMM1's bias is added, relative to the rounding of gemm1_out=bf16. */
typedef enum moebit_bias1 {
    MOEBIT_BIAS1_BEFORE = 1,
    MOEBIT_BIAS1_AFTER,      /* and the sum is rounded again */
    MOEBIT_BIAS1_ACTIVATION, /* after it, in fp32 */
} moebit_bias1;

/* How a quantizer picks its bytes. A name has a meaning only together with a format. */
typedef enum moebit_recipe {
    MOEBIT_RECIPE_FLASHINFER = 1,         /* nvfp4, mxfp4, mxfp8, fp8_block */
    MOEBIT_RECIPE_FLASHINFER_IEEE,        /* nvfp4 */
    MOEBIT_RECIPE_FLASHINFER_4OVER6,      /* nvfp4 */
    MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6, /* nvfp4 */
    MOEBIT_RECIPE_VLLM,                   /* nvfp4, fp8_tensor, fp8_token, fp8_block */
    MOEBIT_RECIPE_VLLM_REF,               /* nvfp4 */
    MOEBIT_RECIPE_MODELOPT,               /* nvfp4, mxfp4 */
    MOEBIT_RECIPE_COMPRESSED_TENSORS,     /* nvfp4, mxfp4, mxfp8 */
    MOEBIT_RECIPE_RCEIL,                  /* mxfp4, mxfp8 */
    MOEBIT_RECIPE_OCP,                    /* mxfp4, mxfp8 */
    MOEBIT_RECIPE_DEEPGEMM,               /* mxfp4, mxfp8, fp8_block; nvfp4: its epilogue's */
    MOEBIT_RECIPE_CUTEDSL,                /* nvfp4: the GEMM epilogue's */
    MOEBIT_RECIPE_TRTLLM,                 /* nvfp4: its epilogue's; fp8_block: its activation's */
    MOEBIT_RECIPE_VLLM_NORM,              /* nvfp4: vLLM's fused norm's */
    MOEBIT_RECIPE_FLASHINFER_NORM,        /* nvfp4, mxfp4: FlashInfer's fused norm's */
    MOEBIT_RECIPE_MEGAMOE,                /* nvfp4: vLLM's, for the tokens of DeepGEMM's MegaMoE */
    MOEBIT_RECIPE_CUTEDSL_WIRE,           /* nvfp4: FlashInfer's MegaMoE's */
    MOEBIT_RECIPE_TRTLLM_GEMM,            /* fp8_block: for GEMM1's output */
    MOEBIT_RECIPE_VLLM_FUSED,             /* fp8_block: vLLM's silu_and_mul_per_block_quant */
    MOEBIT_RECIPE_VLLM_TRITON,            /* fp8_block: vLLM's, between DeepGEMM's GEMMs */
    MOEBIT_RECIPE_CEIL,                   /* mxfp4, mxfp8: torchao's mode of that name */
    MOEBIT_RECIPE_EVEN,                   /* mxfp4, mxfp8: likewise */
    MOEBIT_RECIPE_TORCHAO,                /* nvfp4, fp8_tensor, fp8_token, fp8_block */
    MOEBIT_RECIPE_BATCH_INVARIANT,        /* fp8_block: that of FlashInfer's layers of this name */
} moebit_recipe;

typedef enum moebit_error_metric {
    MOEBIT_ERROR_METRIC_MAE = 1,
    MOEBIT_ERROR_METRIC_MSE,
} moebit_error_metric;

typedef enum moebit_error_domain {
    MOEBIT_ERROR_DOMAIN_INPUT = 1,
    MOEBIT_ERROR_DOMAIN_SCALED,
} moebit_error_domain;

typedef enum moebit_error_sum {
    MOEBIT_ERROR_SUM_ORDERED = 1,
    MOEBIT_ERROR_SUM_HALVES, /* elements 0-7 and 8-15 apart, as builds before CUDA 12.9 do */
} moebit_error_sum;

typedef enum moebit_scale_max {
    MOEBIT_SCALE_MAX_448 = 1,
    MOEBIT_SCALE_MAX_256,
} moebit_scale_max;

typedef enum moebit_scale_type {
    MOEBIT_SCALE_TYPE_F32 = 1,
    MOEBIT_SCALE_TYPE_UE8M0, /* rounded up to a power of two, still stored as F32 */
} moebit_scale_type;

typedef enum moebit_accuracy {
    MOEBIT_ACCURACY_EXACT = 1, /* correctly rounded */
    MOEBIT_ACCURACY_APPROX,    /* the GPU's instruction */
} moebit_accuracy;

typedef enum moebit_precision {
    MOEBIT_PRECISION_F32 = 1, /* named "f32"; "fp32" is understood too */
    MOEBIT_PRECISION_BF16,
} moebit_precision;

typedef enum moebit_router_sigmoid {
    MOEBIT_ROUTER_SIGMOID_EXACT = 1,   /* 1 / (1 + exp(-l)) */
    MOEBIT_ROUTER_SIGMOID_TANH,        /* 0.5 tanh(0.5 l) + 0.5 */
    MOEBIT_ROUTER_SIGMOID_TANH_APPROX, /* the same on tanh.approx */
    MOEBIT_ROUTER_SIGMOID_EXP,         /* 1 / (1 + ex2.approx(-l log2 e)), by `division` */
} moebit_router_sigmoid;

typedef enum moebit_softmax {
    MOEBIT_SOFTMAX_DIVIDE = 1, /* p / sum */
    MOEBIT_SOFTMAX_RECIPROCAL, /* p * (1 / sum) */
} moebit_softmax;

/* Which experts renormalize_naive takes its softmax over. */
typedef enum moebit_naive_softmax {
    MOEBIT_NAIVE_SOFTMAX_ALL = 1,
    MOEBIT_NAIVE_SOFTMAX_CHOSEN,
} moebit_naive_softmax;

typedef enum moebit_normalize {
    MOEBIT_NORMALIZE_SCALE_FIRST = 1, /* (s * c) / (sum + 1e-20) */
    MOEBIT_NORMALIZE_FACTOR_FIRST,    /* s * (c / (sum + 1e-20)) */
    MOEBIT_NORMALIZE_DIVIDE_FIRST,    /* (s / sum) * c */
} moebit_normalize;

typedef enum moebit_sum_order {
    MOEBIT_SUM_ORDER_BUTTERFLY = 1,
    MOEBIT_SUM_ORDER_SLOT,
} moebit_sum_order;

typedef enum moebit_scale_folding {
    MOEBIT_SCALE_FOLDING_REAL = 1, /* sums are scaled first */
    MOEBIT_SCALE_FOLDING_RAW,      /* biases and limits are divided by the scale instead */
    MOEBIT_SCALE_FOLDING_DEFERRED, /* as raw; NVFP4's requantizer applies the last scale */
} moebit_scale_folding;

typedef enum moebit_gemm1_out {
    MOEBIT_GEMM1_OUT_FP32 = 1,
    MOEBIT_GEMM1_OUT_BF16,
    MOEBIT_GEMM1_OUT_FP8_BLOCK,
} moebit_gemm1_out;

typedef enum moebit_sigmoid {
    MOEBIT_SIGMOID_EXACT = 1,
    MOEBIT_SIGMOID_EX2_RCP,
    MOEBIT_SIGMOID_EX2_DIV,
    MOEBIT_SIGMOID_TANH_APPROX,
    MOEBIT_SIGMOID_EXPF,       /* CUDA's expf without fast math, and an exact division */
    MOEBIT_SIGMOID_POLYNOMIAL, /* the exponential of FlashInfer's batch_invariant layers */
} moebit_sigmoid;

typedef enum moebit_tanh {
    MOEBIT_TANH_EXACT = 1,
    MOEBIT_TANH_SIGMOID, /* 2 sigmoid(2 z) - 1 */
    MOEBIT_TANH_APPROX,
} moebit_tanh;

/* The order of an activation's products, and whether its clamps keep a NaN. */
typedef enum moebit_activation_form {
    MOEBIT_ACTIVATION_FORM_PLAIN = 1,
    MOEBIT_ACTIVATION_FORM_CUTEDSL,
    MOEBIT_ACTIVATION_FORM_CUTLASS,
    MOEBIT_ACTIVATION_FORM_DEEPGEMM,
    MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE,
    MOEBIT_ACTIVATION_FORM_TRTLLM,
    MOEBIT_ACTIVATION_FORM_VLLM,
    MOEBIT_ACTIVATION_FORM_VLLM_OAI,
    MOEBIT_ACTIVATION_FORM_TRITON,
    MOEBIT_ACTIVATION_FORM_TORCH,
    MOEBIT_ACTIVATION_FORM_SWAP_AB,
} moebit_activation_form;

/* What becomes of a checkpoint's input scales when it has one per expert. */
typedef enum moebit_input_scales {
    MOEBIT_INPUT_SCALES_MAX = 1,    /* the widest range among the experts in the weights */
    MOEBIT_INPUT_SCALES_PER_EXPERT, /* tokens are encoded with 1, each intermediate with its own */
} moebit_input_scales;

/* What the router weight multiplies, unless it is on the input. expert_norm always takes `sum`. */
typedef enum moebit_router_weight_at {
    MOEBIT_ROUTER_WEIGHT_AT_SUM = 1,
    MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION,       /* before it is quantized */
    MOEBIT_ROUTER_WEIGHT_AT_ACCUMULATOR,      /* GEMM2's row, before it is rounded */
    MOEBIT_ROUTER_WEIGHT_AT_ACCUMULATOR_BF16, /* the same with the weight in BF16 */
    MOEBIT_ROUTER_WEIGHT_AT_ROW,              /* the rounded row, in BF16 */
    MOEBIT_ROUTER_WEIGHT_AT_ROW_FOLDED, /* the same; the weight carries GEMM2's global scale */
} moebit_router_weight_at;

typedef enum moebit_order {
    MOEBIT_ORDER_BEFORE = 1,
    MOEBIT_ORDER_AFTER,
} moebit_order;

typedef enum moebit_combine {
    MOEBIT_COMBINE_ORDERED = 1, /* in fp32, by slot */
    MOEBIT_COMBINE_ATOMIC,      /* weighted rows added in BF16, in `atomic_order` */
    MOEBIT_COMBINE_ROUNDED,     /* each weighted row is rounded, then added in fp32 by slot */
    MOEBIT_COMBINE_SORTED,      /* in fp32, in `atomic_order` */
    MOEBIT_COMBINE_UNFUSED,     /* in fp32, by slot, with the product rounded to fp32 */
} moebit_combine;

/* What GEMM2's rows pass through on their way to the sum. expert_norm always takes `bf16`. */
typedef enum moebit_combine_dtype {
    MOEBIT_COMBINE_DTYPE_BF16 = 1, /* they stay as they are */
    MOEBIT_COMBINE_DTYPE_MXFP8,
    MOEBIT_COMBINE_DTYPE_NVFP4, /* E2M1 with a BF16 maximum for every 16 */
} moebit_combine_dtype;

typedef enum moebit_atomic_order {
    MOEBIT_ATOMIC_ORDER_EXPERT = 1,
    MOEBIT_ATOMIC_ORDER_SLOT,
    MOEBIT_ATOMIC_ORDER_SLOT_REVERSED,
} moebit_atomic_order;

typedef enum moebit_shared_sum {
    MOEBIT_SHARED_SUM_FUSED = 1, /* shared experts are further slots of the one sum */
    MOEBIT_SHARED_SUM_SEPARATE,  /* two sums, each rounded, then added */
} moebit_shared_sum;

/* How cutedsl_allreduce adds the ranks. */
typedef enum moebit_rank_sum {
    MOEBIT_RANK_SUM_ORDERED = 1,
    MOEBIT_RANK_SUM_TWO_LANES, /* even and odd ranks apart */
    MOEBIT_RANK_SUM_SWITCH,    /* rounded before the residual; routes of weight 0 are skipped */
} moebit_rank_sum;

/* The order of a norm's sum of squares. */
typedef enum moebit_norm_tree {
    MOEBIT_NORM_TREE_BLOCK256 = 1,
    MOEBIT_NORM_TREE_FLASHINFER_CUTE,
    MOEBIT_NORM_TREE_FLASHINFER_CUDA,
    MOEBIT_NORM_TREE_EXPERT_NORM,
    MOEBIT_NORM_TREE_BOUNDARY,
    MOEBIT_NORM_TREE_BOUNDARY_2, /* two vectors a thread */
    MOEBIT_NORM_TREE_BOUNDARY_4,
} moebit_norm_tree;

/* From a sum of H squares to their mean. By default each tree has its kernel's. */
typedef enum moebit_norm_mean {
    MOEBIT_NORM_MEAN_DIVIDE = 1,
    MOEBIT_NORM_MEAN_MULTIPLY, /* by 1 / H */
    MOEBIT_NORM_MEAN_RCP,      /* times the GPU's reciprocal of H */
} moebit_norm_mean;

typedef enum moebit_subnormals {
    MOEBIT_SUBNORMALS_KEEP = 1,
    MOEBIT_SUBNORMALS_FLUSH,
} moebit_subnormals;

/* What a value beyond BF16's range becomes when the experts round it. */
typedef enum moebit_overflow {
    MOEBIT_OVERFLOW_INFINITY = 1,
    MOEBIT_OVERFLOW_SATURATE,
} moebit_overflow;

#define MOEBIT_MAX_SPLIT_K 256

typedef struct moebit_numerics {
    size_t size;
    moebit_preset preset;

    /* Dot products. */
    moebit_accumulate accumulate;
    moebit_instruction instruction;
    moebit_promotion promotion;
    int32_t split_k; /* chains of ceil(K / split_k) elements, in whole tiles, added in order */

    /* Quantizers. */
    moebit_recipe recipe;
    moebit_recipe requantize_recipe;  /* between the GEMMs; follows `recipe` if only that is set */
    moebit_error_metric error_metric; /* this and the next three: 4-over-6 */
    moebit_error_domain error_domain;
    moebit_error_sum error_sum;
    moebit_scale_max scale_max;
    moebit_scale_type scale_type; /* fp8_block */

    /* Routing. */
    moebit_router_sigmoid router_sigmoid;
    moebit_accuracy router_exp;
    moebit_accuracy division;
    moebit_softmax softmax;
    moebit_naive_softmax naive_softmax;
    moebit_precision score_type; /* of scores, keys and group scores */
    moebit_precision bias_type;
    moebit_precision weights_type;
    moebit_normalize normalize;
    moebit_sum_order sum_order;

    /* Experts. */
    moebit_scale_folding scale_folding; /* scales that come folded decide this themselves */
    moebit_gemm1_out gemm1_out;
    moebit_sigmoid sigmoid;
    moebit_tanh tanh;
    moebit_activation_form activation_form;
    moebit_precision intermediate; /* always BF16 with per-token scales */
    moebit_order bias2;            /* relative to the rounding of GEMM2's rows */
    moebit_input_scales input_scales;
    moebit_router_weight_at router_weight_at;

    /* Finalize and norms. */
    moebit_combine combine;
    moebit_combine_dtype combine_dtype;
    moebit_atomic_order atomic_order;
    moebit_shared_sum shared_sum;
    moebit_rank_sum rank_sum;
    moebit_norm_tree norm_tree;
    moebit_norm_mean norm_mean;
    moebit_accuracy rsqrt;
    moebit_subnormals subnormals;

    /* More of dot products and experts. */
    moebit_scale_order scale_order;
    moebit_tile_k tile_k;
    moebit_bias1 bias1;
    moebit_precision gate_type; /* of the gate's function, before it multiplies up */
    moebit_overflow overflow;
    moebit_warp_split warp_split;
    moebit_stream_k stream_k1, stream_k2; /* of each GEMM */
    moebit_precision stream_k_sum;        /* BF16 slices carry the global scale */
} moebit_numerics;

/* The preset `exact` with no override. Wherever numerics are asked for, NULL means the same. */
MOEBIT_API void moebit_numerics_defaults(moebit_numerics *numerics, size_t size);

/* The fields after `preset` by name, for programs that list or parse them. moebit_choices() has
 * a field's values, where 0 is named "preset"; it gives NULL for split_k, which is a number. */
MOEBIT_API const char *moebit_numerics_key(int index); /* NULL past the last */
MOEBIT_API int moebit_numerics_get(const moebit_numerics *numerics, const char *key); /* or -1 */
MOEBIT_API moebit_status moebit_numerics_set(moebit_numerics *numerics, const char *key, int value);

/* The override, or else the preset's choice; 0 where that depends on the operation's arguments.
 * -1 for an unknown key or preset. `numerics` may be NULL. */
MOEBIT_API int moebit_numerics_in_force(const moebit_numerics *numerics, const char *key);

MOEBIT_API bool moebit_recipe_applies(moebit_recipe recipe, moebit_format format);

/* What a preset models, for people: "DeepGEMM on Hopper". NULL for an unknown preset. */
MOEBIT_API const char *moebit_preset_title(moebit_preset preset);

/* Whether the kernel that a preset is named for has a layer with weights and activations in these
 * formats. The preset computes any other layer too, but then predicts no kernel. */
MOEBIT_API bool moebit_preset_has_kernel(moebit_preset preset, moebit_format format,
                                         moebit_format act_format);

#endif
