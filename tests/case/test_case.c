/* From a case's keys and tensors to its results. */
#include "io/safetensors.h"
#include "moebit/case_inputs.h"
#include "tests/case/cases.h"
#include "validate/case/elements.h"
#include "validate/case/registry.h"

#include <fenv.h>
#include <string.h>

#define LAYER "moe/nvfp4_relu2_offset_invalid_ids"

static moebit_status try_run(const moebit_file *file)
{
    moebit_file *result = NULL;
    moebit_status status = moebit_case_run(context, file, NULL, &result, &error);
    assert_true((result != NULL) == (status == MOEBIT_OK));
    moebit_file_close(result);
    return status;
}

static void assert_same_y(const moebit_file *a, const moebit_file *b)
{
    assert_true(same_bytes(view_of(results_of(a, false, false), "out.y"),
                           view_of(results_of(b, false, false), "out.y")));
}

/* The same bytes under another type name, with the last axis `factor` times as long. */
static void retype(moebit_file *file, const char *name, const char *type, int64_t factor)
{
    moebit_entry entry = *moebit_file_find(file, name);
    entry.type = type;
    entry.dtype = moebit_stored_type_named(type)->dtype;
    entry.shape[entry.rank - 1] *= factor;
    assert_done(moebit_file_link(file, &entry, &error));
}

static void widen(moebit_file *file, const char *name, moebit_dtype dtype)
{
    moebit_tensor narrow = view_of(file, name);
    moebit_tensor wide = narrow;
    wide.dtype = dtype;
    assert_done(moebit_file_add(file, name, &wide, &error));
    for (int64_t i = 0; i < moebit_count_elements(&wide); i++) {
        uint64_t bits = moebit_element_bits(&narrow, i);
        moebit_element_put(&wide, i,
                           dtype == MOEBIT_DTYPE_F32 ? bits << 16 : (uint64_t)(int32_t)bits);
    }
}

TEST(tensors_as_people_type_them_give_the_same_result)
{
    moebit_file *file = vector(LAYER);
    retype(file, "w13", "F4", 2);
    retype(file, "w13_scale", "F8_E4M3", 1);
    retype(file, "w2_scale", "F8_E8M0", 1);
    widen(file, "x", MOEBIT_DTYPE_F32);
    widen(file, "topk_ids", MOEBIT_DTYPE_I64);
    moebit_entry scalar = *moebit_file_find(file, "w2_input_scale");
    scalar.rank = 0;
    assert_done(moebit_file_link(file, &scalar, &error));
    assert_done(moebit_file_save(file, "typed", &error));
    assert_same_y(opened("typed"), vector(LAYER));

    file = vector("finalize/trtllm_nonlocal_padded");
    widen(file, "expanded_idx_to_permuted_idx", MOEBIT_DTYPE_I64);
    assert_int_equal(report_on(file).verdict, MOEBIT_VERDICT_IDENTICAL);
    moebit_tensor map = view_of(file, "expanded_idx_to_permuted_idx");
    moebit_element_put(&map, 0, (uint64_t)1 << 32);
    assert_refused(try_run(file), "does not fit 32 bits");
}

TEST(values_as_people_write_them_give_the_same_result)
{
    static const char *const keys[][2] = {
        {"op", "MoE"},          {"format", " NVFP4 "},        {"activation", "ReLU2"},
        {"numerics", "Exact"},  {"per_token_scale", "False"}, {"swiglu_limit", "None"},
        {"gemm1_out", "f32"},   {"intermediate", "FP32"},     {"local_expert_offset", "+2"},
        {"author", "somebody"},
    };
    moebit_file *file = vector(LAYER);
    for (int i = 0; i < COUNT(keys); i++)
        assert_done(moebit_file_set(file, keys[i][0], keys[i][1], &error));
    assert_same_y(file, with_keys(vector(LAYER), "local_expert_offset=2"));
    assert_string_equal(moebit_file_get(results_of(file, false, false), "author"), "somebody");
}

TEST(numbers_are_read_alike_in_every_rounding_mode)
{
    moebit_file *file =
        with_keys(vector("finalize/trtllm_fp32_weights"), "routed_scale=0.1 out_dtype=f32");
    moebit_tensor nearest = view_of(results_of(file, false, false), "out.y");
    fesetround(FE_DOWNWARD);
    moebit_tensor downward = view_of(results_of(file, false, false), "out.y");
    fesetround(FE_TONEAREST);
    assert_true(same_bytes(nearest, downward));
}

