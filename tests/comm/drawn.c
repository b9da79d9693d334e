/* Layers with every option drawn at random, as for `moebit selftest`, across emulated ranks. */
#include "tests/case/cases.h"
#include "validate/ops/ops.h"
#include "validate/selftest/selftest.h"

#include <string.h>

enum {
    ROUNDS = 700,
    LEAST_COMPARED = 120
};

/* The limits that docs/how-to/run-across-ranks.md states. Any other refusal is a fault. */
static const char *const limits[] = {"holds all experts",
                                     "runs from quantize or gemm1",
                                     "too few for",
                                     "cannot be sliced",
                                     "slices of whole blocks",
                                     "for the shards",
                                     "needs whole rows",
                                     "is an all-reduce",
                                     "arrival does not apply",
                                     "weighted and quantized",
                                     "does not run across ranks",
                                     "shared weights exclude"};

/* NULL if the case is beyond a limit. */
static moebit_file *across(moebit_file *file, const char *keys)
{
    moebit_file *result = NULL;
    if (moebit_case_run(context, with_keys(file, keys), NULL, &result, &error) == MOEBIT_OK)
        return result;
    for (int i = 0; i < COUNT(limits); i++)
        if (strstr(error.message, limits[i]))
            return NULL;
    fail_case("%s: %s", keys, error.message);
}

/* Closes `got`. Whether there was anything to compare. */
static bool compare(moebit_file *got, const moebit_file *want)
{
    static const char *const outputs[] = {"out.y", "out.residual", "out.norm"};
    const bool both = got && want;
    for (int i = 0; both && i < COUNT(outputs); i++)
        if (moebit_file_find(want, outputs[i]) &&
            !same_bytes(view_of(got, outputs[i]), view_of(want, outputs[i])))
            fail_case("%s differs under %s", outputs[i], moebit_file_get(got, "parallel"));
    moebit_file_close(got);
    return both;
}

static bool check_layer(moebit_file *file)
{
    /* An atomic sum goes by slot, and a token's index on its rank chooses among replicas. */
    if (moebit_file_get(file, "num_redundant_experts"))
        with_keys(file, "atomic_order=slot");
    moebit_file *unsplit = NULL;
    if (moebit_case_run(context, file, NULL, &unsplit, &error) != MOEBIT_OK)
        return false;
    const bool compared = compare(across(file, "parallel=ep_per_route ranks=2"), unsplit);
    compare(across(file, "parallel=sp_per_route ranks=3"), unsplit);
    moebit_file *ep = across(file, "parallel=ep ranks=2");
    compare(across(file, "parallel=sp"), ep);
    moebit_file_close(across(file, "parallel=tep"));
    moebit_file_close(across(file, "parallel=tp"));
    moebit_file_close(ep);
    moebit_file_close(unsplit);
    return compared;
}

TEST(per_route_has_one_ranks_bits_and_sp_those_of_ep)
{
    const moebit_selftest_group suite = {.name = "moe", .operation = &moebit_moe_operation};
    int compared = 0;
    for (int number = 0; number < ROUNDS; number++) {
        describe("round %d", number);
        moebit_round round;
        if (moebit_draw_round(&suite, 0, number, &round, &error) == MOEBIT_OK)
            compared += check_layer(round.generator.file);
        moebit_file_close(round.generator.file);
    }
    assert_in_range(compared, LEAST_COMPARED, ROUNDS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(per_route_has_one_ranks_bits_and_sp_those_of_ep)};
    return RUN_WITH_FILES_ON_CPU(tests);
}
