/* Usage: test_comm BACKEND LAUNCH TRANSPORT [SUITE...]; world.h explains the first three. */
#include "tests/comm/suites.h"
#include "tests/comm/world.h"

#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    int (*run)(void);
} suites[] = {
    {"all_to_all", test_all_to_all}, {"fused_forms", test_fused_forms}, {"schemes", test_schemes},
    {"hybrid", test_hybrid},         {"redundant", test_redundant},     {"costs", test_costs},
    {"rounds", test_rounds},         {"refusals", test_refusals}, /* last: it closes the comms */
};

static bool chosen[COUNT(suites)];

static int run_chosen(void)
{
    int failures = 0;
    for (int i = 0; i < COUNT(suites); i++)
        failures += chosen[i] ? suites[i].run() : 0;
    return failures;
}

int main(int count, char **words)
{
    int found = 0;
    for (int i = 0; i < COUNT(suites); i++) {
        chosen[i] = count == WORLD_WORDS;
        for (int word = WORLD_WORDS; word < count; word++)
            chosen[i] |= strcmp(words[word], suites[i].name) == 0;
        found += chosen[i];
    }
    if (found < count - WORLD_WORDS) {
        fputs("unknown suite\n", stderr);
        return 2;
    }
    return run_in_world(count, words, run_chosen);
}
