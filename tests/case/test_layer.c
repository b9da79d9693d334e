/* Forms of a moe case that must give the same bits. */
#include "tests/case/cases.h"
#include "validate/case/elements.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static moebit_tensor y_of(const moebit_file *file, bool results_only)
{
    return view_of(results_of(file, false, results_only), "out.y");
}

static moebit_file *layer(const char *keys, int64_t tokens)
{
    return generated("moe", keys, "128,64,8,2", tokens);
}

static void move_output(moebit_file *to, const moebit_file *from, const char *name)
{
    char output[64];
    snprintf(output, sizeof output, "out.%s", name);
    copy_tensor(to, name, view_of(from, output));
}

TEST(intermediates_feed_the_later_stages)
{
    static const char *const stages[][3] = {
        {"", "x", "x_scale"},
        {"first_stage=activation", "gemm1"},
        {"first_stage=requantize", "activation"},
        {"first_stage=gemm2", "h", "h_scale"},
        {"first_stage=finalize", "gemm2"},
    };
    moebit_file *whole = results_of(layer("", 5), true, false);
    for (int i = 0; i < COUNT(stages); i++) {
        moebit_file *rest = with_keys(layer("", 5), stages[i][0]);
        moebit_file_remove(rest, "x");
        for (int j = 1; j < 3 && stages[i][j]; j++)
            move_output(rest, whole, stages[i][j]);
        assert_true(same_bytes(y_of(rest, false), view_of(whole, "out.y")));
    }
}

TEST(the_unfinalized_triple_feeds_finalize)
{
    moebit_file *triple = results_of(layer("last_stage=gemm2 tile_tokens_dim=8", 5), false, true);
    moebit_file *sum = NULL;
    assert_done(moebit_case_create("finalize", NULL, &sum, &error));
    with_keys(kept(sum), "variant=trtllm");
    copy_tensor(sum, "gemm2_permuted", view_of(triple, "out.gemm2"));
    copy_tensor(sum, "expert_weights", view_of(triple, "out.topk_weights"));
    move_output(sum, triple, "expanded_idx_to_permuted_idx");
    assert_true(same_bytes(y_of(sum, false), y_of(layer("", 5), false)));
}

static moebit_file *rearranged(const moebit_file *plain, const char *kind, const char *keys)
{
    static const char *const names[] = {"w13", "w13_scale", "w2", "w2_scale"};
    moebit_file *file = NULL;
    assert_done(moebit_case_create("layout", kind, &file, &error));
    for (int i = 0; i < COUNT(names); i++)
        copy_tensor(file, names[i], view_of(plain, names[i]));
    moebit_file *results = results_of(with_keys(kept(file), keys), false, true);
    moebit_file *moved = layer("", 5);
    for (int i = 0; i < COUNT(names); i++)
        move_output(moved, results, names[i]);
    return moved;
}

TEST(prepared_weights_give_the_bits_of_plain_ones)
{
    static const char *const layouts[] = {"interleaved", "trtllm", "cutedsl", "cutlass", "megamoe"};
    moebit_file *plain = layer("", 5);
    for (int i = 0; i < COUNT(layouts); i++) {
        char keys[96];
        snprintf(keys, sizeof keys, "format=nvfp4 gated=1 weight_layout=%s", layouts[i]);
        moebit_file *moved = rearranged(plain, "weights", keys);
        assert_false(same_bytes(y_of(moved, false), y_of(plain, false)));
        assert_done(
            moebit_case_set(moved, i % 2 ? "weight_layout" : "w13_layout", layouts[i], &error));
        assert_true(same_bytes(y_of(moved, false), y_of(plain, false)));
    }
    moebit_file *swizzled = layer("scale_layout=128x4", 5);
    assert_false(same_bytes(view_of(swizzled, "w13_scale"), view_of(plain, "w13_scale")));
    assert_true(same_bytes(y_of(swizzled, false), y_of(plain, false)));
}

