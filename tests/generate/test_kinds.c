/* Edge cases, realistic data, poisoned padding and the suite. */
#include "moebit/suite.h"
#include "tests/case/cases.h"
#include "validate/case/elements.h"
#include "validate/generate/data_kinds.h"

#include <math.h>
#include <string.h>

static moebit_file *made(const char *op, const char *keys, const char *shape, moebit_data data,
                         bool poisoned)
{
    moebit_file *file = NULL;
    moebit_generate_options options;
    moebit_generate_defaults(&options, sizeof options);
    options.shape = shape;
    options.tokens = 24;
    options.data = data;
    options.poisoned = poisoned;
    assert_done(moebit_case_create(op, NULL, &file, &error));
    assert_done(moebit_case_generate(with_keys(kept(file), keys), &options, &error));
    return file;
}

static bool is_finite(moebit_tensor tensor)
{
    for (int64_t i = 0; i < moebit_count_elements(&tensor); i++)
        if (!isfinite(moebit_element_value(&tensor, i)))
            return false;
    return true;
}

TEST(edges_reach_ties_saturation_underflow_and_zeros)
{
    moebit_file *file = made("quantize", "", "256,16,1,1", MOEBIT_DATA_EDGES, false);
    moebit_tensor x = view_of(file, "x"), global = view_of(file, "global_scale");
    moebit_tensor scales = view_of(results_of(file, false, true), "out.x_scale");
    scales.dtype = MOEBIT_DTYPE_E4M3;
    int ties = 0, saturated = 0, subnormal = 0, vanished = 0, zeros = 0;
    for (int64_t block = 0; block < moebit_count_elements(&scales); block++) {
        double scale = moebit_element_value(&scales, block), amax = 0;
        for (int64_t i = 16 * block; i < 16 * (block + 1); i++) {
            double value = fabs(moebit_element_value(&x, i)) * moebit_element_value(&global, 0);
            ties += scale > 0 && (value == 2.5 * scale || value == 0.75 * scale);
            amax = fmax(amax, value);
        }
        saturated += amax / 6 > 464;
        subnormal += scale > 0 && scale < 0x1p-6;
        vanished += scale == 0 && amax > 0;
        zeros += amax == 0;
    }
    assert_true(is_finite(x));
    assert_true(ties > 100 && saturated > 10 && subnormal > 10 && vanished > 10 && zeros > 32);
}

TEST(realistic_experts_have_their_own_scales_and_channels_their_own_sizes)
{
    moebit_file *file = made("moe", "", "tiny", MOEBIT_DATA_REALISTIC, false);
    moebit_tensor scales = view_of(file, "w13_global_scale"), x = view_of(file, "x");
    for (int64_t i = 1; i < moebit_count_elements(&scales); i++)
        assert_true(moebit_element_value(&scales, i) != moebit_element_value(&scales, i - 1));
    double least = INFINITY, most = 0;
    for (int64_t col = 0; col < x.shape[1]; col++) {
        double size = 0;
        for (int64_t row = 0; row < x.shape[0]; row++)
            size += fabs(moebit_element_value(&x, row * x.shape[1] + col));
        least = fmin(least, size);
        most = fmax(most, size);
    }
    assert_true(most > 8 * least);
}

TEST(poison_fills_exactly_the_padding_of_scales)
{
    static const char *const cases[][3] = {{"moe", "x_scale_layout=128x4", "x_scale"},
                                           {"moe", "format=mxfp4 scale_layout=128x4", "w2_scale"},
                                           {"dequantize", "scale_layout=8x4", "x_scale"}};
    for (int i = 0; i < COUNT(cases); i++) {
        describe("%s", cases[i][1]);
        moebit_file *clean =
            made(cases[i][0], cases[i][1], "96,32,2,1", MOEBIT_DATA_GAUSSIAN, false);
        moebit_file *dirty =
            made(cases[i][0], cases[i][1], "96,32,2,1", MOEBIT_DATA_GAUSSIAN, true);
        moebit_tensor before = view_of(clean, cases[i][2]), after = view_of(dirty, cases[i][2]);
        assert_false(same_bytes(before, after));
        for (int64_t at = 0; at < moebit_count_elements(&before); at++) {
            uint64_t byte = moebit_element_bits(&before, at);
            assert_int_equal(moebit_element_bits(&after, at), byte ? byte : i == 1 ? 0xff : 0x7f);
        }
        assert_true(same_bytes(view_of(results_of(clean, false, true), "out.y"),
                               view_of(results_of(dirty, false, true), "out.y")));
    }
}

