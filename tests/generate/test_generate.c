/* Generated inputs. */
#include "tests/case/cases.h"
#include "validate/case/elements.h"
#include "validate/case/registry.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static double root_mean_square(moebit_tensor tensor)
{
    double sum = 0;
    for (int64_t i = 0; i < moebit_count_elements(&tensor); i++)
        sum += pow(moebit_element_value(&tensor, i), 2);
    return sqrt(sum / (double)moebit_count_elements(&tensor));
}

/* What a key needs beside it to have any effect. */
static const char *partner_of(const moebit_operation *op, const char *key)
{
    if (strcmp(key, "scoring") == 0)
        return " routing_method=grouped_topk";
    if (strcmp(key, "scale_layout") == 0 && strcmp(op->name, "norm") == 0)
        return " format=nvfp4";
    if (strcmp(key, "residual_rounding") == 0 && strcmp(op->name, "moe") == 0)
        return " norm_variant=single_rounding";
    return strcmp(key, "parallel") == 0 ? " ranks=2" : "";
}

/* A generated case runs whichever single choice the user makes. */
TEST(every_choice_gives_a_case_that_runs)
{
    for (const moebit_operation *const *op = moebit_operations; *op; op++) {
        moebit_fields fields;
        moebit_list_fields(*op, &fields);
        for (const moebit_field *key = fields.at; key < fields.at + fields.count; key++) {
            uint32_t values = key->type == MOEBIT_FIELD_CHOICE ? moebit_field_values(key) : 0;
            for (int value = 0; value < 32; value++) {
                if (!(values & MOEBIT_BIT(value)))
                    continue;
                char keys[128];
                snprintf(keys, sizeof keys, "%s%s %s=%s%s", (*op)->kind ? "kind=" : "",
                         (*op)->kind ? (*op)->kind : "", key->name,
                         moebit_choice_name(key->enumeration, value), partner_of(*op, key->name));
                describe("%s %s", (*op)->name, keys);
                moebit_file *file = generated((*op)->name, keys, "128,128,2,2", 1);
                assert_int_equal(report_on(results_of(file, true, false)).verdict,
                                 MOEBIT_VERDICT_IDENTICAL);
            }
        }
    }
}

TEST(a_layer_keeps_its_values_near_one_in_every_format_and_terms)
{
    static const char *const cases[] = {
        "format=nvfp4",        "format=mxfp4",
        "format=mxfp8",        "format=fp8_tensor",
        "format=fp8_block",    "format=bf16",
        "per_token_scale=1",   "scale_terms=compressed_tensors",
        "scale_terms=cutlass", "weight_layout=trtllm",
    };
    for (int i = 0; i < COUNT(cases); i++) {
        describe("%s", cases[i]);
        moebit_file *run = results_of(generated("moe", cases[i], "256,128,4,2", 8), true, true);
        /* silu(g) * u has the deviation 0.6 for standard normal g and u. */
        assert_in_range(100 * root_mean_square(view_of(run, "out.gemm1")), 90, 110);
        assert_in_range(100 * root_mean_square(view_of(run, "out.gemm2")), 48, 72);
    }
}

TEST(more_tokens_extend_a_case_and_another_seed_changes_it)
{
    moebit_file *few = generated("moe", "", "tiny", 3);
    moebit_file *many = generated("moe", "", "tiny", 9);
    for (const moebit_entry *at = NULL; (at = moebit_file_next(few, at));)
        assert_memory_equal(at->data, moebit_file_find(many, at->name)->data, at->bytes);

    moebit_file *other = NULL;
    moebit_generate_options options;
    moebit_generate_defaults(&options, sizeof options);
    options.tokens = 3;
    options.seed = 1;
    assert_done(moebit_case_create("moe", NULL, &other, &error));
    assert_done(moebit_case_generate(kept(other), &options, &error));
    assert_false(same_bytes(view_of(few, "x"), view_of(other, "x")));
    assert_false(same_bytes(view_of(few, "w2"), view_of(other, "w2")));
}

TEST(a_shape_must_suit_the_format)
{
    static const char *const cases[][3] = {
        {"format=fp8_block", "gpt-oss-20b", "2880"},
        {"format=mxfp4", "48,32,4,2", "multiple of 32"},
        {"format=nvfp4", "huge", "qwen3-30b"},
        {"format=nvfp4", "64,64,2,3", "no more than the experts"},
        {"format=nvfp4", "64,64,32769,3", "past the limits"},
        {"format=nvfp4", "7,168,32,8,1", "unknown shape"},
        {"format=nvfp4", "2,048,768,8", "unknown shape"},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        moebit_file *file = NULL;
        moebit_generate_options options;
        moebit_generate_defaults(&options, sizeof options);
        options.shape = cases[i][1];
        assert_done(moebit_case_create("moe", NULL, &file, &error));
        assert_refused(moebit_case_generate(with_keys(kept(file), cases[i][0]), &options, &error),
                       cases[i][2]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_choice_gives_a_case_that_runs),
        cmocka_unit_test(a_layer_keeps_its_values_near_one_in_every_format_and_terms),
        cmocka_unit_test(more_tokens_extend_a_case_and_another_seed_changes_it),
        cmocka_unit_test(a_shape_must_suit_the_format),
    };
    return RUN_WITH_FILES(tests);
}
