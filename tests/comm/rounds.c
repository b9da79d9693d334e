/* One comm and one copy of the weights through many calls of every scheme and size. */
#include "tests/comm/split.h"
#include "tests/comm/suites.h"

enum {
    ROUNDS = 1000,
    TOKENS = 10,
    MAX_SCHEMES = 16
};

/* Gives each rank's y. */
static void run_tokens(const whole_layer *l, moebit_scheme scheme, moebit_weights *const *weights,
                       const moebit_range *tokens, moebit_tensor *ys)
{
    const moebit_parallel parallel = scheme_of(scheme);
    EACH_PLAYED (rank) {
        moebit_moe_args args = l->moe;
        args.weights = weights[rank];
        args.x = copy_of(rows_in(args.x, tokens[rank]));
        args.topk_ids = copy_of(rows_in(args.topk_ids, tokens[rank]));
        args.topk_weights = copy_of(rows_in(args.topk_weights, tokens[rank]));
        args.y = ys[rank] = new_like(args.x);
        stage(&args.x), stage(&args.topk_ids), stage(&args.topk_weights), stage(&args.y);
        assert_started(moebit_parallel_moe(comms[rank], &parallel, &args));
    }
    wait_for_all();
}

static moebit_range some_tokens(void)
{
    const int count = random_between(0, 7) == 0 ? TOKENS / 2 : random_between(0, 2);
    return (moebit_range){random_between(0, TOKENS - count), count};
}

/* A token's row depends neither on its batch nor on earlier ones. */
TEST(rounds_of_changing_schemes_and_token_counts_leave_nothing_stale)
{
    const whole_layer l = new_whole_layer(format_pairs[0], 0, TOKENS, "exact");
    moebit_weights *weights[MAX_SCHEMES][MAX_RANKS];
    moebit_tensor whole[MAX_SCHEMES][MAX_RANKS], ys[MAX_RANKS];
    moebit_range tokens[MAX_RANKS];
    assert_in_range(choice_count("scheme"), 1, MAX_SCHEMES);
    EACH_RANK (rank)
        tokens[rank] = (moebit_range){0, TOKENS};
    EACH_CHOICE (scheme, scheme) {
        const moebit_parallel parallel = scheme_of(scheme);
        EACH_PLAYED (rank)
            assert_started(moebit_parallel_weights_create(comms[rank], &parallel, &l.weights,
                                                          &weights[scheme][rank]));
        run_tokens(&l, parallel.scheme, weights[scheme], tokens, whole[scheme]);
    }
    for (int round = 0; round < ROUNDS; round++) {
        const moebit_scheme scheme = RANDOM_CHOICE(scheme);
        describe("round %d, %s on %d ranks", round, moebit_choice_name("scheme", (int)scheme),
                 ranks);
        EACH_RANK (rank)
            tokens[rank] = rank == 0 || has_own_tokens(scheme) ? some_tokens() : tokens[0];
        run_tokens(&l, scheme, weights[scheme], tokens, ys);
        EACH_PLAYED (rank)
            assert_same("y", ys[rank], rows_in(whole[scheme][rank], tokens[rank]));
    }
    EACH_CHOICE (scheme, scheme)
        EACH_PLAYED (rank)
            moebit_weights_destroy(device, weights[scheme][rank]);
}

int test_rounds(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rounds_of_changing_schemes_and_token_counts_leave_nothing_stale),
    };
    return RUN_ON_CPU(tests);
}
