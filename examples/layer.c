/* One NVFP4 layer through the C API: prepare the weights once, then route and run two tokens. */
#include <moebit/moebit.h>

#include <stdio.h>
#include <string.h>

enum {
    TOKENS = 2,
    EXPERTS = 4,
    TOP_K = 2,
    HIDDEN = 32,
    INTERMEDIATE = 16
};

static moebit_status prepare(moebit_context *context, moebit_weights **weights)
{
    /* A byte holds two E2M1 codes, and 16 elements share an E4M3 scale. Here all are 1. */
    uint8_t codes[EXPERTS * 2 * INTERMEDIATE * HIDDEN / 2], scales[sizeof codes / 8];
    memset(codes, 0x22, sizeof codes);
    memset(scales, 0x38, sizeof scales);
    const float intermediate_scale = 4; /* at least its largest value / 2688 */

    moebit_weights_args args;
    moebit_weights_defaults(&args, sizeof args);
    args.w13 = moebit_tensor_3d(codes, MOEBIT_DTYPE_U8, EXPERTS, 2 * INTERMEDIATE, HIDDEN / 2);
    args.w13_scale =
        moebit_tensor_3d(scales, MOEBIT_DTYPE_U8, EXPERTS, 2 * INTERMEDIATE, HIDDEN / 16);
    args.w2 = moebit_tensor_3d(codes, MOEBIT_DTYPE_U8, EXPERTS, HIDDEN, INTERMEDIATE / 2);
    args.w2_scale = moebit_tensor_3d(scales, MOEBIT_DTYPE_U8, EXPERTS, HIDDEN, INTERMEDIATE / 16);
    args.w2_input_scale = moebit_tensor_1d(&intermediate_scale, MOEBIT_DTYPE_F32, 1);
    return moebit_weights_create(context, &args, weights);
}

static moebit_status run(moebit_context *context, const moebit_weights *weights)
{
    const float logits[TOKENS][EXPERTS] = {{1, 3, 3, 2}, {2, 0, 1, 0}};
    float x[TOKENS * HIDDEN], y[TOKENS * HIDDEN];
    for (int i = 0; i < TOKENS * HIDDEN; i++)
        x[i] = 3;

    moebit_numerics numerics;
    moebit_numerics_defaults(&numerics, sizeof numerics);
    numerics.preset = MOEBIT_PRESET_HOPPER; /* the bits of an H100, on any machine */

    moebit_route_args route;
    moebit_route_defaults(&route, sizeof route);
    route.top_k = TOP_K;
    route.logits = moebit_tensor_2d(logits, MOEBIT_DTYPE_F32, TOKENS, EXPERTS);

    moebit_moe_args args;
    moebit_moe_defaults(&args, sizeof args);
    args.numerics = &numerics;
    args.weights = weights;
    args.route = &route;
    args.x = moebit_tensor_2d(x, MOEBIT_DTYPE_F32, TOKENS, HIDDEN);
    args.y = moebit_tensor_2d(y, MOEBIT_DTYPE_F32, TOKENS, HIDDEN);
    moebit_status status = moebit_moe(context, &args);

    /* Gate and up are 32 * 3, and GEMM2 adds 16 times their product. */
    if (status == MOEBIT_OK)
        printf("y[0] = %g\n", y[0]);
    return status;
}

int main(void)
{
    moebit_context *context = NULL;
    moebit_error error;
    if (moebit_context_create(NULL, &context, &error) != MOEBIT_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    moebit_weights *weights = NULL;
    bool failed = prepare(context, &weights) != MOEBIT_OK || run(context, weights) != MOEBIT_OK;
    if (failed)
        fprintf(stderr, "%s\n", moebit_last_error(context));
    moebit_weights_destroy(context, weights);
    moebit_context_destroy(context);
    return failed;
}
