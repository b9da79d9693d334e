/* The lock that tells the owner of a peer window whether another process still maps it. */
#include "comm/transports/transports.h"
#include "tests/support/harness.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

TEST(a_window_is_free_only_once_its_last_holder_has_gone)
{
    moebit_window_name name;
    const int own = moebit_window_lock_create(&name);
    assert_true(own >= 0);
    pid_t holders[2];
    for (int i = 0; i < 2; i++) {
        int ready[2];
        assert_int_equal(pipe(ready), 0);
        bool held = false;
        if ((holders[i] = fork()) == 0) {
            held = moebit_window_lock_hold(&name) >= 0;
            _exit(write(ready[1], &held, sizeof held) < 0 ? 1 : (int)sleep(60));
        }
        assert_int_equal(read(ready[0], &held, sizeof held), sizeof held);
        assert_true(held);
        close(ready[0]);
        close(ready[1]);
    }
    assert_int_equal(shm_unlink(name.text), 0);
    assert_int_equal(moebit_window_lock_hold(&name), -1);
    for (int i = 0; i < 2; i++) {
        assert_false(moebit_window_lock_await(own, 0.01));
        kill(holders[i], SIGKILL);
        waitpid(holders[i], NULL, 0);
    }
    assert_true(moebit_window_lock_await(own, 0));
    close(own);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_window_is_free_only_once_its_last_holder_has_gone)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
