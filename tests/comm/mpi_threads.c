/* Usage: test_comm_mpi_threads LEVEL, under mpirun. The program starts MPI at that thread level,
 * and two further threads then use a comm each. */
#include "common/runtime/dynlib.h"
#include "moebit/comm.h"
#include "tests/support/harness.h"

#include <pthread.h>

#define BARRIERS 2000

typedef struct user {
    moebit_context *context;
    moebit_comm *comm;
    moebit_status status;
} user;

static int asked;

static void *run_barriers(void *opaque)
{
    user *self = opaque;
    for (int i = 0; i < BARRIERS && self->status == MOEBIT_OK; i++)
        if ((self->status = moebit_barrier(self->comm)) == MOEBIT_OK)
            self->status = moebit_comm_wait(self->comm);
    return NULL;
}

TEST(other_threads_are_served_or_refused_as_the_level_says)
{
    void *library = dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);
    int (*start)(int *, char ***, int, int *) = NULL;
    int (*finalize)(void) = NULL;
    if (!library)
        skip();
    assert_true(moebit_find_function(library, "MPI_Init_thread", &start));
    assert_true(moebit_find_function(library, "MPI_Finalize", &finalize));
    int level = -1;
    assert_int_equal(start(NULL, NULL, asked, &level), 0);
    assert_int_equal(level, asked);

    user users[2] = {{0}};
    pthread_t threads[2];
    moebit_comm_config config;
    moebit_comm_defaults(&config, sizeof config);
    config.transport = MOEBIT_TRANSPORT_MPI;
    for (int i = 0; i < 2; i++) {
        assert_int_equal(moebit_context_create(NULL, &users[i].context, NULL), MOEBIT_OK);
        assert_int_equal(moebit_comm_create(users[i].context, &config, &users[i].comm), MOEBIT_OK);
    }
    for (int i = 0; i < 2; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_barriers, &users[i]), 0);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(users[i].status, level < 2 ? MOEBIT_INVALID : MOEBIT_OK);
        if (level < 2)
            assert_non_null(strstr(moebit_last_error(users[i].context), "MPI_THREAD_SERIALIZED"));
        moebit_comm_destroy(users[i].comm);
        moebit_context_destroy(users[i].context);
    }
    assert_int_equal(finalize(), 0);
}

int main(int count, char **words)
{
    asked = count == 2 ? words[1][0] - '0' : 0;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(other_threads_are_served_or_refused_as_the_level_says)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
