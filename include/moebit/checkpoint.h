/* Model folders as transformers and the quantization tools save them: config.json and
 * safetensors files, sharded or not. Part of the library moebit_tools. One thread uses a checkpoint
 * at a time. A quantization scheme that moebit cannot compute gives MOEBIT_UNSUPPORTED. */
#ifndef MOEBIT_CHECKPOINT_H
#define MOEBIT_CHECKPOINT_H

#include "moebit/context.h"
#include "moebit/file.h"

#define MOEBIT_ANY_LAYER (-1)

/* The index is held to MOEBIT_MAX_HEADER_BYTES. It shares MOEBIT_MAX_JSON_VALUES with the
 * configuration. */
#define MOEBIT_MAX_CONFIG_BYTES 32000000
#define MOEBIT_MAX_TENSOR_NAME 400 /* bytes */

typedef struct moebit_checkpoint moebit_checkpoint;

/* Reads the configuration and the names of the tensors. With an index, a shard is opened when one
 * of its tensors is needed. On failure `*checkpoint` is NULL. Messages do not repeat the folder. */
MOEBIT_API moebit_status moebit_checkpoint_open(const char *directory,
                                                moebit_checkpoint **checkpoint,
                                                moebit_error *error);

/* NULL is allowed. */
MOEBIT_API void moebit_checkpoint_close(moebit_checkpoint *checkpoint);

/* Reads a JSON file that describes model families, as docs/reference/checkpoints.md defines it. Its
 * rows come before the library's own. A checkpoint takes one such file. */
MOEBIT_API moebit_status moebit_checkpoint_add_families(moebit_checkpoint *checkpoint,
                                                        const char *path, moebit_error *error);

/* The shard that the last call failed for want of, if it is still not there; else NULL. A caller
 * may fetch it and call again. It is a path within the folder, valid as long as the checkpoint. */
MOEBIT_API const char *moebit_checkpoint_missing_shard(const moebit_checkpoint *checkpoint);

/* The least index above `layer` of a layer with experts, or -1; start from -1. `prefix` is what
 * comes before "layers." in the names, or NULL for any. */
MOEBIT_API int64_t moebit_checkpoint_next_layer(const moebit_checkpoint *checkpoint,
                                                const char *prefix, int64_t layer);

/* Which layer to read, which part of it, and in which formats. */
typedef struct moebit_checkpoint_options {
    size_t size;
    int64_t layer;      /* default MOEBIT_ANY_LAYER: the first with experts; for lint, all */
    const char *prefix; /* needed if two models in the checkpoint have that layer */

    /* A rank's part of the intermediate size; a count of 0 means all the rest. The bias of the down
     * projection goes with channel 0. */
    int64_t first_channel, channel_count;
    /* Likewise, of the routed experts. The shared expert goes with expert 0. */
    int32_t first_expert, expert_count;
    bool routed_only; /* without the shared expert */
    bool shared_only; /* that expert alone; every token reaches it, with weight 1 or its gate's */

    /* By default, and if it is the stored format, quantized weights keep their bytes and scales,
     * and others become bf16. Any other format is quantized from the stored values. */
    moebit_format format;
    moebit_format act_format; /* by default the checkpoint's, or the usual one for `format` */
    moebit_recipe recipe;     /* that quantizes the weights; default that of published models */
    bool per_token_scale;     /* as in moebit_weights_args */
    /* Keep one pair of input scales, the widest in the whole layer, and not each expert's own. */
    bool widest_input_scales;
    /* Float [T, hidden] in host memory: the tokens that static input scales must fit. Read only if
     * the activations need such scales and the checkpoint has none for them. */
    moebit_tensor calibration;
} moebit_checkpoint_options;

MOEBIT_API void moebit_checkpoint_defaults(moebit_checkpoint_options *options, size_t size);

/* What importing a layer gives. Set `size` before a call. */
typedef struct moebit_checkpoint_layer {
    size_t size;
    int64_t layer;
    const char *model_type; /* static, or of an added family as long as the checkpoint */
    char block[512];        /* what its tensors' names start with, as in "model.layers.3.mlp." */
    /* Stored fp8_block weights with partial blocks are padded with zeros to whole ones. The tokens
     * must then be padded from `stored_hidden_size` to `hidden_size` too. */
    int64_t hidden_size, intermediate_size;
    int64_t stored_hidden_size, stored_intermediate_size;
    int32_t num_experts;        /* routed, in the whole layer */
    int32_t num_local_experts;  /* routed, in the part */
    int32_t num_shared_experts; /* one that is S times as wide as the others counts as S */
    int32_t top_k;
    moebit_format stored_format, format, act_format;
    bool needs_calibration;
    int64_t latent_size; /* the routed experts' hidden size if the tokens are projected, or 0 */
    /* Of a shared expert that is kept apart from the others, as `shared_w13`; else 0 and none. */
    int64_t shared_intermediate_size;
    int64_t hash_table_rows; /* if not 0, the case needs `token_ids` below this, beside `x` */
    moebit_format shared_format;
} moebit_checkpoint_layer;

/* Reads only headers. `options` may be NULL, here and below. */
MOEBIT_API moebit_status moebit_checkpoint_describe(moebit_checkpoint *checkpoint,
                                                    const moebit_checkpoint_options *options,
                                                    moebit_checkpoint_layer *layer,
                                                    moebit_error *error);

/* `*file` is a moe case that lacks only `x`, or NULL on failure. It owns its tensors, so it may
 * outlive the checkpoint. The context's backend must be cpu or ref. */
MOEBIT_API moebit_status moebit_checkpoint_import(moebit_context *context,
                                                  moebit_checkpoint *checkpoint,
                                                  const moebit_checkpoint_options *options,
                                                  moebit_file **file, moebit_error *error);

typedef struct moebit_defect {
    /* From lint: nan_scale, zero_scale, negative_scale, missing_scale, uncalibrated_scale or
     * unequal_scales. From a comparison: the id of a catalogued fault, or "" if none fits. */
    const char *id;
    const char *tensor;
    int32_t expert; /* in the checkpoint's numbering, the shared ones last; or -1 */
    const char *detail;
} moebit_defect;

/* Made by the library, which owns all that it points to. */
typedef struct moebit_defects {
    const moebit_defect *const *items;
    int64_t count;
    int64_t examined; /* quantized modules for lint, experts for a comparison */
} moebit_defects;

/* NULL is allowed. */
MOEBIT_API void moebit_defects_destroy(moebit_defects *defects);

/* Examines the scales of every quantized module, whatever the model's family. Of the options it
 * reads `layer` and `prefix`. A defect is no failure; on failure `*defects` is NULL. */
MOEBIT_API moebit_status moebit_checkpoint_lint(moebit_checkpoint *checkpoint,
                                                const moebit_checkpoint_options *options,
                                                moebit_defects **defects, moebit_error *error);

/* Compares the weights, scales and biases of `prepared`, a moe case in any weight layout and scale
 * terms, with the layer that they were made from. The case needs neither tokens nor results, and
 * its keys say which experts it holds. Of the options it reads `layer`, `prefix` and the channels.
 * The context and `*defects` are as above. */
MOEBIT_API moebit_status moebit_checkpoint_compare(moebit_context *context,
                                                   moebit_checkpoint *checkpoint,
                                                   const moebit_file *prepared,
                                                   const moebit_checkpoint_options *options,
                                                   moebit_defects **defects, moebit_error *error);

#endif
