#include "tests/comm/model.h"
#include "tests/comm/suites.h"
#include "tests/support/calls.h"
#include "tests/support/samples.h"

#define ROUNDS 1000
#define INVALID_ID 4242

enum {
    TOKENS,
    IDS,
    SCALES,
    PAYLOADS
};

typedef struct trip {
    int experts, top_k, max_tokens, hidden;
    moebit_dtype dtype;
    moebit_scale_layout layout;
    bool fp8;
    moebit_dispatch_args dispatches[MAX_RANKS];
} trip;

static void draw_dispatch(trip *r, int rank)
{
    const int tokens = random_between(0, 3) == 0 ? 0 : random_between(1, r->max_tokens);
    moebit_dispatch_args *args = &r->dispatches[rank];
    moebit_dispatch_defaults(args, sizeof *args);
    args->num_experts = r->experts;
    args->max_tokens = r->max_tokens;
    args->payload_count = PAYLOADS;
    args->id_payload = IDS;
    args->invalid_id = INVALID_ID;
    const moebit_tensor ids = new_matrix(MOEBIT_DTYPE_I32, tokens, r->top_k);
    for (int i = 0; i < tokens * r->top_k; i++)
        set(ids, i / r->top_k, i % r->top_k, (float)random_between(-1, r->experts - 1));
    args->topk_ids = rank % 2 ? strided(converted(ids, MOEBIT_DTYPE_I64)) : ids;
    args->payloads[TOKENS].sent = strided(random_codes(new_matrix(r->dtype, tokens, r->hidden)));
    args->payloads[IDS].sent = ids;
    args->payloads[SCALES].sent = random_codes(new_matrix(MOEBIT_DTYPE_U8, tokens, 5));
    for (int i = 0; i < PAYLOADS; i++) {
        const moebit_tensor sent = args->payloads[i].sent;
        args->payloads[i].received = new_stack(sent.dtype, ranks, r->max_tokens, cols_of(sent));
    }
    args->payloads[SCALES].scale_layout = r->layout;
    if (r->layout != MOEBIT_SCALE_LAYOUT_LINEAR)
        args->payloads[SCALES].received =
            new_matrix(MOEBIT_DTYPE_U8, moebit_scale_rows(r->layout, ranks * r->max_tokens),
                       moebit_scale_cols(r->layout, 5));
    args->received_counts = new_vector(MOEBIT_DTYPE_I32, ranks);
    args->target_ranks = new_like(ids);
    args->target_rows = new_like(ids);
}

/* [T, K]: each slot's place on its target, or -1. */
static moebit_tensor places_of(const trip *r, int source, moebit_tensor *targets)
{
    const moebit_tensor ids = r->dispatches[source].payloads[IDS].sent, places = new_like(ids);
    int counts[MAX_RANKS] = {0};
    *targets = new_like(ids);
    for (int token = 0; token < rows_of(ids); token++) {
        for (int slot = 0; slot < r->top_k; slot++) {
            const int target = target_of(ids, token, slot, r->experts);
            set(*targets, token, slot, (float)target);
            set(places, token, slot, target < 0 ? -1.0f : (float)counts[target]++);
        }
    }
    return places;
}

static void check_received(const trip *r, int rank, const moebit_tensor *targets,
                           const moebit_tensor *places)
{
    const moebit_dispatch_args *args = &r->dispatches[rank];
    const moebit_tensor counts = new_like(args->received_counts);
    for (int i = 0; i < PAYLOADS; i++) {
        const int64_t cols = cols_of(args->payloads[i].sent);
        moebit_tensor want = new_matrix(args->payloads[i].sent.dtype, ranks * r->max_tokens, cols);
        fill(want, i == IDS ? INVALID_ID : 0);
        EACH_RANK (source) {
            int count = 0;
            for (int route = 0; route < rows_of(places[source]) * r->top_k; route++) {
                const int token = route / r->top_k;
                if (get(targets[source], token, route % r->top_k) != (float)rank)
                    continue;
                for (int col = 0; col < cols; col++)
                    set_code(want, source * r->max_tokens + count, col,
                             get_code(r->dispatches[source].payloads[i].sent, token, col));
                count++;
            }
            set(counts, 0, source, (float)count);
        }
        if (args->payloads[i].scale_layout != MOEBIT_SCALE_LAYOUT_LINEAR)
            want = swizzled(want, r->layout);
        assert_same("a payload", args->payloads[i].received, want);
    }
    assert_same("received_counts", args->received_counts, counts);
    assert_same("target_ranks", args->target_ranks, targets[rank]);
    assert_same("target_rows", args->target_rows, places[rank]);
}

static void dispatch(const trip *r)
{
    EACH_PLAYED (rank) {
        moebit_dispatch_args args = r->dispatches[rank];
        for (int i = 0; i < PAYLOADS; i++) {
            stage(&args.payloads[i].sent);
            stage(&args.payloads[i].received);
        }
        stage(&args.topk_ids);
        stage(&args.received_counts);
        stage(&args.target_ranks);
        stage(&args.target_rows);
        assert_started(moebit_dispatch(comms[rank], &args));
    }
    wait_for_all();
}

