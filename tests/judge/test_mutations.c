/* The mutation suite. The judge's limits were set with seeds 1 to 3, 100, 200, 300 and 400, and
 * this measures with another. Usage: test_judge_mutations [SEED [VARIANTS [SPACING]]] */
#include "moebit/judge.h"
#include "moebit/suite.h"
#include "tests/judge/kernel.h"

#include <stdio.h>
#include <stdlib.h>

/* One variant in so many. This and the lists' lengths are odd, so that each case gets odd and even
 * seeds, which give other ties. */
#define COSTLY_SPACING 13

/* With these, the results must be those of the README and docs/explanation/status.md. */
enum {
    DEFAULT_SEED = 500,
    DEFAULT_VARIANTS = 500,
    DOCUMENTED_FAULTS = 59,
    DOCUMENTED_UNDECIDED = 3
};

static uint64_t seed = DEFAULT_SEED;
static int variants = DEFAULT_VARIANTS;
static int preset_spacing = 23;

/* Each fault, and the case of the suite that it is run on. Words after an id name one of its
 * forms. */
static const struct mutation {
    const char *fault;
    const char *inputs;
} mutations[] = {
    {"S1", "strict-factor"},
    {"S2", "strict-factor"},
    {"S3", "strict-factor"},
    {"S4", "dense-divisors"},
    {"S5", "dense-uncalibrated"},
    {"S5 to zero", "dense-uncalibrated"},
    {"S6", "ranks-ep"},
    {"S6 of ones", "ranks-tep-norm"},
    {"S7", "edges-nvfp4"},
    {"S8", "dense-fp8-block"},
    {"S9", "dense-fp8-block"},
    {"Q1", "strict-factor"},
    {"Q2", "strict-factor"},
    {"Q3", "strict-factor"},
    {"Q4", "strict-factor"},
    {"Q5", "strict-factor"},
    {"Q6", "strict-factor"},
    {"Q7", "edges-fp8-tensor"},
    {"Q8", "quantize-fp8-block"},
    {"L1", "strict-factor"},
    {"L2", "strict-factor"},
    {"L3", "dense-square"},
    {"L4", "dense-square"},
    {"L5", "strict-factor"},
    {"P1", "dense-swizzled-tokens"},
    {"P2", "strict-tile-edge"},
    {"P3", "strict-one-token"},
    {"P3", "dense-square"},
    {"P3", "ranks-ep"},
    {"P4", "dense-top1"},
    {"G1", "strict-tail"},
    {"G1 in gemm2", "strict-tail"},
    {"G2", "strict-factor"},
    {"G3", "strict-factor"},
    {"G4", "dense-deepseek"},
    {"G4", "finalize-padded"},
    {"R1", "dense-deepseek"},
    {"R1 twice", "strict-factor"},
    {"R2", "route-bias"},
    {"R3", "dense-deepseek"},
    {"R4", "route-negative"},
    {"R4", "edges-nvfp4"},
    {"R5", "dense-square"},
    {"R6", "dense-llama4"},
    {"R7", "strict-factor"},
    {"A1", "strict-clamp"},
    {"A2", "strict-situ"},
    {"A3", "strict-clamp"},
    {"A4", "strict-factor"},
    {"D1", "dense-second-rank"},
    {"D1", "ranks-ep"},
    {"D1", "ranks-tep-norm"},
    {"D2", "ranks-ep"},
    {"D3", "dense-gpt-oss"},
    {"N1", "norm-quiet"},
    {"N1 outside", "norm-quiet"},
    {"N2", "norm-centered"},
    {"N3", "norm-quiet"},
    {"N4", "ranks-tep-norm"},
};

static moebit_file *suite_case(const char *name, uint64_t draw)
{
    int index = 0;
    while (index < moebit_suite_count() && strcmp(moebit_suite_name(index), name) != 0)
        index++;
    moebit_file *file = NULL;
    assert_done(moebit_suite_case(index, draw, &file, &error));
    return file;
}

/* Runs the kernel in a style of its own, and closes the file. */
static moebit_judgement *judged(moebit_file *file, const char *fault, uint64_t draw)
{
    begin_test(); /* to free the last kernel's memory */
    for (uint64_t i = 0; i < draw % 4001 * 9; i++)
        random_bits();
    style how = random_style();
    assert_true(run_kernel(file, &how, fault));
    moebit_judgement *judgement = NULL;
    assert_done(moebit_judge(context, file, NULL, &judgement, &error));
    moebit_file_close(file);
    return judgement;
}

