/* The cross-check notices what it claims to. */
#include "tests/case/cases.h"
#include "validate/selftest/selftest.h"

#include <string.h>

static moebit_selftest_group suite_named(const char *name)
{
    moebit_selftest_group suite;
    for (int i = 0; moebit_selftest_group_at(i, &suite); i++)
        if (strcmp(suite.name, name) == 0)
            return suite;
    fail_case("no suite is named %s", name);
}

static moebit_round round_of(const moebit_selftest_group *suite, uint64_t seed, int64_t number)
{
    moebit_round round;
    assert_done(moebit_draw_round(suite, seed, number, &round, &error));
    kept(round.generator.file);
    return round;
}

/* Stages 3 rows of 5 floats, writes to the byte at `offset`, and says whether that was noticed. */
static bool is_noticed(bool output, uint64_t seed, ptrdiff_t (*offset)(const moebit_tensor *))
{
    moebit_staging staging = {.context = context,
                              .buffer_checks = {true, true, 0xa5, moebit_random_seeded(seed, 0)}};
    moebit_tensor tensor = moebit_tensor_2d(scratch(60), MOEBIT_DTYPE_F32, 3, 5);
    assert_done(moebit_staging_add(&staging, "t", &tensor, output, 0, &error));
    ((uint8_t *)tensor.data)[offset(&tensor)] = 1;
    assert_done(moebit_staging_fetch(&staging, &error));
    return staging.damaged != NULL;
}

static ptrdiff_t before_first(const moebit_tensor *tensor)
{
    (void)tensor;
    return -1;
}

static ptrdiff_t last_byte(const moebit_tensor *tensor)
{
    return 4 * (2 * (tensor->row_stride ? tensor->row_stride : 5) + 5) - 1;
}

static ptrdiff_t after_last(const moebit_tensor *tensor)
{
    return last_byte(tensor) + 1;
}

static int strided_count;

static ptrdiff_t between_rows(const moebit_tensor *tensor)
{
    strided_count += tensor->row_stride > 5;
    return tensor->row_stride > 5 ? 4 * 5 : -1;
}

TEST(stray_writes_are_noticed)
{
    for (uint64_t seed = 0; seed < 20; seed++) {
        assert_false(is_noticed(true, seed, last_byte));
        assert_true(is_noticed(false, seed, last_byte));
        assert_true(is_noticed(true, seed, before_first));
        assert_true(is_noticed(true, seed, after_last));
        assert_true(is_noticed(true, seed, between_rows));
    }
    assert_in_range(strided_count, 5, 19);
}

TEST(an_unwritten_output_holds_the_poison)
{
    uint8_t bytes[4] = {0};
    moebit_staging staging = {.context = context,
                              .buffer_checks = {.guarded = true, .poison = 0xa5}};
    moebit_tensor tensor = moebit_tensor_1d(bytes, MOEBIT_DTYPE_U8, 4);
    assert_done(moebit_staging_add(&staging, "t", &tensor, true, 0, &error));
    assert_done(moebit_staging_fetch(&staging, &error));
    assert_memory_equal(bytes, "\xa5\xa5\xa5\xa5", 4);
}

TEST(a_round_depends_on_its_seed_and_number_alone)
{
    moebit_selftest_group suite = suite_named("dot");
    moebit_tensor b = view_of(round_of(&suite, 3, 41).generator.file, "b");
    assert_false(same_bytes(b, view_of(round_of(&suite, 4, 41).generator.file, "b")));
    assert_false(same_bytes(b, view_of(round_of(&suite, 3, 42).generator.file, "b")));
    assert_true(same_bytes(b, view_of(round_of(&suite, 3, 41).generator.file, "b")));
}

TEST(a_value_that_was_never_drawn_is_a_gap)
{
    moebit_selftest_group suite = suite_named("dot");
    moebit_coverage coverage = {0};
    for (int64_t number = 0; number < 400; number++) {
        moebit_round round = round_of(&suite, 0, number);
        if (round.generator.data == MOEBIT_DATA_SPREAD ||
            round.generator.settings.numerics.accumulate == MOEBIT_ACCUMULATE_SM89)
            continue;
        assert_done(
            moebit_cover(&coverage, &round, results_of(round.generator.file, true, true), &error));
    }
    assert_string_equal(moebit_find_gaps(&coverage, suite.operation).list,
                        "accumulate=sm89, spread");
}

/* In how many NVFP4 dots under `hopper`, with this data, the planted model is caught. */
static int count_caught(const char *planted, moebit_data data)
{
    moebit_subject reference = {context, "ref", NULL};
    moebit_panel panel = {reference, reference, {{context, "planted", planted}}, 1};
    int caught = 0;
    for (uint64_t seed = 0; seed < 4; seed++) {
        moebit_round round = {
            .generator = {
                .seed = seed, .shape = {"small", 512, 32, 1, 1, 0}, .tokens = 4, .data = data}};
        assert_done(moebit_case_create("dot", NULL, &round.generator.file, &error));
        with_keys(kept(round.generator.file), "numerics=hopper");
        assert_done(moebit_make_case(&round.generator, &error));
        moebit_round_result finding;
        assert_done(moebit_cross_check(&panel, &round, &finding, &error));
        kept(finding.expected);
        caught += finding.outcome == MOEBIT_DISAGREED;
    }
    return caught;
}

TEST(the_hard_data_tells_the_models_apart)
{
    static const char *const wrong[] = {"exact", "sm80", "sm100"};
    for (int i = 0; i < COUNT(wrong); i++) {
        describe("%s", wrong[i]);
        assert_int_equal(count_caught(wrong[i], MOEBIT_DATA_SPREAD), 4);
        assert_int_equal(count_caught(wrong[i], MOEBIT_DATA_CANCELLING), 4);
    }
    assert_int_equal(count_caught("sm90", MOEBIT_DATA_SPREAD), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stray_writes_are_noticed),
        cmocka_unit_test(an_unwritten_output_holds_the_poison),
        cmocka_unit_test(a_round_depends_on_its_seed_and_number_alone),
        cmocka_unit_test(a_value_that_was_never_drawn_is_a_gap),
        cmocka_unit_test(the_hard_data_tells_the_models_apart),
    };
    return RUN_WITH_FILES(tests);
}
