/* Layouts against their index formulas, and each with its inverse. */
#include "tests/support/calls.h"
#include "tests/support/samples.h"

#include <math.h>

static int64_t round_up(int64_t count, int64_t multiple)
{
    return (count + multiple - 1) / multiple * multiple;
}

static int64_t scale_offset(moebit_scale_layout layout, int64_t r, int64_t c, int64_t padded_cols)
{
    if (layout == MOEBIT_SCALE_LAYOUT_8X4)
        return r / 8 * 8 * padded_cols + c / 4 * 32 + r % 8 * 4 + c % 4;
    return r / 128 * 128 * padded_cols + c / 4 * 512 + r % 32 * 16 + r % 128 / 32 * 4 + c % 4;
}

static moebit_tensor swizzled_by_formula(moebit_tensor linear, moebit_scale_layout layout)
{
    int64_t rows = linear.shape[1], cols = round_up(cols_of(linear), 4);
    int64_t height = round_up(rows, layout == MOEBIT_SCALE_LAYOUT_8X4 ? 8 : 128);
    moebit_tensor result = new_matrix(linear.dtype, linear.shape[0] * height, cols);
    fill(result, 0);
    for (int64_t row = 0; row < rows_of(linear); row++)
        for (int64_t c = 0; c < cols_of(linear); c++)
            set_code(result, row / rows * height, scale_offset(layout, row % rows, c, cols),
                     get_code(linear, row, c));
    return result;
}

TEST(swizzles_follow_their_formulas_and_invert)
{
    assert_int_equal(scale_offset(MOEBIT_SCALE_LAYOUT_128X4, 161, 5, 8), 1557);
    const moebit_dtype dtypes[] = {MOEBIT_DTYPE_U8, MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F32};
    for (int i = 0; i < 24; i++) {
        moebit_swizzle_args args;
        moebit_swizzle_defaults(&args, sizeof args);
        args.scale_layout = i % 2 ? MOEBIT_SCALE_LAYOUT_8X4 : MOEBIT_SCALE_LAYOUT_128X4;
        moebit_tensor linear = random_codes(new_stack(
            dtypes[i % 3], random_between(1, 3), random_between(1, 260), random_between(1, 9)));
        args.swizzled = swizzled(strided(linear), args.scale_layout);
        assert_same("swizzled", args.swizzled, swizzled_by_formula(linear, args.scale_layout));

        args.inverse = true;
        args.linear = strided(new_like(linear));
        assert_ok(moebit_swizzle(context, &args));
        assert_same("linear", args.linear, linear);
    }
}

typedef struct arrangement {
    moebit_weight_layout layout;
    moebit_format format;
    int group; /* gate and up alternate in groups of this many rows; 0 for whole halves */
    bool up_first;
    int epilogue_tile_m;
    int block_bytes;
} arrangement;

enum {
    EXPERTS = 2,
    ROWS = 512,
    DEPTH = 256
};

static int64_t source_row(const arrangement *a, bool gated, int64_t row)
{
    if (a->epilogue_tile_m) {
        int64_t block = a->epilogue_tile_m == 128 ? 32 : 16;
        row = row / block * block + row % 8 * (block / 8) + row % block / 8;
    }
    if (!gated)
        return row;
    int64_t group = a->group ? a->group : ROWS / 2;
    bool up = (row / group % 2 == 0) == a->up_first;
    return row / (2 * group) * group + row % group + (up ? ROWS / 2 : 0);
}

static moebit_tensor moved_rows(const arrangement *a, bool gated, moebit_tensor tensor,
                                int64_t piece)
{
    moebit_tensor result = new_like(tensor);
    int64_t cols = tensor.rank == 3 ? cols_of(tensor) : 1;
    piece = piece ? piece : cols;
    for (int64_t e = 0; e < EXPERTS; e++)
        for (int64_t row = 0; row < ROWS; row++)
            for (int64_t c = 0; c < cols; c++)
                set_code(result, 0, e * ROWS * cols + (c / piece * ROWS + row) * piece + c % piece,
                         get_code(tensor, 0, (e * ROWS + source_row(a, gated, row)) * cols + c));
    return result;
}

static moebit_tensor arranged_scales(const arrangement *a, bool gated, moebit_tensor scale)
{
    if (scale.dtype == MOEBIT_DTYPE_U8) {
        scale = moved_rows(a, gated, scale, 0);
        return IS_ONE_OF(a->layout, MOEBIT_WEIGHT_LAYOUT_GATE_UP, MOEBIT_WEIGHT_LAYOUT_INTERLEAVED)
                   ? scale
                   : swizzled_by_formula(scale, MOEBIT_SCALE_LAYOUT_128X4);
    }
    moebit_tensor result = copy_of(scale);
    for (int64_t row = 0; gated && a->up_first && row < rows_of(scale); row++)
        for (int64_t c = 0; c < cols_of(scale); c++)
            set_code(result, row, c, get_code(scale, row ^ (ROWS / 256), c));
    return result;
}