static const char *causes_of(const moebit_judgement *judgement)
{
    char *text = scratch(32);
    for (int i = 0; i < judgement->cause_count; i++)
        snprintf(text + strlen(text), 5, " %s", judgement->causes[i]->id);
    return *text ? text : " none";
}

static bool names(const moebit_judgement *judgement, const char *fault)
{
    for (int i = 0; i < judgement->cause_count && i < 3; i++)
        if (strlen(judgement->causes[i]->id) == strcspn(fault, " ") &&
            strncmp(judgement->causes[i]->id, fault, strcspn(fault, " ")) == 0)
            return true;
    return false;
}

TEST(planted_faults_are_caught_and_named)
{
    int caught = 0, named = 0;
    for (int i = 0; i < COUNT(mutations); i++) {
        const struct mutation *at = &mutations[i];
        moebit_judgement *judgement =
            judged(suite_case(at->inputs, seed), at->fault, 100 * seed + (uint64_t)i);
        bool wrong = judgement->verdict == MOEBIT_VERDICT_WRONG;
        bool right_cause = wrong && names(judgement, at->fault);
        if (!right_cause)
            print_message("%s on %s is %s, causes%s: %s\n", at->fault, at->inputs,
                          moebit_verdict_name(judgement->verdict), causes_of(judgement),
                          judgement->detail);
        moebit_judgement_destroy(judgement);
        caught += wrong;
        named += right_cause;
    }
    print_message("%d faults: %d caught, %d with the right cause in the first three\n",
                  COUNT(mutations), caught, named);
    if (seed == DEFAULT_SEED) {
        assert_int_equal(COUNT(mutations), DOCUMENTED_FAULTS);
        assert_int_equal(caught, DOCUMENTED_FAULTS);
        assert_int_equal(named, DOCUMENTED_FAULTS);
    }
    assert_true(100 * caught >= 95 * COUNT(mutations));
    assert_true(100 * named >= 90 * COUNT(mutations));
}

/* A preset that a case names is where the search starts, and changes what lies between the steps.
 * Each fault meets TRT-LLM's and some of the others; with a SPACING of 1 all, and with 0 none. */
TEST(every_fault_is_named_under_every_preset)
{
    const char *const *presets = moebit_choices("preset");
    int runs = 0, missed = 0;
    if (preset_spacing == 0) {
        skip();
        return; /* cmocka does not tell the analyzer that skip() ends the test */
    }
    for (int i = 0; i < COUNT(mutations); i++)
        for (int preset = 1; presets[preset]; preset++) {
            const struct mutation *at = &mutations[i];
            if (preset != MOEBIT_PRESET_TRTLLM && (i + preset) % preset_spacing != 0)
                continue;
            moebit_file *file = suite_case(at->inputs, seed);
            assert_done(moebit_file_set(file, "numerics", presets[preset], &error));
            /* The kernel takes the widest input scale, whatever the preset does. */
            if (moebit_file_find(file, "w2_input_scale"))
                with_keys(file, "input_scales=max");
            moebit_judgement *judgement = judged(file, at->fault, 100 * seed + (uint64_t)i);
            if (judgement->verdict != MOEBIT_VERDICT_WRONG || !names(judgement, at->fault)) {
                print_message("%s on %s under %s is %s, causes%s\n", at->fault, at->inputs,
                              presets[preset], moebit_verdict_name(judgement->verdict),
                              causes_of(judgement));
                missed++;
            }
            moebit_judgement_destroy(judgement);
            runs++;
        }
    print_message("%d runs under other presets: %d missed\n", runs, missed);
    assert_in_range(missed, 0, seed == DEFAULT_SEED ? 0 : runs / 20);
}

