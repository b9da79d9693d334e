/* What one rank gets wrong fails on all, writes nothing, and leaves the ranks in step. */
#include "tests/comm/split.h"
#include "tests/comm/suites.h"
#include "tests/support/samples.h"

enum {
    MAX_TOKENS = 2,
    WIDTH = 4
};

static moebit_dispatch_args good_dispatch(int64_t tokens)
{
    moebit_dispatch_args args;
    moebit_dispatch_defaults(&args, sizeof args);
    args.num_experts = EXPERTS;
    args.max_tokens = MAX_TOKENS;
    args.payload_count = 1;
    args.topk_ids = new_matrix(MOEBIT_DTYPE_I64, tokens, 2);
    fill(args.topk_ids, 0);
    args.payloads[0].sent = new_matrix(MOEBIT_DTYPE_U8, tokens, WIDTH);
    fill(args.payloads[0].sent, 1);
    args.payloads[0].received = new_stack(MOEBIT_DTYPE_U8, ranks, MAX_TOKENS, WIDTH);
    return args;
}

static moebit_status start_dispatch(int rank, moebit_dispatch_args args)
{
    stage(&args.topk_ids);
    stage(&args.payloads[0].sent);
    stage(&args.payloads[0].received);
    return started_by(rank, moebit_dispatch(comms[rank], &args));
}

static moebit_status start_combine(int rank, int64_t hidden)
{
    moebit_combine_rows_args args;
    moebit_combine_rows_defaults(&args, sizeof args);
    args.payload = new_stack(MOEBIT_DTYPE_F32, ranks, MAX_TOKENS, hidden);
    args.y = new_matrix(MOEBIT_DTYPE_F32, 1, hidden);
    stage(&args.payload);
    stage(&args.y);
    return started_by(rank, moebit_combine_rows(comms[rank], &args));
}

/* The last rank makes the call `odd`. */
static void assert_dispatch_fails(moebit_dispatch_args odd, const char *words)
{
    moebit_status started[MAX_RANKS];
    moebit_dispatch_args calls[MAX_RANKS];
    EACH_PLAYED (rank) {
        calls[rank] = rank == ranks - 1 ? odd : good_dispatch(1);
        started[rank] = start_dispatch(rank, calls[rank]);
    }
    assert_all_fail(started, MOEBIT_INVALID, words);
    EACH_PLAYED (rank)
        assert_untouched("received", calls[rank].payloads[0].received);
}

TEST(dispatch_refuses_too_many_tokens_and_ids_that_nobody_owns)
{
    assert_dispatch_fails(good_dispatch(MAX_TOKENS + 1), "3 tokens exceed max_tokens (2)");
    const int64_t ids[] = {EXPERTS, -2, (int64_t)1 << 32};
    for (int i = 0; i < COUNT(ids); i++) {
        const moebit_dispatch_args args = good_dispatch(2);
        set_code(args.topk_ids, 1, 1, (uint64_t)ids[i]);
        assert_dispatch_fails(args, "token 1 has the expert id");
    }
    moebit_dispatch_args args = good_dispatch(1);
    args.id_payload = 0;
    assert_dispatch_fails(args, "payload 0 is U8; it must be I32");
    args.size = 0;
    assert_dispatch_fails(args, "call its defaults function");
}

TEST(calls_out_of_phase_are_refused)
{
    moebit_status started[MAX_RANKS];
    EACH_PLAYED (rank)
        started[rank] = start_combine(rank, WIDTH);
    assert_all_fail(started, MOEBIT_INVALID, "no dispatch to combine");
    EACH_PLAYED (rank) {
        assert_started(start_dispatch(rank, good_dispatch(1)));
        expect_on_device(moebit_barrier(comms[rank]), MOEBIT_INVALID, "has not been waited for");
    }
    wait_for_all();
    EACH_PLAYED (rank)
        started[rank] =
            rank == 0 ? start_dispatch(rank, good_dispatch(1)) : start_combine(rank, WIDTH);
    assert_all_fail(started, MOEBIT_INVALID, "has not been combined");
    if (ranks > 1) {
        EACH_PLAYED (rank)
            started[rank] = start_combine(rank, rank == 1 ? WIDTH + 1 : WIDTH);
        assert_all_fail(started, MOEBIT_INVALID, "disagree about the hidden size");
    }
    EACH_PLAYED (rank)
        assert_started(start_combine(rank, WIDTH));
    wait_for_all();
}