static void check_arrangement(const arrangement *a, bool gated)
{
    describe("%s, %s, gated %d", moebit_choice_name("weight_layout", (int)a->layout),
             moebit_choice_name("format", (int)a->format), gated);
    const moebit_format_traits *traits = moebit_format_describe(a->format);
    moebit_arrange_args args;
    moebit_arrange_defaults(&args, sizeof args);
    args.layout = a->layout, args.format = a->format, args.gated = gated;
    args.epilogue_tile_m = a->layout == MOEBIT_WEIGHT_LAYOUT_TRTLLM ? a->epilogue_tile_m : 128;
    args.block_bytes = a->block_bytes;
    args.data = random_codes(new_stack(traits->dtype, EXPERTS, ROWS, DEPTH / traits->packing));
    args.bias = random_codes(new_matrix(MOEBIT_DTYPE_F32, EXPERTS, ROWS));
    if (traits->block)
        args.scale = random_codes(new_stack(traits->scale_dtype, EXPERTS,
                                            traits->block == 128 ? ROWS / 128 : ROWS,
                                            DEPTH / traits->block));

    moebit_tensor scale = arranged_scales(a, gated, args.scale);
    args.arranged_data = new_like(args.data);
    args.arranged_scale = new_like(scale);
    args.arranged_bias = new_like(args.bias);
    assert_ok(moebit_arrange(context, &args));
    int64_t piece = a->block_bytes / (int64_t)moebit_dtype_size(traits->dtype);
    assert_same("data", args.arranged_data, moved_rows(a, gated, args.data, piece));
    assert_same("scale", args.arranged_scale, scale);
    assert_same("bias", args.arranged_bias, moved_rows(a, gated, args.bias, 0));

    moebit_arrange_args back = args;
    back.inverse = true;
    back.data = new_like(args.data), back.scale = new_like(args.scale),
    back.bias = new_like(args.bias);
    assert_ok(moebit_arrange(context, &back));
    assert_same("data restored", back.data, args.data);
    assert_same("scale restored", back.scale, args.scale);
    assert_same("bias restored", back.bias, args.bias);
}

TEST(prepared_weights_follow_their_formulas_and_invert)
{
    static const arrangement arrangements[] = {
        {MOEBIT_WEIGHT_LAYOUT_GATE_UP, MOEBIT_FORMAT_NVFP4, 0, false, 0, 0},
        {MOEBIT_WEIGHT_LAYOUT_INTERLEAVED, MOEBIT_FORMAT_MXFP4, 1, false, 0, 0},
        {MOEBIT_WEIGHT_LAYOUT_TRTLLM, MOEBIT_FORMAT_NVFP4, 1, true, 128, 0},
        {MOEBIT_WEIGHT_LAYOUT_TRTLLM, MOEBIT_FORMAT_MXFP8, 1, true, 64, 0},
        {MOEBIT_WEIGHT_LAYOUT_TRTLLM, MOEBIT_FORMAT_FP8_TENSOR, 1, true, 128, 0},
        {MOEBIT_WEIGHT_LAYOUT_TRTLLM, MOEBIT_FORMAT_BF16, 1, true, 128, 128},
        {MOEBIT_WEIGHT_LAYOUT_TRTLLM, MOEBIT_FORMAT_FP8_BLOCK, 0, true, 64, 128},
        {MOEBIT_WEIGHT_LAYOUT_TRTLLM, MOEBIT_FORMAT_FP8_BLOCK, 0, true, 0, 0},
        {MOEBIT_WEIGHT_LAYOUT_CUTEDSL, MOEBIT_FORMAT_MXFP4, 64, true, 0, 0},
        {MOEBIT_WEIGHT_LAYOUT_CUTLASS, MOEBIT_FORMAT_NVFP4, 0, true, 0, 0},
        {MOEBIT_WEIGHT_LAYOUT_CUTLASS, MOEBIT_FORMAT_FP8_BLOCK, 0, true, 0, 0},
        {MOEBIT_WEIGHT_LAYOUT_MEGAMOE, MOEBIT_FORMAT_NVFP4, 16, false, 0, 0},
        {MOEBIT_WEIGHT_LAYOUT_MEGAMOE, MOEBIT_FORMAT_MXFP8, 32, false, 0, 0},
        {MOEBIT_WEIGHT_LAYOUT_MEGAMOE, MOEBIT_FORMAT_BF16, 32, false, 0, 0},
        {MOEBIT_WEIGHT_LAYOUT_MEGAMOE, MOEBIT_FORMAT_FP8_TENSOR, 8, false, 0, 0},
    };
    for (int i = 0; i < 2 * COUNT(arrangements); i++)
        check_arrangement(&arrangements[i / 2], i % 2);
}