TEST(poisoned_rows_do_not_reach_the_sum)
{
    moebit_file *file =
        made("finalize", "variant=trtllm_allreduce", "64,16,4,2", MOEBIT_DATA_GAUSSIAN, true);
    assert_false(is_finite(view_of(file, "gemm2_permuted")));
    assert_true(is_finite(view_of(results_of(file, false, true), "out.norm")));
}

TEST(every_case_of_the_suite_gives_finite_results)
{
    moebit_file *file = NULL;
    for (int index = 0; index < moebit_suite_count(); index++) {
        describe("%s", moebit_suite_name(index));
        assert_done(moebit_suite_case(index, (uint64_t)index, &file, &error));
        moebit_file *results = results_of(kept(file), false, true);
        for (const moebit_entry *at = NULL; (at = moebit_file_next(results, at));)
            assert_true(is_finite(view_of(results, at->name)));
    }
    assert_null(moebit_suite_name(moebit_suite_count()));
    assert_refused(moebit_suite_case(-1, 0, &file, &error), "no case -1");
}

static bool suite_has(const char *op, const char *key, const char *value, const char *inputs)
{
    static moebit_file *cases[256];
    for (int index = 0; index < moebit_suite_count(); index++) {
        if (!cases[index]) {
            assert_done(moebit_suite_case(index, 0, &cases[index], &error));
            kept(cases[index]);
        }
        const char *found = moebit_file_get(cases[index], key);
        if (strcmp(moebit_file_get(cases[index], "op"), op) == 0 && found &&
            strcmp(found, value) == 0 && !moebit_file_get(cases[index], "inputs") == !inputs)
            return true;
    }
    return false;
}

TEST(the_suite_has_every_format_and_router)
{
    for (const char *const *name = moebit_choices("routing_method"); *name; name++)
        if (!suite_has("route", "routing_method", *name, NULL))
            fail_case("no case routes by %s", *name);
    for (const char *const *name = moebit_choices("format"); *name; name++) {
        moebit_format format = (moebit_format)moebit_choice_value("format", *name);
        const char *strict = moebit_has_strict_inputs(format) ? "strict" : NULL;
        if (MOEBIT_WEIGHT_FORMATS & MOEBIT_BIT(format) &&
            !(suite_has("moe", "format", *name, NULL) && suite_has("moe", "format", *name, strict)))
            fail_case("no layer has weights in %s", *name);
        if (MOEBIT_TOKEN_FORMATS & MOEBIT_BIT(format) &&
            !suite_has("moe", "act_format", *name, NULL))
            fail_case("no layer has activations in %s", *name);
    }
}

TEST(gate_and_up_have_unequal_scales_unless_one_is_asked_for)
{
    moebit_file *file = NULL;
    assert_done(moebit_case_create("moe", NULL, &file, &error));
    assert_done(moebit_case_generate(kept(file), NULL, &error));
    const float *scales = view_of(file, "w13_global_scale").data;
    assert_true(scales[0] != scales[1]);
    for (int index = 0; index < moebit_suite_count(); index++) {
        describe("%s", moebit_suite_name(index));
        assert_done(moebit_suite_case_for(NULL, index, 1, true, &file, &error));
        for (int i = 0; i < 2; i++) {
            const char *name = i ? "w13_input_scale" : "w13_global_scale";
            moebit_tensor pairs =
                moebit_file_find(file, name) ? view_of(file, name) : (moebit_tensor){0};
            for (int64_t at = 0; pairs.rank == 2 && at < moebit_count_elements(&pairs); at += 2)
                assert_true(moebit_element_value(&pairs, at) ==
                            moebit_element_value(&pairs, at + 1));
        }
        moebit_file_close(file);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(edges_reach_ties_saturation_underflow_and_zeros),
        cmocka_unit_test(realistic_experts_have_their_own_scales_and_channels_their_own_sizes),
        cmocka_unit_test(poison_fills_exactly_the_padding_of_scales),
        cmocka_unit_test(poisoned_rows_do_not_reach_the_sum),
        cmocka_unit_test(every_case_of_the_suite_gives_finite_results),
        cmocka_unit_test(the_suite_has_every_format_and_router),
        cmocka_unit_test(gate_and_up_have_unequal_scales_unless_one_is_asked_for),
    };
    return RUN_WITH_FILES(tests);
}