TEST(a_norm_after_the_layer_is_that_of_its_sum)
{
    moebit_file *fused =
        results_of(layer("norm_variant=single_rounding eps=1e-5", 5), false, false);
    moebit_file *norm = generated("norm", "eps=1e-5", "128,64,8,2", 5);
    copy_tensor(norm, "x", view_of(fused, "out.y"));
    copy_tensor(norm, "weight", view_of(fused, "norm_weight"));
    assert_true(same_bytes(y_of(norm, false), view_of(fused, "out.norm")));
}

static int64_t unused_expert(const moebit_file *file)
{
    moebit_tensor ids = view_of(results_of(file, true, false), "out.topk_ids");
    int64_t expert = 0;
    while (moebit_element_value(&ids, 0) == (double)expert ||
           moebit_element_value(&ids, 1) == (double)expert)
        expert++;
    return expert;
}

TEST(an_unused_expert_still_sets_the_widest_input_scale)
{
    static const char *const terms[] = {"input_scales=max",
                                        "input_scales=max scale_terms=compressed_tensors"};
    for (int i = 0; i < COUNT(terms); i++) {
        moebit_file *file = layer(terms[i], 1);
        moebit_tensor before = y_of(file, false);
        int64_t expert = unused_expert(file);
        ((float *)editable(file, "w13_input_scale").data)[2 * expert + 1] *= i ? 0.3f : 3.3f;
        ((float *)editable(file, "w2_input_scale").data)[expert] *= i ? 0.7f : 1.7f;
        assert_false(same_bytes(y_of(file, false), before));
        assert_true(same_bytes(y_of(file, true), y_of(file, false)));
    }
}

/* Reading the unused expert's matrix would be a segmentation fault. */
TEST(results_only_reads_no_unused_expert)
{
    moebit_file *file = generated("moe", "", "1024,128,4,2", 1);
    moebit_tensor expected = y_of(file, false), w13 = view_of(file, "w13");
    size_t bytes = moebit_count_bytes(&w13), each = bytes / (size_t)w13.shape[0];
    char *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(pages != MAP_FAILED);
    w13.data = memcpy(pages, w13.data, bytes);
    assert_int_equal(mprotect(pages + (size_t)unused_expert(file) * each, each, PROT_NONE), 0);
    assert_done(moebit_file_borrow(file, "w13", &w13, &error));
    assert_true(same_bytes(y_of(file, true), expected));
    munmap(pages, bytes);
}

TEST(replicas_and_shards_change_no_bit_on_one_rank)
{
    const char *plain = "num_shared_experts=1 input_scales=per_expert";
    moebit_tensor expected = y_of(layer(plain, 9), false);
    moebit_file *file = with_keys(layer(plain, 9), "num_redundant_experts=4 shards=2");
    assert_true(same_bytes(y_of(file, true), expected));

    moebit_file *policy = results_of(
        generated("balance", "kind=rebalance num_redundant_experts=4 ranks=4", "128,64,8,2", 3),
        false, true);
    move_output(file, policy, "physical_to_logical");
    assert_true(same_bytes(y_of(file, false), expected));
    move_output(file, policy, "logical_to_physical");
    move_output(file, policy, "replica_count");
    moebit_file *stages = results_of(file, true, false);
    assert_true(same_bytes(view_of(stages, "out.y"), expected));
    assert_false(same_bytes(view_of(stages, "out.topk_ids"),
                            view_of(results_of(layer(plain, 9), true, false), "out.topk_ids")));

    moebit_file *result = NULL;
    assert_refused(
        moebit_case_run(context, with_keys(file, "num_redundant_experts=3"), NULL, &result, &error),
        "placement");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(intermediates_feed_the_later_stages),
        cmocka_unit_test(the_unfinalized_triple_feeds_finalize),
        cmocka_unit_test(prepared_weights_give_the_bits_of_plain_ones),
        cmocka_unit_test(a_norm_after_the_layer_is_that_of_its_sum),
        cmocka_unit_test(an_unused_expert_still_sets_the_widest_input_scale),
        cmocka_unit_test(results_only_reads_no_unused_expert),
        cmocka_unit_test(replicas_and_shards_change_no_bit_on_one_rank),
    };
    return RUN_WITH_FILES(tests);
}
