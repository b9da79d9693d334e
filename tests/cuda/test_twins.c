/* The Blackwell kernels on their twins, in what `moebit selftest` does not reach. */
#include "common/runtime/context.h"
#include "tests/cuda/twins.h"
#include "tests/support/layer.h"
#include "tests/support/skip.h"

#include <cuda_runtime_api.h>
#include <limits.h>
#include <string.h>

static const format_pair native_pairs[] = {
    {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, false},
    {MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8, false},
    {MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP4, false},
    {MOEBIT_FORMAT_MXFP8, MOEBIT_FORMAT_MXFP8, false},
    {MOEBIT_FORMAT_FP8_TENSOR, MOEBIT_FORMAT_FP8_TENSOR, false},
    {MOEBIT_FORMAT_FP8_TOKEN, MOEBIT_FORMAT_FP8_TOKEN, false},
    {MOEBIT_FORMAT_BF16, MOEBIT_FORMAT_BF16, false},
};

static const format_pair block_fp8 = {MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_FP8_BLOCK, false};

static moebit_isa isa;
static moebit_context *cpu;

/* Each test has a context of its own, to which every kernel is new. */
static int open_twins(void **state)
{
    (void)state;
    context = new_context(MOEBIT_BACKEND_CUDA, isa, 0);
    return 0;
}

static size_t bytes_of(moebit_tensor tensor)
{
    return (size_t)(rows_of(tensor) * cols_of(tensor)) * moebit_dtype_size(tensor.dtype);
}

static layer on_cpu(format_pair pair, int64_t tokens, const char *numerics)
{
    layer l = with_tokens(new_layer(pair, MOEBIT_ACTIVATION_SILU), tokens);
    l.moe.numerics = numerics_of(numerics);
    l.moe.y = new_like(l.moe.x);
    moebit_context *twins = context;
    context = cpu;
    run_in_place(&l);
    context = twins;
    describe("%s, %s", moebit_choice_name("format", (int)pair.weights), numerics);
    return l;
}

typedef struct device_layer {
    moebit_weights *weights;
    moebit_moe_args moe;
} device_layer;

static void upload(moebit_tensor *tensor)
{
    const void *host = tensor->data;
    assert_ok(moebit_alloc(context, bytes_of(*tensor), &tensor->data));
    assert_ok(moebit_copy(context, tensor->data, host, bytes_of(*tensor)));
}

static device_layer to_device(const layer *l)
{
    device_layer on = {NULL, l->moe};
    assert_ok(moebit_weights_create(context, &l->weights, &on.weights));
    on.moe.weights = on.weights;
    on.moe.y = new_like(l->moe.y);
    upload(&on.moe.x);
    upload(&on.moe.topk_ids);
    upload(&on.moe.topk_weights);
    upload(&on.moe.y);
    return on;
}

/* Frees the device's side as well. */
static void assert_same_y(device_layer on, const layer *want)
{
    const moebit_tensor y = new_like(want->moe.y);
    assert_ok(moebit_copy(context, y.data, on.moe.y.data, bytes_of(y)));
    assert_same("y", y, want->moe.y);
    moebit_free(context, on.moe.x.data);
    moebit_free(context, on.moe.topk_ids.data);
    moebit_free(context, on.moe.topk_weights.data);
    moebit_free(context, on.moe.y.data);
    moebit_weights_destroy(context, on.weights);
}

static void assert_as_on_cpu(format_pair pair, int64_t tokens, const char *numerics)
{
    const layer want = on_cpu(pair, tokens, numerics);
    const device_layer on = to_device(&want);
    assert_ok(moebit_moe(context, &on.moe));
    assert_same_y(on, &want);
}

/* So every ring goes round. */
TEST(two_blocks_take_many_tiles)
{
    shrink_gpu(context, 2, INT_MAX);
    for (int i = 0; i < COUNT(native_pairs); i++)
        assert_as_on_cpu(native_pairs[i], 300, "blackwell");
}

TEST(block_fp8_is_promoted_in_each_order)
{
    shrink_gpu(context, 2, INT_MAX);
    assert_as_on_cpu(block_fp8, 300, "blackwell");
    assert_as_on_cpu(block_fp8, 9, "blackwell scale_order=input_first");
    assert_as_on_cpu(block_fp8, 9, "blackwell scale_order=weight_first");
    assert_as_on_cpu(block_fp8, 5, "hopper");
    assert_as_on_cpu(block_fp8, 5, "exact");
}