/* The last rank has the layer `odd` and its scheme. */
static void assert_layer_fails(const whole_layer *l, moebit_parallel parallel,
                               const whole_layer *odd, moebit_parallel odd_parallel,
                               const char *words)
{
    moebit_status started[MAX_RANKS];
    moebit_weights *weights[MAX_RANKS];
    moebit_finalize_args got[MAX_RANKS];
    EACH_PLAYED (rank) {
        const bool last = rank == ranks - 1;
        started[rank] = start_split(last ? odd : l, last ? odd_parallel : parallel, rank,
                                    &weights[rank], &got[rank]);
    }
    assert_all_fail(started, MOEBIT_INVALID, words);
    EACH_PLAYED (rank) {
        moebit_weights_destroy(device, weights[rank]);
        assert_untouched("y", got[rank].y);
    }
}

TEST(ranks_that_disagree_are_told_about_what)
{
    if (ranks == 1)
        return;
    moebit_dispatch_args args = good_dispatch(1);
    args.num_experts++;
    assert_dispatch_fails(args, "disagree about num_experts");
    moebit_status started[MAX_RANKS];
    EACH_PLAYED (rank)
        started[rank] =
            rank == 0 ? moebit_barrier(comms[rank]) : start_dispatch(rank, good_dispatch(1));
    assert_all_fail(started, MOEBIT_INVALID, "is out of step");

    const moebit_parallel ep = scheme_of(MOEBIT_SCHEME_EP), tep = scheme_of(MOEBIT_SCHEME_TEP);
    const whole_layer l = new_whole_layer(format_pairs[0], 0, 3, "exact");
    whole_layer odd = new_whole_layer(format_pairs[0], 0, 4, "exact");
    assert_layer_fails(&l, tep, &odd, tep, "disagree about the number of tokens");
    assert_layer_fails(&l, ep, &odd, ep, "disagree about the tokens' input scale");
    assert_layer_fails(&l, ep, &l, tep, "disagree about the scheme");
    odd = l;
    odd.moe.numerics = numerics_of("exact gemm1_out=bf16");
    assert_layer_fails(&l, ep, &odd, ep, "disagree about gemm1_out");
    odd = l;
    odd.finalize.routed_scale = 2.5f;
    assert_layer_fails(&l, tep, &odd, tep, "2.5 on rank");
    odd = l;
    odd.weights.swiglu_limit.value = 7;
    assert_layer_fails(&l, ep, &odd, ep, "disagree about swiglu_limit");
    odd = l;
    odd.weights.w13_bias = ABSENT;
    assert_layer_fails(&l, tep, &odd, tep, "disagree about whether there is w13_bias");
    const moebit_parallel hybrid = scheme_of(MOEBIT_SCHEME_HYBRID);
    moebit_parallel eager = hybrid;
    eager.token_threshold = 2;
    assert_layer_fails(&l, hybrid, &l, eager, "disagree about token_threshold");
}

TEST(the_layer_refuses_what_its_scheme_cannot_do)
{
    const moebit_parallel ep = scheme_of(MOEBIT_SCHEME_EP), tp = scheme_of(MOEBIT_SCHEME_TP);
    const whole_layer l = new_whole_layer(format_pairs[0], 0, MAX_RANKS, "exact");
    whole_layer odd = l;
    odd.moe.topk_ids = converted(l.moe.topk_ids, MOEBIT_DTYPE_I64);
    set_code(odd.moe.topk_ids, MAX_RANKS - 1, 0, (uint64_t)1 << 40);
    assert_layer_fails(&l, ep, &odd, ep, "which no rank owns");
    odd.moe.topk_ids = copy_of(l.moe.topk_ids);
    set(odd.moe.topk_ids, MAX_RANKS - 1, 0, EXPERTS);
    assert_layer_fails(&l, ep, &odd, ep, "which no rank owns");
    odd = l;
    odd.moe.num_experts += ranks;
    assert_layer_fails(&l, ep, &odd, ep, "but its weights hold");
    odd = l;
    odd.moe.last_stage = MOEBIT_STAGE_GEMM2;
    assert_layer_fails(&l, ep, &odd, ep, "gives no intermediates");
    odd = l;
    odd.finalize = new_finalize_args(MOEBIT_FINALIZE_TRTLLM_ALLREDUCE, false, l.tokens, l.hidden);
    assert_layer_fails(&l, ep, &odd, ep, "is an all-reduce");
    odd.finalize = new_finalize_args(MOEBIT_FINALIZE_EXPERT_NORM, true, l.tokens, l.hidden);
    if (ranks > 1)
        assert_layer_fails(&odd, tp, &odd, tp, "needs whole rows");
    run_unsplit(&l);
    assert_split_gives(&l, scheme_of(MOEBIT_SCHEME_EP_PER_ROUTE));
}