TEST(bad_keys_are_refused_by_name)
{
    static const char *const cases[][3] = {
        {"moebit", NULL, "moebit=1"},
        {"moebit", "2", "version"},
        {"op", "attention", "op (\"attention\") is not one of"},
        {"format", NULL, "the key format is missing"},
        {"format", "e5m2", "format (\"e5m2\") is not one of nvfp4"},
        {"swiglu_limit", "7,5", "swiglu_limit (\"7,5\") has a comma"},
        {"swiglu_limit", "1e99", "too large"},
        {"swiglu_limit", "nan", "not a number"},
        {"top_k", "2.5", "top_k (\"2.5\")"},
        {"top_k", "99999999999", "top_k"},
        {"top_k", "7", "columns of topk_ids"},
        {"tile_tokens_dim", "134217728", "from 0 to 4096"},
        {"shards", "9", "from 1 to 8"},
        {"per_token_scale", "maybe", "per_token_scale"},
        {"accumulate", "sm70", "accumulate (\"sm70\")"},
        {"numerics", "fast", "numerics (\"fast\")"},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        moebit_file *file = vector(LAYER);
        assert_done(moebit_file_set(file, cases[i][0], cases[i][1], &error));
        assert_refused(try_run(file), cases[i][2]);
    }
}

TEST(extents_past_the_limits_are_refused)
{
    moebit_file *file = vector("norm/no_weight");
    copy_tensor(file, "x", moebit_tensor_2d("", MOEBIT_DTYPE_BF16, (1 << 20) + 1, 0));
    assert_refused(try_run(file), "without elements");
    copy_tensor(file, "x", moebit_tensor_3d("", MOEBIT_DTYPE_BF16, 0, (1 << 20) + 1, 8));
    assert_refused(try_run(file), "without elements");
    copy_tensor(file, "x", moebit_tensor_2d("", MOEBIT_DTYPE_BF16, 0, (1 << 20) + 1));
    assert_refused(try_run(file), "without elements");
    copy_tensor(file, "x", moebit_tensor_2d("", MOEBIT_DTYPE_BF16, 0, (int64_t)1 << 31));
    assert_refused(try_run(file), "past the limit of 2147483647");
}

TEST(set_knows_the_keys_of_its_operation)
{
    moebit_file *file = vector(LAYER);
    assert_refused(moebit_case_set(file, "acumulate", "sm90", &error), "did you mean accumulate?");
    assert_refused(moebit_case_set(file, "pairing", "rows", &error), "moe has no key \"pairing\"");
    assert_refused(moebit_case_set(file, "op", "dot", &error), "cannot be changed");
    assert_refused(moebit_case_set(file, "compare", "close", &error), "rel_l2");
    assert_string_equal(moebit_case_misspelling(file, "Top-K"), "top_k");
    assert_string_equal(moebit_case_misspelling(file, "swiglu_limti"), "swiglu_limit");
    assert_null(moebit_case_misspelling(file, "top_k"));
    assert_null(moebit_case_misspelling(file, "author"));
    copy_tensor(file, "w2_bais", view_of(file, "x"));
    assert_string_equal(moebit_case_misspelling(file, "w2_bais"), "w2_bias");
    copy_tensor(file, "w2_weight_scale_2", view_of(file, "x"));
    assert_string_equal(moebit_case_misspelling(file, "w2_weight_scale_2"), "w2_global_scale");
    file = vector("route/topk_e16_k2");
    copy_tensor(file, "w2_weight_scale_2", view_of(file, "logits"));
    assert_null(moebit_case_misspelling(file, "w2_weight_scale_2"));
}

TEST(a_run_replaces_the_results_and_what_describes_them)
{
    moebit_file *staged = NULL;
    assert_refused(moebit_case_run(NULL, vector(LAYER), NULL, &staged, &error), "context is NULL");
    staged = results_of(vector(LAYER), true, false);
    assert_null(moebit_file_get(staged, "compare"));
    assert_null(moebit_file_get(staged, "compare_matched"));
    assert_null(moebit_file_get(staged, "source"));
    assert_string_equal(moebit_file_get(staged, "numerics"), "exact");
    assert_int_equal(view_of(staged, "out.y").dtype, MOEBIT_DTYPE_BF16);
    assert_int_equal(view_of(staged, "out.gemm1").shape[0],
                     view_of(staged, "topk_ids").shape[0] * view_of(staged, "topk_ids").shape[1]);
    assert_null(moebit_file_find(results_of(staged, false, false), "out.gemm1"));
    assert_non_null(moebit_file_find(results_of(staged, false, false), "w13"));
    assert_null(moebit_file_find(results_of(staged, false, true), "w13"));
}

/* Gives the forward case's outputs to the inverse kind, which must give its inputs back. */
static void assert_inverts(const char *name, const char *keys)
{
    describe("%s", name);
    moebit_file *forward = vector(name);
    moebit_file *inverse = with_keys(vector(name), keys);
    for (const moebit_entry *at = NULL; (at = moebit_file_next(forward, at));) {
        if (!moebit_is_output_name(at->name))
            continue;
        const char *input = at->name + strlen(MOEBIT_OUTPUT_PREFIX);
        copy_tensor(inverse, input, view_of(forward, at->name));
        copy_tensor(inverse, at->name, view_of(forward, input));
    }
    assert_int_equal(report_on(inverse).verdict, MOEBIT_VERDICT_IDENTICAL);
}

