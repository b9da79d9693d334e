/* Failed allocations while a lone rank opens a transport and gathers over it.
 * Usage: test_comm_memory BACKEND TRANSPORT */
#include "moebit/comm.h"
#include "tests/support/allocations.h"
#include "tests/support/device.h"

static moebit_comm_config config;
static moebit_all_gather_args gather;
static moebit_status status;

static int exchange_nothing(void *user, const moebit_message *messages, double timeout_seconds)
{
    (void)user, (void)messages, (void)timeout_seconds;
    return 0;
}

static void open_and_gather(void)
{
    moebit_comm *comm = NULL;
    status = moebit_comm_create(context, &config, &comm);
    if (status == MOEBIT_OK)
        status = moebit_all_gather(comm, &gather);
    if (status == MOEBIT_OK)
        status = moebit_comm_wait(comm);
    moebit_comm_destroy(comm);
}

static void check_status(bool refused)
{
    assert_int_equal(status, refused ? MOEBIT_OUT_OF_MEMORY : MOEBIT_OK);
}

TEST(every_failed_allocation_gives_a_status)
{
    const moebit_tensor rows = matrix_of(MOEBIT_DTYPE_F32, 2, 2, VALUES(1, 2, 3, 4));
    moebit_all_gather_defaults(&gather, sizeof gather);
    gather.x = uploaded(context, rows);
    gather.y = uploaded(context, new_like(rows));
    open_and_gather(); /* MPI and NCCL keep what they open at their first use */
    assert_ok(status);
    assert_true(fail_at_every_site((shortage){open_and_gather, check_status, 0}) >= 2);
    assert_same("y", taken_back(context, gather.y), taken_back(context, gather.x));
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    moebit_context_config settings;
    moebit_context_defaults(&settings, sizeof settings);
    settings.backend = (moebit_backend)moebit_choice_value("backend", argv[1]);
    const moebit_status opened = moebit_context_create(&settings, &context, NULL);
    if (opened != MOEBIT_OK)
        return opened == MOEBIT_UNSUPPORTED ? 77 : 1;

    moebit_comm_defaults(&config, sizeof config);
    config.transport = (moebit_transport)moebit_choice_value("transport", argv[2]);
    if (config.transport != MOEBIT_TRANSPORT_MPI) {
        config.ranks = 1;
        config.exchange = exchange_nothing;
    }
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_failed_allocation_gives_a_status)};
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    moebit_context_destroy(context);
    return failures != 0;
}