TEST(an_option_of_another_scheme_is_refused)
{
    const whole_layer l = new_whole_layer(format_pairs[0], 0, 1, "exact");
    moebit_parallel odd[] = {scheme_of(MOEBIT_SCHEME_TEP), scheme_of(MOEBIT_SCHEME_SP),
                             scheme_of(MOEBIT_SCHEME_HYBRID)};
    odd[0].fp8_combine = true, odd[1].token_threshold = 4, odd[2].rank_input_scales = true;
    const char *const words[] = {"fp8_combine does not apply to the scheme tep",
                                 "token_threshold does not apply to the scheme sp",
                                 "rank_input_scales does not apply to the scheme hybrid"};
    for (int i = 0; i < COUNT(odd); i++) {
        moebit_weights *weights = NULL;
        expect_on_device(
            moebit_parallel_weights_create(comms[first_played], &odd[i], &l.weights, &weights),
            MOEBIT_INVALID, words[i]);
        assert_null(weights);
    }
}

/* Every rank runs tep on the weights that `maker` prepares under `prepared`. */
static void assert_weights_are_refused(moebit_comm *maker, moebit_parallel prepared,
                                       const char *words)
{
    const moebit_parallel tep = scheme_of(MOEBIT_SCHEME_TEP);
    const whole_layer l = new_whole_layer(format_pairs[0], 0, 1, "exact");
    moebit_status started[MAX_RANKS];
    EACH_PLAYED (rank) {
        moebit_weights *weights = NULL;
        assert_started(moebit_parallel_weights_create(maker ? maker : comms[rank], &prepared,
                                                      &l.weights, &weights));
        moebit_moe_args args = l.moe;
        args.weights = weights, args.y = l.finalize.y;
        started[rank] = started_by(rank, moebit_parallel_moe(comms[rank], &tep, &args));
        moebit_weights_destroy(device, weights);
    }
    assert_all_fail(started, MOEBIT_INVALID, words);
}

TEST(weights_of_another_rank_or_scheme_are_refused)
{
    assert_weights_are_refused(NULL, scheme_of(MOEBIT_SCHEME_HYBRID), "for another scheme");
    moebit_comm *others[EXPERTS];
    assert_started(moebit_comm_emulate(device, EXPERTS, others));
    assert_weights_are_refused(others[9], scheme_of(MOEBIT_SCHEME_TEP), "for rank 9 of 11");
    for (int i = 0; i < EXPERTS; i++)
        moebit_comm_destroy(others[i]);
}

/* This closes the comms, so it comes last. */
TEST(a_rank_that_gives_up_tells_the_others_why)
{
    moebit_status started[MAX_RANKS];
    EACH_PLAYED (rank) {
        if (rank == 0)
            moebit_comm_abort(comms[rank], MOEBIT_OUT_OF_MEMORY, "no room for the weights");
        started[rank] = rank == 0 ? started_by(rank, MOEBIT_OUT_OF_MEMORY)
                                  : start_dispatch(rank, good_dispatch(1));
    }
    assert_all_fail(started, MOEBIT_OUT_OF_MEMORY, "no room for the weights");
    EACH_PLAYED (rank)
        expect_on_device(moebit_barrier(comms[rank]), MOEBIT_IO_ERROR, "was closed");
}

int test_refusals(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dispatch_refuses_too_many_tokens_and_ids_that_nobody_owns),
        cmocka_unit_test(calls_out_of_phase_are_refused),
        cmocka_unit_test(ranks_that_disagree_are_told_about_what),
        cmocka_unit_test(the_layer_refuses_what_its_scheme_cannot_do),
        cmocka_unit_test(an_option_of_another_scheme_is_refused),
        cmocka_unit_test(weights_of_another_rank_or_scheme_are_refused),
        cmocka_unit_test(a_rank_that_gives_up_tells_the_others_why),
    };
    return RUN_ON_CPU(tests);
}