TEST(fp8_is_promoted_whichever_side_has_scales)
{
    const moebit_format tensor = MOEBIT_FORMAT_FP8_TENSOR, block = MOEBIT_FORMAT_FP8_BLOCK;
    assert_as_on_cpu((format_pair){tensor, tensor, false}, 70, "blackwell promotion=128");
    assert_as_on_cpu((format_pair){tensor, block, false}, 9, "blackwell");
    assert_as_on_cpu((format_pair){block, tensor, false}, 9, "blackwell");
}

TEST(mxfp4_on_the_8_bit_instruction_is_not_taken_for_the_4_bit_one)
{
    assert_as_on_cpu(native_pairs[2], 5, "blackwell instruction=mxf8f6f4");
}

TEST(too_little_shared_memory_is_unsupported)
{
    const layer l = new_layer(native_pairs[0], MOEBIT_ACTIVATION_SILU);
    moebit_weights *weights = NULL;
    shrink_gpu(context, 2, 64 << 10);
    expect_status(moebit_weights_create(context, &l.weights, &weights), MOEBIT_UNSUPPORTED,
                  "shared memory, and this GPU has 65536", __FILE__, __LINE__);
}

TEST(the_weights_keep_their_size_and_take_other_numerics)
{
    for (int i = 0; i < COUNT(native_pairs); i++) {
        assert_as_on_cpu(native_pairs[i], 5, "hopper");
        assert_as_on_cpu(native_pairs[i], 5, "exact");
        assert_true(took_exact_emulation(context));
        assert_as_on_cpu(native_pairs[i], 5, "trtllm");

        layer l = new_layer(native_pairs[i], MOEBIT_ACTIVATION_SILU);
        l.weights.w13_bias = l.weights.w2_bias = ABSENT;
        moebit_weights *weights = NULL;
        assert_ok(moebit_weights_create(context, &l.weights, &weights));
        const size_t given = bytes_of(l.weights.w13) + bytes_of(l.weights.w13_scale) +
                             bytes_of(l.weights.w2) + bytes_of(l.weights.w2_scale);
        assert_in_range(moebit_weights_bytes(weights), given, given + 16384);
        moebit_weights_destroy(context, weights);
    }
}