TEST(packed_words_keep_negative_ids_and_weights_apart)
{
    moebit_pack_topk_args args;
    moebit_pack_topk_defaults(&args, sizeof args);
    moebit_tensor ids = matrix_of(MOEBIT_DTYPE_I64, 1, 4, VALUES(5, -1, 32767, 2));
    moebit_tensor weights =
        matrix_of(MOEBIT_DTYPE_F32, 1, 4, VALUES(0.5f, 0.5f, -0.0f, -0x1.03p0f));
    args.topk_ids = ids, args.topk_weights = weights;
    args.packed = new_matrix(MOEBIT_DTYPE_I32, 1, 4);
    assert_ok(moebit_pack_topk(context, &args));
    const uint32_t words[] = {0x00053f00, 0xffff3f00, 0x7fff8000, 0x0002bf82};
    assert_memory_equal(args.packed.data, words, sizeof words);

    args.inverse = true;
    args.topk_ids = new_like(ids), args.topk_weights = new_matrix(MOEBIT_DTYPE_BF16, 1, 4);
    assert_ok(moebit_pack_topk(context, &args));
    assert_same("ids", args.topk_ids, ids);
    assert_same("weights", args.topk_weights, converted(weights, MOEBIT_DTYPE_BF16));
}

TEST(routes_are_grouped_by_expert_and_padded)
{
    moebit_permute_args args;
    moebit_permute_defaults(&args, sizeof args);
    args.num_experts = 3, args.local_expert_offset = 4, args.tile_tokens_dim = 3;
    args.topk_ids = matrix_of(MOEBIT_DTYPE_I32, 4, 2, VALUES(6, 4, -1, 6, 6, 6, 7, 3));
    args.expert_offsets = new_vector(MOEBIT_DTYPE_I32, 4);
    args.row_map = new_like(args.topk_ids);
    assert_int_equal(moebit_permuted_rows(8, 3, 3), 12);
    args.row_tokens = new_vector(MOEBIT_DTYPE_I32, 12);
    assert_ok(moebit_permute(context, &args));
    assert_memory_equal(args.expert_offsets.data, ((const int32_t[]){0, 3, 3, 9}), 16);
    assert_memory_equal(args.row_map.data, ((const int32_t[]){3, 0, -1, 4, 5, 6, -1, -1}), 32);
    const int32_t tokens[] = {0, -1, -1, 0, 1, 2, 2, -1, -1, -1, -1, -1};
    assert_memory_equal(args.row_tokens.data, tokens, sizeof tokens);

    moebit_permute_rows_args move;
    moebit_permute_rows_defaults(&move, sizeof move);
    move.row_map = args.row_map;
    move.expanded = matrix_of(MOEBIT_DTYPE_BF16, 8, 1, VALUES(1, 2, 3, 4, 5, 6, 7, 8));
    move.permuted = new_matrix(MOEBIT_DTYPE_BF16, 9, 1);
    assert_ok(moebit_permute_rows(context, &move));
    assert_same("permuted", move.permuted,
                matrix_of(MOEBIT_DTYPE_BF16, 9, 1, VALUES(2, 0, 0, 1, 4, 5, 6, 0, 0)));
    move.inverse = true;
    assert_ok(moebit_permute_rows(context, &move));
    assert_same("expanded", move.expanded,
                matrix_of(MOEBIT_DTYPE_BF16, 8, 1, VALUES(1, 2, 0, 4, 5, 6, 0, 0)));
}

TEST(tile_rules_pick_the_documented_rung)
{
    assert_int_equal(moebit_tile_tokens_dim(MOEBIT_TILE_RULE_FLASHINFER, 0, 128, 8, 128), 8);
    assert_int_equal(moebit_tile_tokens_dim(MOEBIT_TILE_RULE_FLASHINFER, 400, 128, 8, 128), 32);
    assert_int_equal(moebit_tile_tokens_dim(MOEBIT_TILE_RULE_FLASHINFER, 416, 128, 8, 128), 64);
    assert_int_equal(moebit_tile_tokens_dim(MOEBIT_TILE_RULE_FLASHINFER, 8192, 128, 8, 64), 64);
    assert_int_equal(moebit_tile_tokens_dim(MOEBIT_TILE_RULE_LAUNCHER, 1, 128, 8, 256), 8);
    assert_int_equal(moebit_tile_tokens_dim(MOEBIT_TILE_RULE_LAUNCHER, 512, 128, 8, 256), 16);
    assert_int_equal(moebit_tile_tokens_dim(MOEBIT_TILE_RULE_LAUNCHER, 513, 128, 8, 256), 32);
    assert_int_equal(moebit_tile_tokens_dim(MOEBIT_TILE_RULE_LAUNCHER, 65536, 128, 8, 256), 128);
    assert_int_equal(moebit_tile_tokens_dim(MOEBIT_TILE_RULE_LAUNCHER_192, 65536, 128, 8, 256),
                     192);
    assert_int_equal(moebit_tile_tokens_dim(MOEBIT_TILE_RULE_LAUNCHER, 16, 0, 8, 256), -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(swizzles_follow_their_formulas_and_invert),
        cmocka_unit_test(prepared_weights_follow_their_formulas_and_invert),
        cmocka_unit_test(packed_words_keep_negative_ids_and_weights_apart),
        cmocka_unit_test(routes_are_grouped_by_expert_and_padded),
        cmocka_unit_test(tile_rules_pick_the_documented_rung),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