TEST(faults_outside_the_catalogue_are_wrong_and_located)
{
    static const char *const faults[][3] = {
        {"3% too large", "slope 1.0", "dense-square"},
        {"last columns unwritten", "columns 120-127", "dense-square"},
        {"two tokens exchanged", "holds the result of token", "dense-square"},
        {"one expert doubled", "terms of expert 1 are multiplied by 2;", "strict-nvfp4"},
        {"next expert's alpha", "right but for a factor for each expert", "dense-square"},
        {"weights of other slots", "right but for other weights (token", "dense-square"},
        {"neighbours exchanged", "holds column c XOR 1;", "dense-square"},
        {"row offset", "moved by +8 columns", "strict-factor"},
        {"input added", "1 times its input is added", "dense-square"},
        {"output not cleared", "0.5 times the result of token", "dense-square"},
        {"nothing stored", "wrong and all zeros", "strict-factor"},
        {"gate not multiplied", "7 of 7 tokens are wrong; worst at", "strict-factor"},
    };
    for (int i = 0; i < COUNT(faults); i++) {
        moebit_judgement *judgement =
            judged(suite_case(faults[i][2], seed), faults[i][0], seed + (uint64_t)i);
        if (judgement->verdict != MOEBIT_VERDICT_WRONG || !strstr(judgement->detail, faults[i][1]))
            fail_case("%s: %s", faults[i][0], judgement->detail);
        assert_false(judgement->cause_count > 0 && judgement->causes[0]->reproduces);
        moebit_judgement_destroy(judgement);
    }
}

TEST(legitimate_variants_raise_no_alarm)
{
    static const char *const cheap[] = {
        "strict-factor",         "strict-clamp",     "strict-situ",       "strict-weight-on-input",
        "strict-mxfp4-bf16",     "dense-square",     "dense-top1",        "dense-llama4",
        "dense-uncalibrated",    "dense-divisors",   "edges-nvfp4",       "dense-second-rank",
        "dense-swizzled-tokens", "edges-fp8-tensor", "quantize-nvfp4",    "route-bias",
        "norm-centered",         "finalize-padded",  "quantize-fp8-block"};
    static const char *const costly[] = {"dense-deepseek", "dense-gpt-oss", "dense-fp8-block",
                                         "ranks-ep", "ranks-tep-norm"};
    int verdicts[MOEBIT_VERDICT_WRONG + 1] = {0};
    for (int i = 0; i < variants; i++) {
        uint64_t draw = 1000 * seed + (uint64_t)i;
        const char *name = i % COSTLY_SPACING ? cheap[i % COUNT(cheap)]
                                              : costly[i / COSTLY_SPACING % COUNT(costly)];
        moebit_judgement *judgement = judged(suite_case(name, draw), NULL, draw);
        verdicts[judgement->verdict]++;
        if (judgement->verdict >= MOEBIT_VERDICT_UNDECIDED)
            print_message("%s, draw %d, is %s, causes%s: %s\n", name, (int)draw,
                          moebit_verdict_name(judgement->verdict), causes_of(judgement),
                          judgement->detail);
        moebit_judgement_destroy(judgement);
    }
    print_message("%d variants: %d identical, %d consistent, %d undecided, %d wrong\n", variants,
                  verdicts[0], verdicts[1], verdicts[2], verdicts[3]);
    assert_int_equal(verdicts[MOEBIT_VERDICT_WRONG], 0);
    if (seed == DEFAULT_SEED && variants <= DEFAULT_VARIANTS)
        assert_in_range(verdicts[MOEBIT_VERDICT_UNDECIDED], 0, DOCUMENTED_UNDECIDED);
    assert_true(20 * verdicts[MOEBIT_VERDICT_UNDECIDED] <= variants);
}

static int open_one_thread(void **state)
{
    (void)state;
    context = new_context(MOEBIT_BACKEND_CPU, MOEBIT_ISA_AUTO, 1);
    return context ? 0 : -1;
}

int main(int argc, char **argv)
{
    seed = argc > 1 ? strtoull(argv[1], NULL, 10) : seed;
    variants = argc > 2 ? (int)strtol(argv[2], NULL, 10) : variants;
    preset_spacing = argc > 3 ? (int)strtol(argv[3], NULL, 10) : preset_spacing;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(planted_faults_are_caught_and_named),
        cmocka_unit_test(every_fault_is_named_under_every_preset),
        cmocka_unit_test(faults_outside_the_catalogue_are_wrong_and_located),
        cmocka_unit_test(legitimate_variants_raise_no_alarm),
    };
    return cmocka_run_group_tests(tests, open_one_thread, close_backend);
}
