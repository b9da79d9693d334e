/* Cases that are split over ranks. The mutation suite has more of their faults. */
#include "tests/judge/kernel.h"
#include "tests/judge/verdicts.h"
#include "validate/case/elements.h"

static void multiply(moebit_file *file, const char *name, float factor)
{
    moebit_tensor tensor = view_of(file, name);
    float *values = floats(moebit_count_elements(&tensor));
    for (int64_t i = 0; i < moebit_count_elements(&tensor); i++)
        values[i] = factor * (float)moebit_element_value(&tensor, i);
    tensor.data = values;
    tensor.dtype = MOEBIT_DTYPE_F32;
    copy_tensor(file, name, tensor);
}

TEST(every_scheme_has_its_numerics_named_and_its_faults_found)
{
    static const char *const schemes[] = {
        "parallel=ep ranks=3", "parallel=tep ranks=4 rank_input_scales=1",
        "parallel=tp ranks=4 tp_size=2 scale_layout=128x4", "parallel=sp ranks=2 fp8_combine=1",
        "parallel=ep_per_route ranks=8"};
    for (int i = 0; i < COUNT(schemes); i++) {
        moebit_file *file = with_keys(small_layer(schemes[i]), "gate_type=bf16");
        assert_judged(without(results_of(file, false, false), "gate_type"),
                      MOEBIT_VERDICT_IDENTICAL, "gate_type=bf16");
        file = results_of(with_keys(file, "activation=gelu"), false, false);
        assert_judged(with_keys(file, "activation=silu"), MOEBIT_VERDICT_WRONG, "out.y");
        assert_cause("A4", false);
    }
}

TEST(a_bias_on_every_slice_is_found_even_if_the_case_names_no_ranks)
{
    moebit_file *file = small_layer("parallel=tp ranks=4 activation=swiglu_oai");
    multiply(file, "w2_bias", 4);
    file = results_of(file, false, false);
    multiply(file, "w2_bias", 0.25f);
    assert_judged(file, MOEBIT_VERDICT_WRONG, "out.y");
    assert_cause("D2", false);
    assert_judged(without(without(file, "parallel"), "ranks"), MOEBIT_VERDICT_WRONG, "out.y");
    assert_holds(last->causes[0]->description, "bias is added on 4 ranks");
}

TEST(a_bias_that_no_rank_weights_is_found)
{
    moebit_file *file = small_layer("parallel=ep ranks=2 activation=swiglu_oai");
    run_kernel(file, &(style){0}, "D3");
    assert_judged(file, MOEBIT_VERDICT_WRONG, "out.y");
    assert_cause("D3", false);
}

TEST(a_norm_before_a_fused_all_reduce_is_found)
{
    static const char map[] = "expanded_idx_to_permuted_idx";
    moebit_file *file = generated("finalize", "variant=trtllm_allreduce", "128,16,8,2", 6);
    const kernel k = {.file = file};
    float *sum = floats(6 * 128);
    for (int rank = 0; rank < 2; rank++) {
        kernel part = {.file = generated("finalize", "variant=trtllm_allreduce", "128,16,8,2", 6)};
        memset((int32_t *)editable(part.file, map).data + !rank * 12, 0xff, 12 * sizeof(int32_t));
        multiply(part.file, "residual", (float)!rank);
        part.file = results_of(part.file, false, true);
        const float *norm = input(&part, "out.norm");
        for (int i = 0; i < 6 * 128; i++)
            sum[i] += norm[i];
    }
    store(&k, "out.norm", sum, 6, 128, MOEBIT_DTYPE_BF16);
    assert_judged(file, MOEBIT_VERDICT_WRONG, "out.norm");
    assert_cause("N4", false);
}

TEST(atomics_are_a_fault_only_where_the_bits_are_demanded)
{
    moebit_file *file = generated("moe", "parallel=tep ranks=2", "256,64,8,4", 16);
    run_kernel(file, &(style){.bf16_gemm2 = true, .atomic = true}, NULL);
    assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "nearest");
    assert_int_equal(judged_with(file, true)->verdict, MOEBIT_VERDICT_WRONG);
    assert_cause("D4", false);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_scheme_has_its_numerics_named_and_its_faults_found),
        cmocka_unit_test(a_bias_on_every_slice_is_found_even_if_the_case_names_no_ranks),
        cmocka_unit_test(a_bias_that_no_rank_weights_is_found),
        cmocka_unit_test(a_norm_before_a_fused_all_reduce_is_found),
        cmocka_unit_test(atomics_are_a_fault_only_where_the_bits_are_demanded),
    };
    int failures = RUN_WITH_FILES_ON_CPU(tests);
    moebit_judgement_destroy(last);
    return failures;
}
