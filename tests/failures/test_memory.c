/* A failed allocation at every site of every command. Optional arguments: how many callers tell
 * sites apart, and a pattern for the tests to run. */
#include "tests/failures/command.h"
#include "tests/support/allocations.h"

#include <stdlib.h>
#include <time.h>

#define SMALL " --shape 64,32,4,2 --tokens 2 "
#define TO_FILE " -o out/file "

#define USUAL_CALLERS 4

static int callers = USUAL_CALLERS;

static void check(bool refused)
{
    expect_usual_or_refused(2, refused ? "memory" : NULL);
}

static void try_uses(const use *uses, int count, int depth)
{
    for (int i = 0; i < count; i++) {
        const clock_t start = clock();
        begin_use(uses[i]);
        int sites = fail_at_every_site((shortage){run_use, check, depth});
        print_message("%5d new sites, %4.1f s: %s\n", sites,
                      (double)(clock() - start) / CLOCKS_PER_SEC, uses[i].line);
    }
}

TEST(making_and_running_cases)
{
    static const use uses[] = {
        {.line = "info", .varies = true},
        {.line = "info layer --json"},
        {.line = "gen quantize --data edges --json" SMALL TO_FILE},
        {.line = "gen finalize --poison" SMALL TO_FILE},
        {.line = "gen dot --strict" SMALL TO_FILE},
        {.line = "run balance --json" TO_FILE},
        {.line = "run layer --stages --numerics hopper --backend ref" TO_FILE},
        {.line = "run layer --results-only --set shards=2 --set swiglu_limit=7" TO_FILE},
        {.line = "gen moe --set weight_layout=cutlass --set activation=swiglu_oai" SMALL TO_FILE},
        {.line = "run unaligned" TO_FILE},
        {.line = "gen moe --strict" SMALL TO_FILE},
    };
    try_uses(uses, COUNT(uses), callers);
}

TEST(running_on_ranks)
{
    static const use uses[] = {
        {.line = "run layer --ranks 2 --parallel ep --set num_redundant_experts=2" TO_FILE},
        {.line = "run layer --ranks 2 --parallel tep" TO_FILE},
        {.line = "run layer --ranks 2 --parallel tp" TO_FILE},
        {.line = "run layer --ranks 2 --parallel sp" TO_FILE},
        {.line = "run layer --ranks 2 --parallel ep_per_route" TO_FILE},
        {.line = "run layer --ranks 2 --parallel hybrid" TO_FILE},
    };
    try_uses(uses, COUNT(uses), callers);
}

TEST(judging_and_searching)
{
    static const use uses[] = {
        {.line = "check other"}, /* first, since its verdict needs the most to go right */
        {.line = "check cases --json"},
        {.line = "check wrong-codes --json --html out/file", .status = 1},
        {.line = "check wrong-sum", .status = 1},
        {.line = "check wrong-gemm --json", .status = 1},
        {.line = "fuzz quantize --against recipe=vllm_ref --trials 4 --json -o out/file",
         .status = 1},
        {.line = "shrink codes --command false --trials 1" TO_FILE},
        {.line = "shrink layer --against combine=atomic --trials 8 --json" TO_FILE},
        {.line = "selftest --op moe --rounds 3 --backend cpu --json", .varies = true},
        {.line = "selftest --op dot --rounds 9 --plant sm80 --save out --backend cpu --json",
         .status = 1},
    };
    try_uses(uses, COUNT(uses), callers);
}

TEST(reading_checkpoints)
{
    static const use uses[] = {
        {.line = "lint model --json"},
        {.line = "import model --format nvfp4 --tokens 1 --experts 0,2 --json" TO_FILE},
        {.line = "check imported --checkpoint model --json"},
    };
    try_uses(uses, COUNT(uses), callers);
}

/* These are slow, so by default only calls of the allocator that no use above has made fail. */
TEST(measuring)
{
    static const use uses[] = {
        {.line = "probe --only mma-e4m3 --only round_bf16 --json -o out", .varies = true},
        {.line = "bench --rounds 1 --no-baselines --json" SMALL, .varies = true},
        {.line = "bench --op exchange --ranks 2 --rounds 1 --json" SMALL, .varies = true},
    };
    try_uses(uses, COUNT(uses), callers > USUAL_CALLERS ? callers : 1);
}

int __wrap_main(int count, char **words) /* NOLINT(bugprone-reserved-identifier) */
{
    if (count > 1)
        callers = (int)strtol(words[1], NULL, 10);
    if (count > 2)
        cmocka_set_test_filter(words[2]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(making_and_running_cases),
        cmocka_unit_test(running_on_ranks),
        cmocka_unit_test(judging_and_searching),
        cmocka_unit_test(reading_checkpoints),
        cmocka_unit_test(measuring),
    };
    return cmocka_run_group_tests(tests, make_inputs, leave_directory);
}