TEST(the_layer_replays_from_a_graph)
{
    cudaStream_t stream = NULL;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t replay = NULL;
    assert_int_equal(cudaStreamCreate(&stream), cudaSuccess);
    assert_ok(moebit_context_set_stream(context, stream));
    const layer want = on_cpu(native_pairs[0], 9, "blackwell");
    const device_layer on = to_device(&want);
    assert_ok(moebit_moe_reserve(context, &on.moe));
    assert_int_equal(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
    assert_ok(moebit_moe(context, &on.moe));
    assert_int_equal(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    assert_int_equal(cudaGraphInstantiate(&replay, graph, 0), cudaSuccess);
    for (int i = 0; i < 3; i++)
        assert_int_equal(cudaGraphLaunch(replay, stream), cudaSuccess);
    assert_same_y(on, &want);
    assert_ok(moebit_context_set_stream(context, NULL));
    assert_int_equal(cudaGraphExecDestroy(replay), cudaSuccess);
    assert_int_equal(cudaGraphDestroy(graph), cudaSuccess);
    assert_int_equal(cudaStreamDestroy(stream), cudaSuccess);
}

static void expect_refusal(format_pair pair, twin_fault fault, const char *words)
{
    const layer l = new_layer(pair, MOEBIT_ACTIVATION_SILU);
    moebit_weights *weights = NULL;
    plant_in_twins(context, fault);
    expect_status(moebit_weights_create(context, &l.weights, &weights), MOEBIT_DEVICE_ERROR, words,
                  __FILE__, __LINE__);
    print_message("%s\n", moebit_last_error(context));
    assert_non_null(strstr(moebit_last_error(context), "--isa c"));
    assert_non_null(strstr(moebit_last_error(context), "`moebit probe`"));
    assert_null(weights);
}

TEST(first_use_finds_hardware_unlike_the_kernels_idea_of_it)
{
    for (int i = 0; i < COUNT(native_pairs); i++) {
        if (moebit_format_block(native_pairs[i].weights) != 0)
            expect_refusal(native_pairs[i], TWINS_REVERSE_SCALES, "one-hot weights: ");
        expect_refusal(native_pairs[i], TWINS_SUM_COARSELY, "dense sums: ");
    }
    expect_refusal(block_fp8, TWINS_SUM_COARSELY, "dense sums: ");
    if (isa == MOEBIT_ISA_SM100_TWINS)
        expect_refusal(native_pairs[0], TWINS_LOSE_COMMITS, "did not arrive within its time limit");
    plant_in_twins(context, TWINS_SOUND);
    assert_as_on_cpu(native_pairs[0], 5, "blackwell");
}

TEST(one_result_of_ex2_unlike_the_model_keeps_the_instructions_out)
{
    assert_null(strstr(compare_approximations(context), "ex2"));
    assert_non_null(context->backend.fused_layer);
    plant_in_twins(context, TWINS_OTHER_EX2);
    assert_non_null(strstr(compare_approximations(context), "ex2 and rcp in software"));
    assert_null(context->backend.fused_layer);
    for (int i = 0; i < COUNT(native_pairs); i++)
        assert_as_on_cpu(native_pairs[i], 5, "blackwell");
}

TEST(the_sign_of_a_scale_does_not_reach_the_instructions)
{
    layer l = on_cpu(native_pairs[0], 5, "blackwell");
    for (size_t i = 0; i < bytes_of(l.weights.w2_scale); i++)
        ((uint8_t *)l.weights.w2_scale.data)[i] |= 0x80;
    plant_in_twins(context, TWINS_MIND_SIGNS_OF_SCALES);
    const device_layer on = to_device(&l);
    assert_ok(moebit_moe(context, &on.moe));
    assert_same_y(on, &l);
}

/* Arithmetic that is changed after the first use reaches the result. */
TEST(each_layer_runs_on_the_native_kernels)
{
    for (int i = 0; i < COUNT(native_pairs); i++) {
        const layer want = on_cpu(native_pairs[i], 5, "blackwell");
        const device_layer on = to_device(&want);
        const moebit_tensor y = new_like(want.moe.y);
        plant_in_twins(context, TWINS_NEGATE_SUMS);
        assert_ok(moebit_moe(context, &on.moe));
        assert_ok(moebit_copy(context, y.data, on.moe.y.data, bytes_of(y)));
        assert_memory_not_equal(y.data, want.moe.y.data, bytes_of(y));
        plant_in_twins(context, TWINS_SOUND);
        assert_ok(moebit_moe(context, &on.moe));
        assert_same_y(on, &want);
    }
}

TEST(a_later_fault_is_reported_once)
{
    if (isa != MOEBIT_ISA_SM100_TWINS)
        return;
    const layer want = on_cpu(native_pairs[1], 5, "blackwell");
    const device_layer on = to_device(&want);
    plant_in_twins(context, TWINS_LOSE_COMMITS);
    assert_ok(moebit_moe(context, &on.moe));
    expect_status(moebit_synchronize(context), MOEBIT_DEVICE_ERROR, "time limit", __FILE__,
                  __LINE__);
    plant_in_twins(context, TWINS_SOUND);
    assert_ok(moebit_moe(context, &on.moe));
    assert_same_y(on, &want);
}

/* Those of sm_100 need a data-centre GPU's shared memory. */
static bool gpu_runs_all_twins(void)
{
    int major = 0;
    return cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) == cudaSuccess &&
           major >= 9 && major < 12;
}

#define ON_TWINS(test) cmocka_unit_test_setup_teardown(test, open_twins, close_backend)

int main(void)
{
    if (!gpu_runs_all_twins())
        return status_without_gpu();
    const struct CMUnitTest tests[] = {
        ON_TWINS(two_blocks_take_many_tiles),
        ON_TWINS(block_fp8_is_promoted_in_each_order),
        ON_TWINS(fp8_is_promoted_whichever_side_has_scales),
        ON_TWINS(mxfp4_on_the_8_bit_instruction_is_not_taken_for_the_4_bit_one),
        ON_TWINS(too_little_shared_memory_is_unsupported),
        ON_TWINS(the_weights_keep_their_size_and_take_other_numerics),
        ON_TWINS(the_layer_replays_from_a_graph),
        ON_TWINS(first_use_finds_hardware_unlike_the_kernels_idea_of_it),
        ON_TWINS(one_result_of_ex2_unlike_the_model_keeps_the_instructions_out),
        ON_TWINS(the_sign_of_a_scale_does_not_reach_the_instructions),
        ON_TWINS(each_layer_runs_on_the_native_kernels),
        ON_TWINS(a_later_fault_is_reported_once),
    };
    cpu = new_context(MOEBIT_BACKEND_CPU, MOEBIT_ISA_AUTO, 1);
    int failures = 0;
    for (int i = 0; i < 2; i++) {
        isa = i ? MOEBIT_ISA_SM120_TWINS : MOEBIT_ISA_SM100_TWINS;
        failures +=
            cmocka_run_group_tests_name(moebit_choice_name("isa", (int)isa), tests, NULL, NULL);
    }
    moebit_context_destroy(cpu);
    return failures != 0;
}