TEST(inverse_kinds_restore_the_recorded_inputs)
{
    assert_inverts("layout/swizzle-128x4-3x150x7", "kind=unswizzle rows=150 cols=7");
    assert_inverts("layout/weights-trtllm-nvfp4-bias", "kind=restore_weights");
    assert_inverts("layout/weights-trtllm-bf16-blocked", "kind=restore_weights");
    assert_inverts("layout/weights-trtllm-fp8_block-blocked", "kind=restore_weights");
    assert_inverts("layout/weights-cutedsl-nvfp4", "kind=restore_weights");

    moebit_file *unpack = with_keys(vector("layout/pack-topk"), "kind=unpack_topk");
    copy_tensor(unpack, "packed", view_of(unpack, "out.packed"));
    assert_done(moebit_case_upgrade(unpack, &error));
    assert_true(same_bytes(view_of(results_of(unpack, false, true), "out.topk_ids"),
                           view_of(unpack, "user.topk_ids")));
}

/* Whatever is missing or misshapen, the answer is a status. */
TEST(damaged_cases_are_refused_or_run)
{
    int refused = 0;
    for (const moebit_operation *const *op = moebit_operations; *op; op++) {
        moebit_file *whole = NULL;
        assert_done(moebit_case_create((*op)->name, (*op)->kind, &whole, &error));
        moebit_generate_options options;
        moebit_generate_defaults(&options, sizeof options);
        options.shape = "64,32,4,2";
        assert_done(moebit_case_generate(kept(whole), &options, &error));
        for (const moebit_entry *at = NULL; (at = moebit_file_next(whole, at));) {
            for (int damage = 0; damage < 5; damage++) {
                describe("%s without a sound %s", moebit_operation_label(*op), at->name);
                moebit_file *file = NULL;
                assert_done(moebit_file_alias(whole, &file, &error));
                moebit_tensor tensor = view_of(whole, at->name);
                tensor.rank = damage == 0 ? 1 : tensor.rank;
                tensor.shape[0] = damage == 1 ? 0 : tensor.shape[0];
                tensor.shape[tensor.rank - 1] += damage == 2;
                tensor.dtype = damage == 3 ? MOEBIT_DTYPE_E5M2 : tensor.dtype;
                assert_done(moebit_file_add(kept(file), at->name, &tensor, &error));
                if (damage == 4)
                    moebit_file_remove(file, at->name);
                moebit_status status = try_run(file);
                assert_true(status == MOEBIT_OK || status == MOEBIT_INVALID);
                refused += status == MOEBIT_INVALID;
            }
        }
    }
    assert_true(refused > 100);
}

TEST(the_registry_is_whole)
{
    for (const moebit_operation *const *op = moebit_operations; *op; op++) {
        moebit_fields fields;
        moebit_list_fields(*op, &fields);
        assert_true(fields.count < MOEBIT_MAX_FIELDS);
        for (const moebit_field *field = fields.at; field < fields.at + fields.count; field++) {
            describe("%s", field->name);
            assert_ptr_equal(field, moebit_is_key(field)
                                        ? moebit_find_key(&fields, field->name)
                                        : moebit_find_tensor(&fields, field->name));
            assert_true(field->type != MOEBIT_FIELD_CHOICE || moebit_field_values(field));
        }
    }
    /* A new field of the numerics has to be given to the operations that read it. */
    const moebit_operation *layer = NULL;
    assert_done(moebit_find_operation("moe", NULL, &layer, &error));
    for (int i = 0; moebit_numerics_key(i); i++)
        if (!moebit_reads_numerics(layer, moebit_numerics_key(i)))
            fail_case("no operation reads %s", moebit_numerics_key(i));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensors_as_people_type_them_give_the_same_result),
        cmocka_unit_test(values_as_people_write_them_give_the_same_result),
        cmocka_unit_test(numbers_are_read_alike_in_every_rounding_mode),
        cmocka_unit_test(bad_keys_are_refused_by_name),
        cmocka_unit_test(extents_past_the_limits_are_refused),
        cmocka_unit_test(set_knows_the_keys_of_its_operation),
        cmocka_unit_test(a_run_replaces_the_results_and_what_describes_them),
        cmocka_unit_test(inverse_kinds_restore_the_recorded_inputs),
        cmocka_unit_test(damaged_cases_are_refused_or_run),
        cmocka_unit_test(the_registry_is_whole),
    };
    return RUN_WITH_FILES(tests);
}
