/* One rank's experts, prepared once for a context and usable with any numerics.
 *
 * L experts, the shared ones last; hidden size H; intermediate size I; N = 2 I rows in w13, or I
 * without a gate. H and I are multiples of both formats' blocks. */
#ifndef MOEBIT_WEIGHTS_H
#define MOEBIT_WEIGHTS_H

#include "moebit/context.h"
#include "moebit/layout.h"
#include "moebit/tensor.h"

typedef struct moebit_weights moebit_weights;

#define MOEBIT_MAX_SHARDS 8

typedef enum moebit_activation {
    MOEBIT_ACTIVATION_SILU, /* SwiGLU, clamped if there is a limit */
    MOEBIT_ACTIVATION_SWIGLU_OAI,
    MOEBIT_ACTIVATION_SWIGLU_STEP,
    MOEBIT_ACTIVATION_GELU,
    MOEBIT_ACTIVATION_GELU_TANH,
    MOEBIT_ACTIVATION_RELU2, /* no gate */
    MOEBIT_ACTIVATION_SITU,
    /* These have no gate either. */
    MOEBIT_ACTIVATION_SILU_NO_MUL,
    MOEBIT_ACTIVATION_GELU_NO_MUL,
    MOEBIT_ACTIVATION_GELU_TANH_NO_MUL,
    MOEBIT_ACTIVATION_CLAMPED_RELU2, /* (c tanh(relu(x) / c))^2, and needs c as swiglu_limit */
    MOEBIT_ACTIVATION_IDENTITY,
} moebit_activation;

/* Which of the scale tensors are read, and what they mean. */
typedef enum moebit_scale_terms {
    MOEBIT_SCALE_TERMS_CHECKPOINT,         /* decode multipliers, as ModelOpt stores them */
    MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS, /* the same four tensors, holding encode multipliers */
    MOEBIT_SCALE_TERMS_TRTLLM, /* biases, swiglu_beta and swiglu_limit come divided as well */
    MOEBIT_SCALE_TERMS_CUTEDSL,
    MOEBIT_SCALE_TERMS_CUTLASS, /* the same tensors as cutedsl */
} moebit_scale_terms;

/* A constant of the activation: one for all experts, or a float tensor [L] that overrides it.
 * One that the activation does not read must stay at its default. */
typedef struct moebit_parameter {
    float value;
    moebit_tensor per_expert;
} moebit_parameter;

/* Tensors may lie in host memory or in the context's. Scales are optional float tensors that
 * default to 1; one that has an entry per expert may also have a single entry for all. */
typedef struct moebit_weights_args {
    size_t size;
    /* nvfp4 (default), mxfp4, mxfp8, fp8_tensor, fp8_block, bf16, or fp8_token, which for weights
     * means a scale per output channel. */
    moebit_format format;
    moebit_format act_format; /* of tokens and intermediates, from the same list; default nvfp4 */
    moebit_activation activation; /* default silu */
    moebit_weight_layout layout;  /* default gate_up */
    int32_t epilogue_tile_m;      /* as in moebit_arrange_args */
    int32_t block_bytes;          /* likewise */
    int32_t num_shared_experts;
    /* Default 1. Cuts gate, up and down into that many equal runs of rows, one for each die. Each
     * is laid out alone and multiplied on a stream or thread team of its own. No bit changes. */
    int32_t shards;
    moebit_scale_terms scale_terms;
    bool per_token_scale; /* NVFP4 activations get a global scale per row, and no input scales */
    bool input_scales_of_all; /* input_scales = max also counts the experts that are not kept */

    const int32_t *keep; /* optional, host memory: prepare these experts only, in this order */
    int32_t keep_count;  /* shared experts count among these, last */

    moebit_tensor w13; /* [L, N, H / packing], also when it holds the block layout */
    /* [L, N, H / block] or swizzled. fp8_token: float [L, N] or [L, N, 1]. fp8_block:
     * [L, N / 128, H / 128]; where gate and up rows alternate, a block is 128 rows as stored. */
    moebit_tensor w13_scale;
    moebit_tensor w13_bias; /* optional: float [L, N] */
    moebit_tensor w2;       /* [L, H, I / packing] */
    moebit_tensor w2_scale;
    moebit_tensor w2_bias; /* optional: float [L, H] */

    /* checkpoint and compressed_tensors */
    moebit_tensor w13_global_scale; /* [L, 2] for gate and up, or [L] */
    moebit_tensor w2_global_scale;  /* [L] */
    moebit_tensor w13_input_scale;  /* [L, 2] or [L]; required for fp8_tensor activations */
    moebit_tensor w2_input_scale;   /* [L]; likewise */
    /* trtllm */
    moebit_tensor output1_scale_gate_scalar; /* [L] */
    moebit_tensor output1_scale_scalar;      /* [L] */
    moebit_tensor output2_scale_scalar;      /* [L] */
    /* cutedsl and cutlass */
    moebit_tensor w1_alpha; /* [L, 2] or [L] */
    moebit_tensor w2_alpha; /* [L] */
    /* [L]: the intermediate's encode multiplier. With per_token_scale, [1]: its per_token_base. */
    moebit_tensor fc2_input_scale;
    /* all three folded forms */
    moebit_tensor fc1_input_scale; /* [1]: the encode multiplier of unquantized tokens */

    moebit_parameter swiglu_alpha;     /* swiglu_oai, which needs this or the next; default 1 */
    moebit_parameter swiglu_beta;      /* swiglu_oai; default 0 */
    moebit_parameter swiglu_limit;     /* silu, swiglu_oai, swiglu_step, situ; default infinity */
    moebit_parameter situ_beta;        /* situ; required */
    moebit_parameter situ_linear_beta; /* situ; default 0, which leaves up as it is */

    /* Optional: float [L, H], each expert's own norm_weight. It needs the variant expert_norm. */
    moebit_tensor expert_norm_weight;
} moebit_weights_args;

MOEBIT_API void moebit_weights_defaults(moebit_weights_args *args, size_t size);

/* Copies what it needs and waits for that, so the caller may drop the tensors. On failure
 * `*weights` is NULL. Any context of the same backend, instruction set and device may use them. */
MOEBIT_API moebit_status moebit_weights_create(moebit_context *context,
                                               const moebit_weights_args *args,
                                               moebit_weights **weights);

/* NULL weights are allowed. */
MOEBIT_API void moebit_weights_destroy(moebit_context *context, moebit_weights *weights);

/* Bytes of the context's memory that the weights hold. */
MOEBIT_API size_t moebit_weights_bytes(const moebit_weights *weights);

#endif
