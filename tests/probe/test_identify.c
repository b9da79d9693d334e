/* Naming the model of a simulated GPU, and finding its parameters. */
#include "tests/probe/simulation.h"

#include "tests/case/cases.h"

#define BIT(model) PROBE_MODEL_BIT(MOEBIT_ACCUMULATE_##model)
#define HIDDEN 0 /* a parameter that no input of those formats shows */

static probe_tally tally;

static probe_finding measure(const probe_item *item, uint64_t seed)
{
    probe_device device;
    probe_finding finding;
    describe("%s with seed %d", item->name, (int)seed);
    assert_done(probe_open_gpu(&device, &error));
    assert_done(probe_run(&(probe_setup){&device, context, seed}, item, &finding, &tally, &error));
    moebit_file_close(finding.recording);
    return finding;
}

static probe_finding measure_named(const char *name, uint64_t seed)
{
    probe_item items[PROBE_MAX_ITEMS];
    for (int i = probe_list(simulated.capability, false, items) - 1; i >= 0; i--)
        if (strcmp(items[i].name, name) == 0)
            return measure(&items[i], seed);
    fail_case("sm_%d has no %s", simulated.capability, name);
}

static void expect_fit(const probe_fit *fit, moebit_reading reading, const int *values)
{
    if (fit->misses || fit->reading != reading)
        fail_case("reading %d, with %d misses", (int)fit->reading, (int)fit->misses);
    for (int i = 0; i < PROBE_PARAMETER_COUNT; i++)
        if ((fit->pinned[i] ? fit->values[i] : HIDDEN) != values[i])
            fail_case("parameter %d is %d (%s), not %d", i, fit->values[i],
                      fit->pinned[i] ? "pinned" : "loose", values[i]);
}

static unsigned identify(int capability, moebit_accumulate accumulate)
{
    probe_item items[PROBE_MAX_ITEMS];
    simulated = (simulation){.capability = capability, .accumulate = accumulate};
    tally = (probe_tally){0};
    for (int i = probe_list(capability, false, items) - 1; i >= 0; i--)
        if (items[i].kind == PROBE_INSTRUCTION && measure(&items[i], 0).fit.misses &&
            accumulate != MOEBIT_ACCUMULATE_EXACT)
            fail_case("no parameters fit");
    return tally.models;
}

TEST(every_architecture_is_told_from_the_others)
{
    /* Without FP8, sm80 and sm89 are the same. */
    assert_int_equal(identify(86, MOEBIT_ACCUMULATE_SM80), BIT(SM80) | BIT(SM89));
    assert_int_equal(identify(89, MOEBIT_ACCUMULATE_SM89), BIT(SM89));
    assert_int_equal(identify(90, MOEBIT_ACCUMULATE_SM90), BIT(SM90));
    assert_int_equal(identify(103, MOEBIT_ACCUMULATE_SM100), BIT(SM100));
    assert_int_equal(tally.outcomes[PROBE_AGREES], tally.instructions);
    assert_int_equal(identify(121, MOEBIT_ACCUMULATE_SM120), BIT(SM120));
    assert_int_equal(tally.outcomes[PROBE_AGREES], tally.instructions);
}

TEST(the_answer_does_not_come_from_the_capability)
{
    assert_int_equal(identify(89, MOEBIT_ACCUMULATE_SM120), BIT(SM120));
    assert_int_equal(tally.outcomes[PROBE_DIFFERS], tally.instructions);
    assert_int_equal(identify(80, MOEBIT_ACCUMULATE_EXACT), BIT(EXACT));
}

static const struct {
    int capability;
    const char *name;
    moebit_reading reading;
    int values[PROBE_PARAMETER_COUNT];
} published[] = {
    {80, "mma-bf16", MOEBIT_READ_NATIVE, {8, 1, 24, 23, -132}},
    {89, "mma-e4m3", MOEBIT_READ_NATIVE, {16, 1, 13, 13, HIDDEN}},
    {90, "wgmma-bf16", MOEBIT_READ_NATIVE, {16, 1, 25, 23, -133}},
    {90, "wgmma-fp16", MOEBIT_READ_NATIVE, {16, 1, 25, 23, HIDDEN}},
    {90, "wgmma-e5m2", MOEBIT_READ_NATIVE, {32, 1, 13, 13, HIDDEN}},
    {90, "mma-e4m3", MOEBIT_READ_AS_FP16, {32, 1, 25, 23, HIDDEN}},
    {120, "mma-e4m3", MOEBIT_READ_NATIVE, {32, 1, 25, 23, HIDDEN}},
    {100, "tcgen05-mxfp8", MOEBIT_READ_NATIVE, {32, 1, 25, 23, -133}},
    {100, "tcgen05-mxfp4-mxfp8", MOEBIT_READ_NATIVE, {32, 1, 25, 23, -133}},
    {120, "mma-mxfp4", MOEBIT_READ_GROUPED, {64, 16, 35, 23, -139}},
    {120, "mma-nvfp4", MOEBIT_READ_GROUPED, {64, 16, 35, 23, HIDDEN}},
};

static void simulate(int capability)
{
    simulated =
        (simulation){.capability = capability, .accumulate = probe_expected_model(capability)};
}

TEST(the_published_parameters_are_found)
{
    for (int i = 0; i < COUNT(published); i++) {
        simulate(published[i].capability);
        probe_finding finding = measure_named(published[i].name, (uint64_t)i + 1);
        assert_int_equal(finding.outcome, PROBE_AGREES);
        expect_fit(&finding.fit, published[i].reading, published[i].values);
    }
}

static int altered[PROBE_PARAMETER_COUNT];