static void combine_and_check(const trip *r, const moebit_tensor *targets,
                              const moebit_tensor *places)
{
    moebit_tensor outputs[MAX_RANKS] = {0}, ys[MAX_RANKS] = {0};
    EACH_RANK (rank) {
        outputs[rank] = new_matrix(r->dtype, ranks * r->max_tokens, r->hidden);
        outputs[rank] = r->fp8 ? normal(outputs[rank], 200) : normal(outputs[rank], 1);
        ys[rank] = strided(new_matrix(r->dtype, rows_of(places[rank]), r->hidden));
    }
    EACH_PLAYED (rank) {
        moebit_combine_rows_args args;
        moebit_combine_rows_defaults(&args, sizeof args);
        args.fp8 = r->fp8;
        args.payload = outputs[rank];
        args.y = ys[rank];
        stage(&args.payload);
        stage(&args.y);
        assert_started(moebit_combine_rows(comms[rank], &args));
    }
    wait_for_all();
    EACH_RANK (rank)
        outputs[rank] = r->fp8 ? converted(outputs[rank], MOEBIT_DTYPE_E4M3) : outputs[rank];
    EACH_PLAYED (rank) {
        const moebit_tensor want = new_like(ys[rank]);
        for (int at = 0; at < rows_of(want) * r->hidden; at++) {
            const int token = at / r->hidden, col = at % r->hidden;
            float terms[MOEBIT_MAX_SLOTS] = {0};
            for (int slot = 0; slot < r->top_k; slot++) {
                const int target = (int)get(targets[rank], token, slot);
                const int row = rank * r->max_tokens + (int)get(places[rank], token, slot);
                terms[slot] = target < 0 ? 0 : get(outputs[target], row, col);
            }
            set(want, token, col, combined(terms, r->top_k));
        }
        assert_same("y", ys[rank], want);
    }
}

static void play(trip *r)
{
    moebit_tensor targets[MAX_RANKS] = {0}, places[MAX_RANKS] = {0};
    EACH_RANK (rank) {
        draw_dispatch(r, rank);
        places[rank] = places_of(r, rank, &targets[rank]);
    }
    dispatch(r);
    EACH_PLAYED (rank)
        check_received(r, rank, targets, places);
    combine_and_check(r, targets, places);
}

TEST(rounds_of_changing_token_counts_leave_nothing_stale)
{
    for (int i = 0; i < ROUNDS; i++) {
        trip r = {.experts = 2 * ranks + 1, .top_k = 3, .hidden = 3, .dtype = MOEBIT_DTYPE_BF16};
        r.max_tokens = random_between(1, 6);
        describe("round %d on %d ranks", i, ranks);
        play(&r);
    }
}

/* Sums in F32, where every order shows. */
TEST(every_top_k_is_added_in_its_order)
{
    for (int top_k = 1; top_k <= 23; top_k++) {
        trip r = {ranks + top_k % 3, top_k, 4, top_k == 6 ? 300 : 16, .dtype = MOEBIT_DTYPE_F32};
        describe("top_k %d on %d ranks", top_k, ranks);
        play(&r);
    }
}

TEST(scales_are_swizzled_after_the_exchange_and_outputs_may_be_fp8)
{
    for (int i = 0; i < 10; i++) {
        trip r = {3 * ranks,
                  4,
                  40,
                  7,
                  i % 2 ? MOEBIT_DTYPE_F16 : MOEBIT_DTYPE_BF16,
                  NTH_CHOICE(scale_layout, i),
                  .fp8 = i < 3};
        describe("case %d on %d ranks", i, ranks);
        play(&r);
    }
}

/* The messages outgrow every buffer twice, and shrink again. */
TEST(all_gather_takes_any_number_of_rows_from_each_rank)
{
    const int widths[] = {3, 20001, 90000, 1};
    for (int i = 0; i < COUNT(widths); i++) {
        moebit_range own[MAX_RANKS];
        int64_t rows = 0;
        EACH_RANK (rank) {
            own[rank] = (moebit_range){rows, (rank + i + 2) % 3};
            rows += own[rank].count;
        }
        const moebit_tensor all = random_codes(new_matrix(MOEBIT_DTYPE_BF16, rows, widths[i]));
        moebit_tensor ys[MAX_RANKS];
        moebit_traffic before[MAX_RANKS], after = {.size = sizeof after};
        EACH_PLAYED (rank) {
            moebit_all_gather_args args;
            moebit_all_gather_defaults(&args, sizeof args);
            args.x = strided(rows_in(all, own[rank]));
            args.y = ys[rank] = new_like(all);
            stage(&args.x);
            stage(&args.y);
            before[rank].size = sizeof before[rank];
            moebit_comm_traffic(comms[rank], &before[rank]);
            assert_started(moebit_all_gather(comms[rank], &args));
        }
        wait_for_all();
        EACH_PLAYED (rank) {
            assert_same("y", ys[rank], all);
            moebit_comm_traffic(comms[rank], &after);
            assert_int_equal(after.exchanges - before[rank].exchanges, 1);
            assert_int_equal(after.bytes_sent - before[rank].bytes_sent,
                             (ranks - 1) * own[rank].count * 2 * widths[i]);
            assert_int_equal(after.bytes_received - before[rank].bytes_received,
                             (rows - own[rank].count) * 2 * widths[i]);
        }
    }
}

TEST(shares_cover_everything_once)
{
    for (int count = 0; count < 40; count++) {
        EACH_RANK (rank) {
            const moebit_range got[] = {moebit_linear_share(count, ranks, rank),
                                        moebit_sequence_share(count, ranks, rank)};
            const moebit_range want[] = {dealt(count, ranks, rank), chunk_of(count, rank)};
            assert_memory_equal(got, want, sizeof got);
        }
    }
}

int test_all_to_all(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rounds_of_changing_token_counts_leave_nothing_stale),
        cmocka_unit_test(every_top_k_is_added_in_its_order),
        cmocka_unit_test(scales_are_swizzled_after_the_exchange_and_outputs_may_be_fp8),
        cmocka_unit_test(all_gather_takes_any_number_of_rows_from_each_rank),
        cmocka_unit_test(shares_cover_everything_once),
    };
    return RUN_ON_CPU(tests);
}
