/* Finalize across ranks, against moebit_finalize() with all ranks' rows in one call. */
#include "tests/comm/finalize_args.h"
#include "tests/comm/suites.h"
#include "tests/support/samples.h"

enum {
    HIDDEN = 40,
    TOP_K = 3,
    ROWS = 12
};

static const int token_counts[] = {5, 1, 0, 17};

static moebit_tensor of_rank(moebit_tensor stack, int rank)
{
    return moebit_tensor_2d(slice(stack, rank, 1).data, stack.dtype, stack.shape[1],
                            stack.shape[2]);
}

static moebit_tensor new_map(moebit_tensor map)
{
    for (int64_t i = 0; i < rows_of(map) * TOP_K; i++)
        set(map, i / TOP_K, i % TOP_K, (float)random_between(-1, ROWS - 1));
    return map;
}

static void all_reduce(moebit_finalize_variant variant, bool plain, const char *numerics,
                       int tokens, sample_kind kind)
{
    describe("%s, %s, %d tokens on %d ranks", moebit_choice_name("finalize_variant", (int)variant),
             numerics, tokens, ranks);
    moebit_finalize_args whole = new_finalize_args(variant, plain, tokens, HIDDEN), got[MAX_RANKS];
    whole.numerics = numerics_of(numerics);
    whole.rows = sample(new_stack(MOEBIT_DTYPE_BF16, ranks, ROWS, HIDDEN + 8), kind);
    whole.row_map = new_map(new_stack(MOEBIT_DTYPE_I32, ranks, tokens, TOP_K));
    whole.weights = uniform(new_matrix(MOEBIT_DTYPE_F32, tokens, TOP_K), 0.1f, 1);
    whole.shared_output = sample(new_stack(MOEBIT_DTYPE_BF16, ranks, tokens, HIDDEN), kind);
    assert_ok(moebit_finalize(context, &whole));
    EACH_PLAYED (rank) {
        moebit_finalize_args args = got[rank] = with_fresh_outputs(whole, tokens);
        args.rows = of_rank(whole.rows, rank);
        args.row_map = of_rank(whole.row_map, rank);
        args.shared_output = of_rank(whole.shared_output, rank);
        if (!plain) /* the residual is updated in place */
            args.residual = args.residual_out = got[rank].residual_out = copy_of(whole.residual);
        stage_finalize(&args);
        assert_started(moebit_finalize_all_reduce(comms[rank], &args));
    }
    wait_for_all();
    EACH_PLAYED (rank)
        assert_same_outputs(got[rank], whole, (moebit_range){0, tokens});
}

TEST(the_three_all_reduces_give_the_bits_of_one_call)
{
    static const char *const numerics[] = {"exact", "trtllm subnormals=flush",
                                           "cutedsl rank_sum=two_lanes", "cutedsl rank_sum=switch"};
    for (int i = 0; i < COUNT(numerics) * COUNT(token_counts); i++) {
        const char *choice = numerics[i / COUNT(token_counts)];
        const int tokens = token_counts[i % COUNT(token_counts)];
        const sample_kind kind = (sample_kind)(i % SAMPLE_KINDS);
        all_reduce(MOEBIT_FINALIZE_TRTLLM_ALLREDUCE, false, choice, tokens, kind);
        all_reduce(MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE, false, choice, tokens, kind);
        all_reduce(MOEBIT_FINALIZE_EXPERT_NORM, true, choice, tokens, kind);
        all_reduce(MOEBIT_FINALIZE_EXPERT_NORM, false, choice, tokens, kind);
    }
}

/* A rank's share of the rows, and then others that must not be read. */
static moebit_tensor share_first(moebit_tensor tensor, moebit_range own)
{
    const moebit_tensor padded = new_matrix(tensor.dtype, own.count + 2, TOP_K);
    for (int64_t i = 0; i < own.count * TOP_K; i++)
        set_code(padded, i / TOP_K, i % TOP_K, get_code(tensor, own.first + i / TOP_K, i % TOP_K));
    return padded;
}

static void all_gather(moebit_finalize_variant variant, int tokens, sample_kind kind)
{
    describe("%s, %d tokens on %d ranks", moebit_choice_name("finalize_variant", (int)variant),
             tokens, ranks);
    moebit_finalize_args whole = new_finalize_args(variant, false, tokens, HIDDEN), got[MAX_RANKS];
    whole.rows = sample(new_matrix(MOEBIT_DTYPE_BF16, ROWS, HIDDEN), kind);
    whole.row_map = new_map(new_matrix(MOEBIT_DTYPE_I32, tokens, TOP_K));
    whole.weights = uniform(new_matrix(MOEBIT_DTYPE_F32, tokens, TOP_K), -1, 1);
    assert_ok(moebit_finalize(context, &whole));
    EACH_PLAYED (rank) {
        got[rank] = with_fresh_outputs(whole, tokens);
        got[rank].y = kind % 2 ? ABSENT : got[rank].y;
        moebit_finalize_args args = got[rank];
        args.row_map = share_first(whole.row_map, chunk_of(tokens, rank));
        args.weights = share_first(whole.weights, chunk_of(tokens, rank));
        stage_finalize(&args);
        assert_started(moebit_finalize_all_gather(comms[rank], &args));
    }
    wait_for_all();
    whole.y = kind % 2 ? ABSENT : whole.y;
    EACH_PLAYED (rank)
        assert_same_outputs(got[rank], whole, (moebit_range){0, tokens});
}

TEST(the_all_gather_gives_the_bits_of_one_rank)
{
    for (int i = 0; i < SAMPLE_KINDS * COUNT(token_counts); i++) {
        const int tokens = token_counts[i % COUNT(token_counts)];
        all_gather(MOEBIT_FINALIZE_BOUNDARY, tokens, (sample_kind)(i % SAMPLE_KINDS));
        all_gather(MOEBIT_FINALIZE_TRTLLM, tokens, (sample_kind)(i % SAMPLE_KINDS));
    }
}

int test_fused_forms(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_three_all_reduces_give_the_bits_of_one_call),
        cmocka_unit_test(the_all_gather_gives_the_bits_of_one_rank),
    };
    return RUN_ON_CPU(tests);
}
