/* The first-use check, with the cpu backend standing in for a GPU that is sound or is not. */
#include "common/runtime/context.h"
#include "cuda/blackwell/first_use.h"
#include "tests/support/harness.h"

#include <string.h>

#define NATIVE_FORMATS \
    MICROSCALED_FORMATS, MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_E4M3, MOEBIT_FORMAT_BF16

static moebit_backend_table sound;

static void expect_finding(moebit_first_use_check *check, moebit_format format, const char *words)
{
    char cause[MOEBIT_FIRST_USE_CAUSE_BYTES] = "";
    const moebit_status status = check(context, format, format, cause);
    context->backend = sound;
    if (status != (words ? MOEBIT_DEVICE_ERROR : MOEBIT_OK) || (words && !strstr(cause, words)))
        fail_case("%s: status %d, \"%s\"", moebit_choice_name("format", (int)format), status,
                  cause);
}

TEST(a_sound_backend_passes)
{
    sound = context->backend;
    expect_finding(moebit_check_conversion, MOEBIT_FORMAT_NVFP4, NULL);
    char cause[MOEBIT_FIRST_USE_CAUSE_BYTES];
    assert_ok(moebit_check_experts(context, MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8, cause));
    EACH_CHOICE (format, format)
        if (IS_ONE_OF(format, NATIVE_FORMATS))
            expect_finding(moebit_check_experts, format, NULL);
}

static void gemm_with_a_coarser_grid(moebit_context *on, const moebit_gemm_job *job)
{
    moebit_backend_table reference;
    moebit_ref_backend(&reference);
    moebit_gemm_job changed = *job;
    /* Enough to matter under the FP4 instruction too, whose grid is 10 bits finer. */
    changed.plan.model.grid_bits = 24;
    reference.gemm(on, &changed);
}

TEST(another_accumulation_shows_in_the_dense_sums)
{
    EACH_CHOICE (format, format) {
        if (!IS_ONE_OF(format, NATIVE_FORMATS))
            continue;
        context->backend.packed_bytes = NULL;
        context->backend.gemm = gemm_with_a_coarser_grid;
        expect_finding(moebit_check_experts, format, "dense sums: ");
    }
}

static void gemm_that_never_promotes(moebit_context *on, const moebit_gemm_job *job)
{
    moebit_gemm_job changed = *job;
    changed.plan.promoted = false;
    sound.gemm(on, &changed);
}

TEST(plain_fp8_is_tried_with_promotion_too)
{
    context->backend.gemm = gemm_that_never_promotes;
    expect_finding(moebit_check_experts, MOEBIT_FORMAT_E4M3, "promoted sums: ");
}

static void gemm_with_a_wrong_result(moebit_context *on, const moebit_gemm_job *job)
{
    sound.gemm(on, job);
    if (moebit_running(on) && job->routes == 128)
        job->d[100 * job->d_stride + 77] = 0x1p100f;
}

TEST(one_wrong_result_is_placed)
{
    context->backend.gemm = gemm_with_a_wrong_result;
    expect_finding(moebit_check_experts, MOEBIT_FORMAT_MXFP4,
                   "one-hot tokens: 1 of 16384 results differ; [100, 77] is 0x71800000, not 0x");
}

static void quantize_with_swapped_nibbles(moebit_context *on, const moebit_quantize_job *job)
{
    sound.quantize(on, job);
    for (int64_t i = 0; i < job->rows * job->out.data_stride; i++)
        job->out.data[i] = (uint8_t)(job->out.data[i] << 4 | job->out.data[i] >> 4);
}

TEST(a_wrong_conversion_shows_alone_and_in_the_layer)
{
    context->backend.quantize = quantize_with_swapped_nibbles;
    expect_finding(moebit_check_conversion, MOEBIT_FORMAT_NVFP4, "conversion to E2M1: ");
    context->backend.fused_layer = NULL;
    context->backend.quantize = quantize_with_swapped_nibbles;
    expect_finding(moebit_check_experts, MOEBIT_FORMAT_NVFP4, "a small layer: ");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sound_backend_passes),
        cmocka_unit_test(another_accumulation_shows_in_the_dense_sums),
        cmocka_unit_test(plain_fp8_is_tried_with_promotion_too),
        cmocka_unit_test(one_wrong_result_is_placed),
        cmocka_unit_test(a_wrong_conversion_shows_alone_and_in_the_layer),
    };
    return RUN_ON_CPU(tests);
}
