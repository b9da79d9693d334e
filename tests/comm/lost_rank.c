/* The last rank falls silent between a dispatch and its combine. */
#include "tests/comm/world.h"

#include <time.h>
#include <unistd.h>

#define TIMEOUT_SECONDS 3

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void dispatch_to_last(void)
{
    EACH_PLAYED (rank) {
        moebit_dispatch_args args;
        moebit_dispatch_defaults(&args, sizeof args);
        args.num_experts = ranks;
        args.max_tokens = args.payload_count = 1;
        args.topk_ids = matrix_of(MOEBIT_DTYPE_I32, 1, 1, VALUES((float)ranks - 1));
        args.payloads[0].received = new_matrix(MOEBIT_DTYPE_I32, ranks, 1);
        stage(&args.topk_ids);
        stage(&args.payloads[0].received);
        args.payloads[0].sent = args.topk_ids;
        assert_started(moebit_dispatch(comms[rank], &args));
    }
    wait_for_all();
}

TEST(the_others_fail_in_time_and_write_nothing)
{
    const bool emulated = comm_config.transport == MOEBIT_TRANSPORT_EMULATED;
    moebit_comm *const patient = comms[first_played];
    comm_config.timeout_seconds = TIMEOUT_SECONDS;
    if (!emulated)
        assert_started(moebit_comm_create(device, &comm_config, &comms[first_played]));
    dispatch_to_last();
    if (first_played == ranks - 1) {
        /* mpirun would end the others before they notice a death. */
        sleep(comm_config.exchange ? 0 : 2 * TIMEOUT_SECONDS);
        _exit(0);
    }
    end_played -= emulated;

    const double start = now();
    moebit_status started[MAX_RANKS];
    moebit_tensor ys[MAX_RANKS];
    EACH_PLAYED (rank) {
        moebit_combine_rows_args args;
        moebit_combine_rows_defaults(&args, sizeof args);
        args.payload = new_matrix(MOEBIT_DTYPE_F32, ranks, 8);
        args.y = ys[rank] = new_matrix(MOEBIT_DTYPE_F32, 1, 8);
        stage(&args.payload);
        stage(&args.y);
        started[rank] = started_by(rank, moebit_combine_rows(comms[rank], &args));
    }
    assert_all_fail(started, MOEBIT_IO_ERROR, "rank");
    assert_true(now() - start < 10 * TIMEOUT_SECONDS);
    EACH_PLAYED (rank)
        assert_untouched("y", ys[rank]);
    if (!emulated) {
        expect_on_device(moebit_barrier(comms[first_played]), MOEBIT_IO_ERROR, "was closed");
        moebit_comm_destroy(comms[first_played]);
        comms[first_played] = patient;
    }
}

static int run_suite(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_others_fail_in_time_and_write_nothing)};
    return RUN_ON_CPU(tests);
}

int main(int count, char **words)
{
    return run_in_world(count, words, run_suite);
}
