/* Every key and tensor changes a case's results or is refused. The sweeps take their keys, tensors
 * and methods from the registry, so new ones are swept too. */
#include "common/options/activations.h"
#include "io/text.h"
#include "moebit/case_inputs.h"
#include "moebit/interrupt.h"
#include "tests/case/cases.h"
#include "tests/support/hash.h"
#include "validate/case/elements.h"
#include "validate/case/keys.h"

#include <stdio.h>
#include <string.h>

#define SHAPE "256,128,8,3"
enum {
    HIDDEN = 256,
    EXPERTS = 8,
    TOP_K = 3,
    TOKENS = 6
};

/* An operation, and the key whose values are its methods. */
typedef struct sweep {
    const char *op, *method;
} sweep;

static const sweep sweeps[] = {
    {"route", "routing_method"}, {"moe", "routing_method"},   {"moe", "activation"},
    {"moe", "act_format"},       {"moe", "finalize_variant"}, {"quantize", "format"},
    {"dequantize", "format"},    {"norm", "variant"},         {"finalize", "variant"},
};

/* What moves no bit although it is read. An operation stands for its methods, and NULL for all. */
static const struct {
    const char *name, *method;
} without_bits[] = {
    /* How the work is cut. */
    {"chunk_tokens", NULL},
    {"shards", NULL},
    {"ranks", NULL},
    {"num_redundant_experts", NULL},
    {"input_scales_of_all", NULL}, /* all are kept */
    /* There is no factor to move, or the sum is the same until an option of the variant is set. */
    {"apply_routed_scale_to_output", NULL},
    {"finalize_variant", NULL},
    /* Other names for what is in force. */
    {"out_dtype", "finalize"},
    {"norm_variant", "expert_norm"},
    {"norm_variant", "boundary"},
    {"norm_variant", "trtllm_allreduce"},
    {"norm_variant", "cutedsl_allreduce"},
    {"residual_rounding", "boundary"},
    {"residual_rounding", "trtllm_allreduce"},
    {"residual_rounding", "cutedsl_allreduce"},
};

static bool may_keep_bits(const char *name, const char *method)
{
    /* Without a gate there are no halves to interleave. */
    const int activation = moebit_choice_value("activation", method);
    if (activation >= 0 && !moebit_is_gated((moebit_activation)activation) &&
        (strcmp(name, "weight_layout") == 0 || strcmp(name, "w13_layout") == 0))
        return true;
    for (int i = 0; i < COUNT(without_bits); i++)
        if (strcmp(without_bits[i].name, name) == 0 &&
            (!without_bits[i].method || strcmp(without_bits[i].method, method) == 0))
            return true;
    return false;
}

/* 0 if the case is refused. */
static uint64_t digest(const moebit_file *file)
{
    moebit_run_options options = {.size = sizeof options, .stages = true, .results_only = true};
    moebit_file *results = NULL;
    const moebit_status status = moebit_case_run(context, file, &options, &results, &error);
    assert_true(status == MOEBIT_OK || status == MOEBIT_INVALID || status == MOEBIT_UNSUPPORTED);
    uint64_t sum = 0;
    for (const moebit_entry *at = NULL; results && (at = moebit_file_next(results, at));)
        sum += hash_bytes(hash_text(hash_text(FNV_START, at->name), at->type), at->data, at->bytes);
    moebit_file_close(results);
    return sum;
}

typedef struct trial {
    moebit_file *file;
    moebit_settings settings;
    const char *method;
    uint64_t plain;
    int ignored, refused, heeded;
} trial;

static void judge_change(trial *on, const char *name, const char *value)
{
    const uint64_t changed = digest(on->file);
    on->refused += changed == 0;
    on->heeded += changed != 0 && changed != on->plain;
    if (changed != on->plain || may_keep_bits(name, on->method) ||
        may_keep_bits(name, on->settings.operation->name))
        return;
    on->ignored++;
    print_error("%s %s ignores %s %s\n", on->settings.operation->name, on->method, name, value);
}

static void try_value(trial *on, const moebit_field *key, const char *value)
{
    char before[64];
    const char *stated = moebit_file_get(on->file, key->name);
    snprintf(before, sizeof before, "%s", stated ? stated : "");
    assert_done(moebit_case_set(on->file, key->name, value, &error));
    moebit_settings changed;
    assert_done(moebit_settings_read(on->file, &changed, &error));
    if (memcmp(changed.arguments, on->settings.arguments, changed.operation->arguments_size) != 0)
        judge_change(on, key->name, value);
    moebit_settings_release(&changed);
    assert_done(moebit_file_set(on->file, key->name, *before ? before : NULL, &error));
}

static void try_key(trial *on, const moebit_field *key)
{
    if (key->type == MOEBIT_FIELD_FLAG) {
        try_value(on, key, "0");
        try_value(on, key, "1");
    } else if (key->type == MOEBIT_FIELD_CHOICE) {
        for (int value = 0; moebit_choices(key->enumeration)[value]; value++)
            if (moebit_field_values(key) & MOEBIT_BIT(value))
                try_value(on, key, moebit_choices(key->enumeration)[value]);
    } else {
        try_value(on, key, key->type == MOEBIT_FIELD_REAL ? "0.375" : "4");
    }
}