static void use_altered(moebit_dot_plan *plan)
{
    plan->model = (moebit_mma_model){
        altered[0], altered[1], altered[2], altered[3],
        altered[PROBE_LEAST_EXPONENT] == HIDDEN ? -133 : altered[PROBE_LEAST_EXPONENT]};
}

/* The least change of one parameter, if there is such a tensor core. */
static bool alter(int model, probe_parameter parameter, int direction)
{
    memcpy(altered, published[model].values, sizeof altered);
    int *value = &altered[parameter];
    if (parameter == PROBE_PRODUCTS) {
        *value /= 2;
        /* A step of MXFP4 then has one scale, and no term is small enough to meet the floor. */
        if (published[model].reading == MOEBIT_READ_GROUPED)
            altered[PROBE_LEAST_EXPONENT] = HIDDEN;
        return direction < 0 && published[model].reading != MOEBIT_READ_AS_FP16;
    }
    if (parameter == PROBE_TERM_PRODUCTS) {
        *value = direction < 0 ? *value / 2 : *value * 2;
        return published[model].reading == MOEBIT_READ_GROUPED;
    }
    *value += direction;
    /* The lowered step ends with an fp32 addition, which always gives 23 bits. */
    if (parameter == PROBE_RESULT_BITS)
        return *value <= 23 && published[model].reading != MOEBIT_READ_AS_FP16;
    return published[model].values[parameter] != HIDDEN;
}

TEST(the_least_change_of_any_parameter_is_noticed_and_measured)
{
    for (int i = 0; i < COUNT(published) * PROBE_PARAMETER_COUNT * 2; i++) {
        int model = i / 2 / PROBE_PARAMETER_COUNT;
        if (!alter(model, (probe_parameter)(i / 2 % PROBE_PARAMETER_COUNT), i % 2 ? 1 : -1))
            continue;
        simulate(published[model].capability);
        simulated.alter_plan = use_altered;
        probe_finding finding = measure_named(published[model].name, (uint64_t)i);
        expect_fit(&finding.fit, published[model].reading, altered);
        assert_int_equal(finding.outcome, PROBE_DIFFERS);
        assert_false(finding.models & PROBE_MODEL_BIT(simulated.accumulate));
        assert_null(strstr(finding.detail, "layout"));
    }
}

TEST(sums_of_4_are_told_from_sums_of_16)
{
    for (int four = 0; four < 2; four++) {
        simulate(100);
        simulated.fours_without_c = four;
        tally = (probe_tally){0};
        const probe_finding finding = measure_named("tcgen05-nvfp4", 0);
        assert_int_equal(tally.fp4_term_products, four ? 4 : 16);
        assert_true(four ? finding.differing >= 20 : finding.differing == 0);
    }
}

static void step_by_64(moebit_dot_plan *plan)
{
    plan->tile = 0;
    plan->model.products = 64;
}

TEST(a_step_of_96_is_told_from_one_of_64_and_one_of_32)
{
    simulate(103);
    probe_finding finding = measure_named("tcgen05-nvfp4-k96", 0);
    assert_int_equal(finding.outcome, PROBE_AGREES);
    expect_fit(&finding.fit, MOEBIT_READ_GROUPED, (int[]){96, 16, 35, 23, HIDDEN});
    simulated.alter_plan = step_by_64;
    finding = measure_named("tcgen05-nvfp4-k96", 0);
    assert_int_equal(finding.outcome, PROBE_DIFFERS);
    expect_fit(&finding.fit, MOEBIT_READ_GROUPED, (int[]){64, 16, 35, 23, HIDDEN});
}

static void align_on_products(moebit_dot_plan *plan)
{
    plan->reading = MOEBIT_READ_NATIVE;
    plan->model = (moebit_mma_model){64, 1, 29, 20, -128};
}

TEST(another_rule_with_other_parameters_is_measured)
{
    simulate(120);
    simulated.alter_plan = align_on_products;
    probe_finding finding = measure_named("mma-mxfp4", 0);
    expect_fit(&finding.fit, MOEBIT_READ_NATIVE, (int[]){64, 1, 29, 20, -128});
}

static void saturate(const moebit_tensor *results)
{
    float *d = results->data;
    for (int64_t i = 0; i < results->shape[0]; i++)
        d[i] = isinf(d[i]) ? copysignf(FLT_MAX, d[i]) : d[i];
}

static void swap_neighbours(const moebit_tensor *results)
{
    float *d = results->data, first = d[0];
    d[0] = d[1];
    d[1] = first;
}

TEST(what_no_parameter_explains_is_reported_as_such)
{
    simulate(100);
    simulated.alter_results = saturate;
    probe_finding finding = measure_named("tcgen05-mxfp8", 0);
    assert_true(finding.differing > 0 && finding.fit.misses == finding.differing);
    assert_int_equal(finding.fit.values[PROBE_GRID_BITS], 25);

    simulated.alter_results = swap_neighbours;
    finding = measure_named("tcgen05-nvfp4", 0);
    assert_int_equal(finding.fit.misses, 2);
    assert_non_null(strstr(finding.detail, "layout"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_architecture_is_told_from_the_others),
        cmocka_unit_test(the_answer_does_not_come_from_the_capability),
        cmocka_unit_test(the_published_parameters_are_found),
        cmocka_unit_test(the_least_change_of_any_parameter_is_noticed_and_measured),
        cmocka_unit_test(sums_of_4_are_told_from_sums_of_16),
        cmocka_unit_test(a_step_of_96_is_told_from_one_of_64_and_one_of_32),
        cmocka_unit_test(another_rule_with_other_parameters_is_measured),
        cmocka_unit_test(what_no_parameter_explains_is_reported_as_such),
    };
    return RUN_ON_REF(tests);
}
