/* Rearrangements that move bytes and change no value. Inputs and outputs must not overlap.
 * With `inverse` set, the inputs and outputs of a call change places. */
#ifndef MOEBIT_LAYOUT_H
#define MOEBIT_LAYOUT_H

#include "moebit/context.h"
#include "moebit/tensor.h"

/* Scale bytes have every layout. fp8_block has linear, transposed and packed; packed, its scales
 * are E8M0 bytes. Packed bytes may be typed as I32 words. */
typedef enum moebit_scale_layout {
    MOEBIT_SCALE_LAYOUT_LINEAR,
    MOEBIT_SCALE_LAYOUT_128X4,
    MOEBIT_SCALE_LAYOUT_8X4,
    MOEBIT_SCALE_LAYOUT_TRANSPOSED, /* [C, R], as TRT-LLM-gen takes fp8_block tokens' scales */
    MOEBIT_SCALE_LAYOUT_PACKED,     /* DeepGEMM's [C / 4, R, 4], with C and R padded to 4 */
} moebit_scale_layout;

MOEBIT_API bool moebit_scale_layout_applies(moebit_scale_layout layout, moebit_format format);

/* The extents of [rows, cols] scales with their padding. A swizzled tensor may have any shape
 * with that many elements, and no row stride. */
MOEBIT_API int64_t moebit_scale_rows(moebit_scale_layout layout, int64_t rows);
MOEBIT_API int64_t moebit_scale_cols(moebit_scale_layout layout, int64_t cols);

typedef struct moebit_swizzle_args {
    size_t size;
    moebit_scale_layout scale_layout; /* default 128x4 */
    bool inverse;
    moebit_tensor linear;   /* any type, [R, C] or [E, R, C] */
    moebit_tensor swizzled; /* out: each matrix padded with zeros on its own */
} moebit_swizzle_args;

MOEBIT_API void moebit_swizzle_defaults(moebit_swizzle_args *args, size_t size);
MOEBIT_API moebit_status moebit_swizzle(moebit_context *context, const moebit_swizzle_args *args);

typedef enum moebit_weight_layout {
    MOEBIT_WEIGHT_LAYOUT_GATE_UP,     /* checkpoints: gate rows, then up rows; linear scales */
    MOEBIT_WEIGHT_LAYOUT_INTERLEAVED, /* checkpoints: gate on even rows; linear scales */
    MOEBIT_WEIGHT_LAYOUT_TRTLLM,
    MOEBIT_WEIGHT_LAYOUT_CUTEDSL,
    MOEBIT_WEIGHT_LAYOUT_CUTLASS,
    MOEBIT_WEIGHT_LAYOUT_MEGAMOE,
} moebit_weight_layout;

/* One GEMM's weights, from gate_up to `layout`. Each pair of tensors is optional. An arranged
 * tensor may have any shape with the right number of elements, and no row stride. The scales of
 * fp8_block cannot follow gate and up rows that alternate: quantize those after arranging them. */
typedef struct moebit_arrange_args {
    size_t size;
    moebit_weight_layout layout; /* default trtllm */
    moebit_format format;        /* default nvfp4 */
    int32_t epilogue_tile_m;     /* trtllm: 128 (default), 64, or 0 for no row shuffle */
    int32_t block_bytes;         /* trtllm: 0 (default), or 128 for the block layout */
    bool gated;                  /* the rows are gate and up; default false, as for w2 */
    bool inverse;

    moebit_tensor data;  /* [E, R, K / packing] */
    moebit_tensor scale; /* [E, R, C]; fp8_block [E, R / 128, C]; fp8_token [E, R, 1] */
    moebit_tensor bias;  /* float [E, R], no row stride */

    moebit_tensor arranged_data;  /* out */
    moebit_tensor arranged_scale; /* out: scale bytes are 128x4 in the four kernel layouts */
    moebit_tensor arranged_bias;  /* out */
} moebit_arrange_args;

MOEBIT_API void moebit_arrange_defaults(moebit_arrange_args *args, size_t size);
MOEBIT_API moebit_status moebit_arrange(moebit_context *context, const moebit_arrange_args *args);

/* word = id << 16 | the bits of bf16(weight). Ids are cut to 16 bits and read back signed. */
typedef struct moebit_pack_topk_args {
    size_t size;
    bool inverse;
    moebit_tensor topk_ids;     /* I32 or I64 [T, K] */
    moebit_tensor topk_weights; /* float [T, K] */
    moebit_tensor packed;       /* out: I32 [T, K] */
} moebit_pack_topk_args;

MOEBIT_API void moebit_pack_topk_defaults(moebit_pack_topk_args *args, size_t size);
MOEBIT_API moebit_status moebit_pack_topk(moebit_context *context,
                                          const moebit_pack_topk_args *args);

#define MOEBIT_MAX_TILE_TOKENS 4096 /* of tile_tokens_dim */

/* Gives each route a row: grouped by expert, in the order of t * K + k within an expert, each
 * group padded to the tile. Outputs have no row stride. */
typedef struct moebit_permute_args {
    size_t size;
    int32_t num_experts;         /* local experts; required */
    int32_t local_expert_offset; /* the id of the first; other ids get no row */
    int32_t tile_tokens_dim;     /* default 1 */

    moebit_tensor topk_ids; /* I32 or I64 [T, K] */

    moebit_tensor expert_offsets; /* out: I32 [num_experts + 1]; the last is the rows in use */
    moebit_tensor row_map;        /* out: I32 [T, K], each route's row or -1 */
    moebit_tensor row_tokens;     /* optional out: I32 [moebit_permuted_rows()], a token or -1 */
} moebit_permute_args;

MOEBIT_API void moebit_permute_defaults(moebit_permute_args *args, size_t size);
MOEBIT_API moebit_status moebit_permute(moebit_context *context, const moebit_permute_args *args);

/* The most rows that any routing can need. */
MOEBIT_API int64_t moebit_permuted_rows(int64_t routes, int32_t num_experts,
                                        int32_t tile_tokens_dim);

/* Moves one row per route to its permuted place. Rows that the map does not reach become zero. */
typedef struct moebit_permute_rows_args {
    size_t size;
    bool inverse;
    moebit_tensor row_map;  /* I32 [T, K]; an entry outside [0, P) has no row; the rest differ */
    moebit_tensor expanded; /* any type, [T * K, C] */
    moebit_tensor permuted; /* out: [P, C] */
} moebit_permute_rows_args;

MOEBIT_API void moebit_permute_rows_defaults(moebit_permute_rows_args *args, size_t size);
MOEBIT_API moebit_status moebit_permute_rows(moebit_context *context,
                                             const moebit_permute_rows_args *args);

typedef enum moebit_tile_rule {
    MOEBIT_TILE_RULE_FLASHINFER,   /* calculate_tile_tokens_dim; vLLM's is this with limit 64 */
    MOEBIT_TILE_RULE_LAUNCHER,     /* TRT-LLM-gen untuned, on the ladder 8, 16, ... limit */
    MOEBIT_TILE_RULE_LAUNCHER_192, /* the same on a ladder that also has 192 */
} moebit_tile_rule;

/* The token tile that a real kernel picks, or -1 if a count is negative or there is no expert. */
MOEBIT_API int32_t moebit_tile_tokens_dim(moebit_tile_rule rule, int32_t tokens,
                                          int32_t num_experts, int32_t top_k, int32_t limit);

#endif
