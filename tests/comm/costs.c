/* A rank reads its own experts, and sends the bytes that docs/how-to/run-across-ranks.md gives. */
#include "tests/comm/split.h"
#include "tests/comm/suites.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A copy of a stack of experts in which only the pages of `own` can be read. */
static moebit_tensor fenced(moebit_tensor stack, moebit_range own)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t each = (size_t)(stack.shape[1] * stack.shape[2]);
    const size_t bytes = (EXPERTS * each + page - 1) / page * page;
    uint8_t *memory = aligned_alloc(page, bytes);
    assert_non_null(memory);
    memcpy(memory, stack.data, EXPERTS * each);
    const size_t first = (size_t)own.first * each / page * page;
    assert_int_equal(mprotect(memory, bytes, PROT_NONE), 0);
    assert_int_equal(
        mprotect(memory + first, (size_t)(own.first + own.count) * each - first, PROT_READ), 0);
    stack.data = memory;
    return stack;
}

static void free_fenced(moebit_tensor stack)
{
    const size_t bytes = (size_t)(rows_of(stack) * cols_of(stack));
    assert_int_equal(mprotect(stack.data, bytes, PROT_READ | PROT_WRITE), 0);
    free(stack.data);
}

static double experts_held(int rank, moebit_parallel parallel, moebit_weights_args args,
                           moebit_range own)
{
    moebit_weights *weights = NULL;
    assert_started(moebit_weights_create(device, &args, &weights));
    const double each = (double)moebit_weights_bytes(weights) / EXPERTS;
    moebit_weights_destroy(device, weights);

    moebit_tensor *const stacks[] = {&args.w13, &args.w13_scale, &args.w2, &args.w2_scale};
    for (int i = 0; i < COUNT(stacks); i++)
        *stacks[i] = fenced(*stacks[i], own);
    assert_started(moebit_parallel_weights_create(comms[rank], &parallel, &args, &weights));
    const double held = (double)moebit_weights_bytes(weights) / each;
    moebit_weights_destroy(device, weights);
    for (int i = 0; i < COUNT(stacks); i++)
        free_fenced(*stacks[i]);
    return held;
}

TEST(a_rank_reads_and_holds_only_its_own_experts)
{
    const whole_layer l = new_whole_layer(format_pairs[0], 0, 1, "exact");
    moebit_parallel parallel = scheme_of(MOEBIT_SCHEME_TEP);
    for (int slices = 1; slices <= 2 && ranks % slices == 0; slices++) {
        parallel.tp_size = slices;
        EACH_PLAYED (rank) {
            const moebit_range own = dealt(EXPERTS, ranks / slices, rank % (ranks / slices));
            const double held = experts_held(rank, parallel, l.weights, own);
            assert_int_equal((int)(held * slices + 0.25), own.count);
        }
    }
}

static int64_t padded(int64_t bytes)
{
    return (bytes + 15) / 16 * 16;
}

static int64_t bytes_sent_by(int rank)
{
    moebit_traffic traffic = {.size = sizeof traffic};
    assert_int_equal(moebit_comm_traffic(comms[rank], &traffic), MOEBIT_OK);
    return traffic.bytes_sent;
}

/* The rows that go from one rank to another. */
static int64_t rows_between(const whole_layer *l, moebit_scheme scheme, int source, int target)
{
    const moebit_range tokens =
        has_own_tokens(scheme) ? tokens_of(scheme, l->tokens, source) : chunk_of(l->tokens, source);
    const moebit_range experts = dealt(EXPERTS, ranks, target);
    int64_t rows = 0;
    for (int64_t token = tokens.first; token < tokens.first + tokens.count; token++) {
        int routes = 0;
        for (int slot = 0; slot < TOP_K; slot++) {
            const int64_t id = (int64_t)get(l->moe.topk_ids, token, slot);
            routes += id >= experts.first && id < experts.first + experts.count;
        }
        rows += IS_ONE_OF(scheme, MOEBIT_SCHEME_EP_PER_ROUTE, MOEBIT_SCHEME_SP_PER_ROUTE)
                    ? routes
                    : routes > 0;
    }
    return source == target ? 0 : rows;
}

static int64_t bytes_due(const whole_layer *l, moebit_scheme scheme, int rank)
{
    const int64_t answer = 2 * l->hidden, own = chunk_of(l->tokens, rank).count;
    const int64_t gathered = has_own_tokens(scheme) ? 0 : (ranks - 1) * own * answer;
    if (scheme == MOEBIT_SCHEME_TEP || scheme == MOEBIT_SCHEME_TP)
        return (l->tokens - own) * answer + gathered;
    const int64_t slots =
        IS_ONE_OF(scheme, MOEBIT_SCHEME_EP_PER_ROUTE, MOEBIT_SCHEME_SP_PER_ROUTE) ? 1 : TOP_K;
    const int64_t token = padded(l->hidden / 2) + padded(l->hidden / 16) + 2 * padded(4 * slots);
    int64_t bytes = gathered;
    EACH_RANK (other)
        bytes += rows_between(l, scheme, rank, other) * token +
                 rows_between(l, scheme, other, rank) * answer;
    return bytes;
}

TEST(each_scheme_sends_the_bytes_of_its_formula)
{
    const whole_layer l = new_whole_layer(format_pairs[0], 1, 13, "exact");
    EACH_CHOICE (scheme, scheme) {
        if (scheme == MOEBIT_SCHEME_HYBRID) /* see hybrid.c */
            continue;
        moebit_weights *weights[MAX_RANKS];
        moebit_finalize_args got;
        int64_t before[MAX_RANKS];
        EACH_PLAYED (rank) {
            before[rank] = bytes_sent_by(rank);
            assert_started(start_split(&l, scheme_of(scheme), rank, &weights[rank], &got));
        }
        wait_for_all();
        EACH_PLAYED (rank) {
            moebit_weights_destroy(device, weights[rank]);
            assert_int_equal(bytes_sent_by(rank) - before[rank], bytes_due(&l, scheme, rank));
        }
    }
}

int test_costs(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_reads_and_holds_only_its_own_experts),
        cmocka_unit_test(each_scheme_sends_the_bytes_of_its_formula),
    };
    return RUN_ON_CPU(tests);
}
