/* What prepared weights and the workspace take, at the sizes of real models. */
#include "common/runtime/context.h"
#include "tests/limits/backend.h"
#include "tests/support/tensors.h"

enum {
    EXPERTS = 1,
    TOP_K = 8,
    CHUNKS = 100,
};

typedef struct model {
    const char *name;
    int64_t hidden, intermediate;
    moebit_format format, act_format;
} model;

static const model models[] = {
    {"qwen3-30b", 2048, 768, MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4},
    {"qwen3-30b fp8_block", 2048, 768, MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_FP8_BLOCK},
    {"deepseek-ep8", 7168, 2048, MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4},
    {"gpt-oss-20b", 2880, 2880, MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_BF16},
};

static moebit_tensor zeros(moebit_dtype dtype, int64_t rows, int64_t cols, size_t *total)
{
    const size_t bytes = (size_t)(EXPERTS * rows * cols) * moebit_dtype_size(dtype);
    *total += bytes;
    return moebit_tensor_3d(scratch(bytes), dtype, EXPERTS, rows, cols);
}

static moebit_weights *prepared(const model *m, size_t *packed)
{
    describe("%s", m->name);
    const moebit_format_traits *traits = moebit_format_describe(m->format);
    const int64_t tall = m->format == MOEBIT_FORMAT_FP8_BLOCK ? traits->block : 1;
    const int64_t h = m->hidden, i = m->intermediate;
    moebit_weights_args args;
    moebit_weights_defaults(&args, sizeof args);
    args.format = m->format, args.act_format = m->act_format;
    args.w13 = zeros(traits->dtype, 2 * i, h / traits->packing, packed);
    args.w13_scale = zeros(traits->scale_dtype, 2 * i / tall, h / traits->block, packed);
    args.w2 = zeros(traits->dtype, h, i / traits->packing, packed);
    args.w2_scale = zeros(traits->scale_dtype, h / tall, i / traits->block, packed);
    moebit_weights *weights = NULL;
    assert_ok(moebit_weights_create(context, &args, &weights));
    return weights;
}

/* A reserve touches no tensor, so they need no memory. */
static size_t workspace(const model *m, const moebit_weights *weights, int64_t tokens)
{
    const moebit_context_config *config = moebit_context_settings(context);
    moebit_context *fresh = new_context(config->backend, config->isa, 1);
    _Alignas(MOEBIT_ALIGNMENT) static char nothing;
    moebit_moe_args args;
    moebit_moe_defaults(&args, sizeof args);
    args.numerics = new_numerics(moebit_context_native_preset(context));
    args.weights = weights;
    args.x = args.y = moebit_tensor_2d(&nothing, MOEBIT_DTYPE_BF16, tokens, m->hidden);
    args.topk_packed = moebit_tensor_2d(&nothing, MOEBIT_DTYPE_I32, tokens, TOP_K);
    assert_int_equal(moebit_moe_reserve(fresh, &args), MOEBIT_OK);
    const size_t bytes = moebit_context_workspace_bytes(fresh);
    moebit_context_destroy(fresh);
    return bytes;
}

TEST(weights_stay_packed_and_the_workspace_grows_only_up_to_a_chunk)
{
    const int64_t chunk = context->backend.chunk_tokens;
    for (const model *m = models; m < models + COUNT(models); m++) {
        size_t packed = 0, bytes[4];
        moebit_weights *weights = prepared(m, &packed);
        const double growth = (double)moebit_weights_bytes(weights) / (double)packed;
        for (int i = 0; i < COUNT(bytes); i++)
            bytes[i] = workspace(m, weights, chunk << i >> 3);
        const size_t beyond = workspace(m, weights, CHUNKS * chunk + 1);
        moebit_weights_destroy(context, weights);
        print_message("%s: weights %.3f of packed; workspace %zu, %zu, %zu, %zu KiB for 1/8, 1/4, "
                      "1/2 and all of %lld tokens\n",
                      m->name, growth, bytes[0] >> 10, bytes[1] >> 10, bytes[2] >> 10,
                      bytes[3] >> 10, (long long)chunk);
        assert_true(growth <= 1.1);
        assert_int_equal(beyond, bytes[3]);
        for (int i = 1; i < COUNT(bytes); i++)
            assert_in_range(bytes[i], bytes[i - 1] + 1, 2 * bytes[i - 1] + bytes[i - 1] / 100);
    }
}

int main(int count, char **words)
{
    if (count < 2)
        return 2;
    open_named_backend(words[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_stay_packed_and_the_workspace_grows_only_up_to_a_chunk),
    };
    return cmocka_run_group_tests(tests, NULL, close_backend);
}