/* A shape that does not fit is refused, so each is tried. */
static void try_tensor(trial *on, const char *name)
{
    static const int64_t shapes[][2] = {
        {0, 1},           {0, EXPERTS},    {0, HIDDEN},       {0, TOKENS},
        {TOKENS, HIDDEN}, {TOKENS, TOP_K}, {EXPERTS, HIDDEN}, {EXPERTS, 2}};
    for (int i = 0; i < 2 * COUNT(shapes); i++) {
        const int64_t *shape = shapes[i / 2];
        const moebit_dtype dtype = i % 2 ? MOEBIT_DTYPE_I32 : MOEBIT_DTYPE_F32;
        moebit_tensor tensor = shape[0] ? moebit_tensor_2d(NULL, dtype, shape[0], shape[1])
                                        : moebit_tensor_1d(NULL, dtype, shape[1]);
        assert_done(moebit_file_add(on->file, name, &tensor, &error));
        for (int64_t at = 0; at < moebit_count_elements(&tensor); at++) {
            if (dtype == MOEBIT_DTYPE_I32)
                ((int32_t *)tensor.data)[at] = (int32_t)((at * 5 + 3) % 7);
            else
                ((float *)tensor.data)[at] = 0.3f + (float)((at * 5 + 3) % 7);
        }
        judge_change(on, name, "as a tensor");
    }
    moebit_file_remove(on->file, name);
}

static void try_method(const sweep *row, trial *on)
{
    assert_done(moebit_case_create(row->op, NULL, &on->file, &error));
    kept(on->file);
    assert_done(moebit_case_set(on->file, row->method, on->method, &error));
    moebit_generate_options options;
    moebit_generate_defaults(&options, sizeof options);
    options.shape = SHAPE;
    options.tokens = TOKENS;
    assert_done(moebit_case_generate(on->file, &options, &error));
    assert_done(moebit_settings_read(on->file, &on->settings, &error));
    on->plain = digest(on->file);
    assert_int_not_equal(on->plain, 0);
    const moebit_fields *fields = &on->settings.fields;
    for (const moebit_field *at = fields->at; at < fields->at + fields->count; at++) {
        /* Two methods, or two formats, may well agree on some input. */
        if (moebit_is_key(at) && !(at->flags & (MOEBIT_REQUIRED | MOEBIT_STATED)) &&
            strcmp(at->name, row->method) != 0)
            try_key(on, at);
        else if (at->type == MOEBIT_FIELD_INPUT && !moebit_file_find(on->file, at->name))
            try_tensor(on, at->name);
    }
    moebit_settings_release(&on->settings);
}

TEST(every_key_and_tensor_changes_every_method_or_is_refused)
{
    trial on = {0};
    for (const sweep *row = sweeps; row < sweeps + COUNT(sweeps); row++) {
        const moebit_operation *operation = NULL;
        assert_done(moebit_find_operation(row->op, NULL, &operation, &error));
        moebit_fields fields;
        moebit_list_fields(operation, &fields);
        const moebit_field *key = moebit_find_key(&fields, row->method);
        for (int value = 0; (on.method = moebit_choices(key->enumeration)[value]); value++)
            if (moebit_field_values(key) & MOEBIT_BIT(value))
                try_method(row, &on);
    }
    assert_true(on.refused > 1000 && on.heeded > 500);
    assert_int_equal(on.ignored, 0);
}

/* Under the preset `exact`. Some methods get what more of the options need. */
static const struct {
    const char *op, *keys, *method;
} numerics_sweeps[] = {
    {"route", "", "routing_method"},      {"route", "routing_method=grouped_topk", "scoring"},
    {"quantize", "", "format"},           {"norm", "", "format"},
    {"finalize", "", "variant"},          {"dot", "b_format=e4m3", "a_format"},
    {"moe", "format=bf16", "activation"}, {"moe", "accumulate=sm90 num_shared_experts=1", "format"},
};

/* These are read, but move a bit only on rare values, on long sums or with scales that are no
 * powers of two. The oracle's tests have such inputs. */
static bool needs_rare_inputs(const char *key)
{
    static const char *const keys[] = {
        "subnormals", "overflow",  "bias_type",     "sum_order",       "norm_tree", "norm_mean",
        "rsqrt",      "promotion", "scale_folding", "activation_form", "split_k",   "warp_split",
        "stream_k1",  "stream_k2", "accumulate",    "intermediate",    NULL};
    return moebit_find_word(keys, key) >= 0;
}

