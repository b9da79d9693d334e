#include "common/options/mma_models.h"
#include "common/options/presets.h"

/* Products in a step and in a term, grid bits, result bits, least exponent. */
const moebit_mma_model moebit_ampere_16_bit = {8, 1, 24, 23, -132};
const moebit_mma_model moebit_hopper_16_bit = {16, 1, 25, 23, -133};
const moebit_mma_model moebit_ada_8_bit = {16, 1, 13, 13, -132};
const moebit_mma_model moebit_hopper_8_bit = {32, 1, 13, 13, -133};
const moebit_mma_model moebit_blackwell_8_bit = {32, 1, 25, 23, -133};
static const moebit_mma_model lowered_8_bit = {32, 1, 25, 23, -133}; /* two 16-bit steps */
const moebit_mma_model moebit_blackwell_4_bit = {64, MOEBIT_FP4_GROUP, 35, 23, -139};

#define ROW(value, name, ...)                                 \
    case MOEBIT_ACCUMULATE_##value: {                         \
        static const moebit_architecture row = {__VA_ARGS__}; \
        return &row;                                          \
    }

const moebit_architecture *moebit_architecture_of(moebit_accumulate accumulate)
{
    switch (accumulate) {
        MOEBIT_ARCHITECTURES(ROW)
    }
    return NULL;
}

bool moebit_plan_uses(const moebit_dot_plan *plan, moebit_reading reading,
                      const moebit_mma_model *model)
{
    return plan->reading == reading && memcmp(&plan->model, model, sizeof *model) == 0;
}

static void choose_instruction(moebit_dot_plan *plan, moebit_instruction instruction,
                               moebit_format a, moebit_format b)
{
    const moebit_architecture *cores = moebit_architecture_of(plan->accumulate);
    const bool both_fp8 = moebit_is_plain_fp8(a) && moebit_is_plain_fp8(b);
    const bool both_mx = moebit_is_mx(a) && moebit_is_mx(b);
    const bool on_8_bit = both_mx && instruction == MOEBIT_INSTRUCTION_MXF8F6F4;
    if (both_fp8 && cores->lowers_mma_sync && instruction == MOEBIT_INSTRUCTION_MMA_SYNC) {
        plan->model = lowered_8_bit;
        plan->reading = MOEBIT_READ_AS_FP16;
    } else if (cores->four_bit && a == b && moebit_is_fp4(a) && !on_8_bit) {
        plan->model = *cores->four_bit;
        plan->reading = MOEBIT_READ_GROUPED;
    } else if (cores->eight_bit && (both_fp8 || (both_mx && cores->four_bit))) {
        plan->model = *cores->eight_bit;
    } else {
        plan->model = *cores->sixteen_bit;
        if (a != MOEBIT_FORMAT_FP16 || b != MOEBIT_FORMAT_FP16)
            plan->reading = MOEBIT_READ_AS_BF16;
    }
}

static int32_t tile_depth(moebit_tile_k tile)
{
    switch (tile) {
    case MOEBIT_TILE_K_256:
        return 256;
    case MOEBIT_TILE_K_512:
        return 512;
    case MOEBIT_TILE_K_128:
        break;
    }
    return MOEBIT_DOT_INTERVAL;
}

moebit_dot_plan moebit_plan_dot(const moebit_numerics *numerics, moebit_format a, moebit_format b,
                                int64_t depth)
{
    const bool has_fp32 = a == MOEBIT_FORMAT_FP32 || b == MOEBIT_FORMAT_FP32;
    const bool promotes = moebit_is_plain_fp8(a) && moebit_is_plain_fp8(b) &&
                          moebit_choose_promotion(numerics) == MOEBIT_PROMOTION_128;
    const bool scaled = a == MOEBIT_FORMAT_FP8_BLOCK || b == MOEBIT_FORMAT_FP8_BLOCK;
    moebit_dot_plan plan = {
        .accumulate = has_fp32 ? MOEBIT_ACCUMULATE_EXACT : numerics->accumulate,
        .reading = MOEBIT_READ_NATIVE,
        .promoted = promotes || scaled,
        .scale_order =
            scaled ? moebit_choose_block_scale_order(numerics) : MOEBIT_SCALE_ORDER_TOGETHER,
        .depth = depth,

    };
    if (plan.accumulate != MOEBIT_ACCUMULATE_EXACT)
        choose_instruction(&plan, numerics->instruction, a, b);
    int32_t tile = tile_depth(numerics->tile_k);
    if (numerics->instruction == MOEBIT_INSTRUCTION_K96 && a == MOEBIT_FORMAT_NVFP4 &&
        plan.reading == MOEBIT_READ_GROUPED) {
        plan.model.products = MOEBIT_LONG_STEP;
        plan.tile = tile = (int32_t)moebit_most(tile, 256); /* the least that holds two */
    }
    plan.slice = moebit_round_up(moebit_ceil_div(moebit_most(depth, 1), numerics->split_k), tile);
    return plan;
}
