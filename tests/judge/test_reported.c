/* Faults that were reported in public. Each file in reported/ holds the output of a small model of
 * one, or of a correct layer, that shares no code with the library. Files with equal weights hold
 * them once. */
#include "tests/judge/verdicts.h"

#include <stdio.h>
#include <string.h>

static const struct report {
    const char *name, *weights_from;
    const char *causes; /* all of them, in order; NULL for a correct result */
    const char *words;  /* of the detail or of the first cause */
} reports[] = {
    {"nan-bias", NULL, "R8", "its bias"},
    {"h-scales-unwritten", "nan-bias", "B2 S6 P2", "never written"},
    {"input-scale-max-zeros", "nan-bias", "S6 B2 P2", "never loaded"},
    {"interleave-16-as-8", "nan-bias", "L2", "groups of 16 but are read in groups of 8"},
    {"unwritten-finite", "nan-bias", "P4", "unrelated to the inputs"},
    {"weight-scales-zero", NULL, "B2 P2", "all 0"},
    {"fp16-overflow-gemm2", "weight-scales-zero", "G3", "GEMM2's sums are FP16"},
    {"stale-rows", NULL, "P3", "stale rows"},
    {"scales-rounded-up", "stale-rows", "B1", "the weights' block scales are rounded up"},
    {"shared-weight", NULL, "E1", "multiplied by 0.4, which is 1 / routed_scaling_factor"},
    {"gated-shared", "shared-weight", "D2", "on 2 ranks"},
    {"down-scale-twice", NULL, "S4", "a factor for each expert"},
    {"padding-id", NULL, "P6", "-1 is taken as the last expert"},
    {"sqrtsoftplus-layer", NULL, "R7", "before the weights are normalized"},
    {"sqrtsoftplus-route", NULL, NULL, NULL},
    {"group-mask-zero", NULL, "R9", "masked with 0"},
    {"weight-cancels", NULL, "R10", "(score + bias) - bias"},
    {"amax-bf16", NULL, "B5", "is rounded to BF16 before its scale is taken"},
    {"mx-scale-floor", NULL, "B5", "the scale bytes are too high"},
    {"int4", NULL, NULL, NULL},
};

static moebit_file *reported(const char *name)
{
    char path[sizeof MOEBIT_TEST_DIR + 128];
    snprintf(path, sizeof path, "%s/judge/reported/%s.safetensors", MOEBIT_TEST_DIR, name);
    return opened(path);
}

TEST(each_report_gets_its_cause_and_no_other)
{
    static const char *const weights[] = {"w13", "w13_scale", "w2", "w2_scale"};
    for (const struct report *at = reports; at < reports + COUNT(reports); at++) {
        moebit_file *file = reported(at->name);
        for (int i = 0; at->weights_from && i < COUNT(weights); i++)
            copy_tensor(file, weights[i], view_of(reported(at->weights_from), weights[i]));
        const moebit_judgement *judgement = judged_with(file, false);
        describe("%s: %s", at->name, judgement->detail);
        if (!at->causes) {
            assert_true(judgement->verdict == MOEBIT_VERDICT_IDENTICAL ||
                        judgement->verdict == MOEBIT_VERDICT_CONSISTENT);
            continue;
        }
        char ids[32] = "";
        for (int i = 0; i < judgement->cause_count; i++)
            snprintf(ids + strlen(ids), 5, "%s%s", i ? " " : "", judgement->causes[i]->id);
        if (judgement->verdict != MOEBIT_VERDICT_WRONG || strcmp(ids, at->causes) != 0)
            fail_case("%s, with the causes \"%s\"", moebit_verdict_name(judgement->verdict), ids);
        const char *visits = strstr(judgement->detail, "all of them visit");
        assert_true(!visits || !strstr(visits + 1, "all of them visit"));
        if (!strstr(judgement->detail, at->words))
            assert_holds(judgement->causes[0]->description, at->words);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_report_gets_its_cause_and_no_other),
    };
    int failures = RUN_WITH_FILES_ON_CPU(tests);
    moebit_judgement_destroy(last);
    return failures;
}