/* An option is heeded if any of its values is. One value alone may state what holds anyway. */
static void try_option(trial *on, const char *key)
{
    const char *const *names = moebit_choices(key);
    const int plain = moebit_numerics_in_force(&on->settings.numerics, key);
    /* These formats' two recipes differ in a floor and on ties. */
    const bool rare =
        needs_rare_inputs(key) || (strstr(key, "recipe") && strstr(on->method, "fp8_t"));
    int accepted = 0, refused = 0, heeded = 0;
    for (int value = 1; !heeded && (names ? names[value] != NULL : value < 3); value++) {
        if (value == plain)
            continue;
        assert_done(moebit_case_set(on->file, key, names ? names[value] : "2", &error));
        const bool read = moebit_case_check_inputs(on->file, &error) == MOEBIT_OK;
        const uint64_t changed = !read ? 0 : rare ? on->plain : digest(on->file);
        accepted += changed != 0;
        refused += changed == 0;
        heeded += changed != 0 && changed != on->plain;
    }
    assert_done(moebit_file_set(on->file, key, NULL, &error));
    on->refused += !accepted;
    on->heeded += heeded;
    if (!accepted || heeded || rare || (accepted == 1 && refused > 0))
        return;
    on->ignored++;
    print_error("%s %s ignores %s\n", on->settings.operation->name, on->method, key);
}

TEST(every_option_of_the_numerics_changes_every_method_or_is_refused)
{
    trial on = {0};
    for (int i = 0; i < COUNT(numerics_sweeps); i++) {
        const moebit_operation *operation = NULL;
        assert_done(moebit_find_operation(numerics_sweeps[i].op, NULL, &operation, &error));
        moebit_fields fields;
        moebit_list_fields(operation, &fields);
        const moebit_field *method = moebit_find_key(&fields, numerics_sweeps[i].method);
        for (int value = 0; (on.method = moebit_choices(method->enumeration)[value]); value++) {
            if (!(moebit_field_values(method) & MOEBIT_BIT(value)))
                continue;
            const bool layered = operation->numerics & MOEBIT_READS_EXPERTS;
            char keys[128];
            snprintf(keys, sizeof keys, "%s %s=%s", numerics_sweeps[i].keys, method->name,
                     on.method);
            on.file = generated(operation->name, keys, layered ? "128,128,4,3" : SHAPE, 4);
            assert_done(moebit_settings_read(on.file, &on.settings, &error));
            on.plain = digest(on.file);
            const char *key = NULL;
            for (int k = 0; (key = moebit_numerics_key(k)); k++)
                if (!moebit_file_get(on.file, key))
                    try_option(&on, key);
            moebit_settings_release(&on.settings);
        }
    }
    assert_true(on.refused > 2000 && on.heeded > 200);
    assert_int_equal(on.ignored, 0);
}

static moebit_file *layer_with(const char *key, const char *value)
{
    moebit_file *file = generated("moe", "", SHAPE, 2);
    assert_done(moebit_file_set(file, key, value, &error));
    return file;
}

TEST(an_option_under_another_name_is_refused_and_a_note_is_not)
{
    static const char *const options[][3] = {
        {"norm_topk_prob", "false", "did you mean renormalize"},
        {"gemm1_clamp_limit", "7", "did you mean swiglu_limit"},
        {"preset", "hopper", "did you mean numerics"},
        {"w2_global_scale", "2.0", "must be a tensor"},
        {"router_temperature", "2", "user."},
        {"use_deep_gemm", "1", "user."},
        {"nonlinearity", "gelu", "user."},
        {"clamp", "[-7, 7]", "user."},
        {"routed_scaling_factor", "2.5", "or choose deepseek_v3"},
        {"scale_max", "256", "4-over-6"},
        {"scale_type", "ue8m0", "fp8_block"},
    };
    for (int i = 0; i < COUNT(options); i++)
        assert_refused(moebit_case_check_inputs(layer_with(options[i][0], options[i][1]), &error),
                       options[i][2]);
    static const char *const notes[][2] = {{"author", "me"},
                                           {"seed", "3"},
                                           {"routing_note", "from the nightly run"},
                                           {"user.top_k", "3"}};
    for (int i = 0; i < COUNT(notes); i++)
        assert_done(moebit_case_check_inputs(layer_with(notes[i][0], notes[i][1]), &error));
}

static bool stops(void *left)
{
    return --*(int *)left < 0;
}

TEST(a_call_can_be_interrupted_at_any_point)
{
    moebit_file *file = generated("moe", "tile_tokens_dim=8 chunk_tokens=3", SHAPE, 5);
    const uint64_t plain = digest(file);
    moebit_status status = MOEBIT_IO_ERROR;
    int point = 0;
    for (; status != MOEBIT_OK; point++) {
        moebit_file *results = NULL;
        moebit_set_interrupt_check(stops, &(int){point}, 0);
        status = moebit_case_run(context, file, NULL, &results, &error);
        moebit_set_interrupt_check(NULL, NULL, 0);
        assert_true(status == MOEBIT_OK || strstr(error.message, "interrupted"));
        moebit_file_close(results);
    }
    assert_true(point > 10);
    assert_int_equal(digest(file), plain);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_key_and_tensor_changes_every_method_or_is_refused),
        cmocka_unit_test(every_option_of_the_numerics_changes_every_method_or_is_refused),
        cmocka_unit_test(an_option_under_another_name_is_refused_and_a_note_is_not),
        cmocka_unit_test(a_call_can_be_interrupted_at_any_point),
    };
    return RUN_WITH_FILES_ON_CPU(tests);
}
