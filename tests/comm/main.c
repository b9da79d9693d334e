#include "tests/comm/suites.h"
#include "tests/comm/world.h"

static int run_all(void)
{
    int failures = test_all_to_all();
    failures += test_fused_forms();
    failures += test_schemes();
    failures += test_hybrid();
    failures += test_redundant();
    return failures + test_refusals();
}

int main(int count, char **words)
{
    return run_in_world(count, words, run_all);
}
