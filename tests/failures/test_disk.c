/* A full disk and an interrupt at each call that writes, with and without nameless files. */
#include "tests/failures/command.h"
#include "tests/support/allocations.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static const use uses[] = {
    {.line = "run codes -o out/file"},
    {.line = "gen norm --tokens 1 -o out/file"},
    {.line = "import model --format nvfp4 --tokens 1 --experts 0,2 -o out/file"},
    {.line = "check wrong-codes --html out/file", .status = 1},
    {.line = "shrink codes --against recipe=flashinfer_ieee_4over6 --trials 2 -o out/file"},
    {.line = "fuzz quantize --against recipe=vllm_ref --trials 2 -o out/file", .status = 1},
    {.line = "selftest --op dot --rounds 9 --plant sm80 --save out --backend cpu --json",
     .status = 1},
};

static int countdown = -1;
static int interrupt;       /* a signal to send, in place of failing the call */
static bool needs_names;    /* as NFS does */
static bool loses_an_input; /* in place of failing the call */

static bool is_full(void)
{
    if (countdown < 0 || countdown-- > 0)
        return false;
    if (interrupt) {
        kill(getpid(), interrupt);
        usleep(2000); /* time for another thread to take it */
        return false;
    }
    errno = ENOSPC;
    return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the linker's names */
WRAP(int, open64, const char *path, int flags, ...)
{
    bool nameless = (flags & O_TMPFILE) == O_TMPFILE;
    if (nameless && needs_names) {
        errno = EOPNOTSUPP;
        return -1;
    }
    return (nameless || flags & O_CREAT) && is_full() ? -1 : __real_open64(path, flags, 0600);
}

WRAP(int, close, int descriptor)
{
    if (loses_an_input)
        assert_int_equal(truncate("lost", 0), 0);
    return __real_close(descriptor);
}

/* Only part of a large span is taken, as the call may do. */
WRAP(ssize_t, write, int descriptor, const void *data, size_t bytes)
{
    return is_full() ? -1 : __real_write(descriptor, data, bytes > 4096 ? bytes / 2 : bytes);
}

WRAP(int, fsync, int descriptor)
{
    (void)descriptor;
    return is_full() ? -1 : 0;
}

WRAP(int, linkat, int from_folder, const char *from, int to_folder, const char *to, int flags)
{
    return is_full() ? -1 : __real_linkat(from_folder, from, to_folder, to, flags);
}

WRAP(int, rename, const char *from, const char *to)
{
    return is_full() ? -1 : __real_rename(from, to);
}
/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */

TEST(a_full_disk_gives_a_status_and_leaves_whole_files)
{
    for (int i = 0; i < 2 * COUNT(uses); i++) {
        needs_names = i % 2;
        begin_use(uses[i / 2]);
        int call = 0;
        for (bool reached = true; reached; call++) {
            describe("call %d%s", call, needs_names ? " without nameless files" : "");
            countdown = call;
            expect_no_leak(run_use);
            reached = countdown < 0;
            countdown = -1;
            expect_usual_or_refused(2, reached ? "No space left" : NULL);
        }
        assert_true(call > 4);
    }
}

static void *idle(void *unused)
{
    for (;;)
        pause();
    return unused;
}

/* The use in a child that also has a worker. Gives its wait status. */
static int run_in_a_child(void)
{
    pid_t child = fork();
    if (child == 0) {
        pthread_t worker;
        pthread_create(&worker, NULL, idle, NULL);
        if (interrupt)
            signal(interrupt, SIG_DFL);
        run_use();
        _exit(0);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

TEST(an_interrupt_ends_the_command_and_leaves_whole_files)
{
    const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    begin_use(uses[0]);
    for (int i = 0; i < 2 * COUNT(numbers); i++) {
        needs_names = i % 2;
        interrupt = numbers[i / 2];
        int call = 0;
        for (int status = -1; status != 0; call++) {
            describe("signal %d at call %d%s", interrupt, call, needs_names ? " with names" : "");
            countdown = call;
            status = run_in_a_child();
            countdown = -1;
            assert_true(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == interrupt));
            expect_whole_files();
        }
        assert_true(call > 4);
    }
    interrupt = 0;
}

TEST(an_input_that_is_cut_short_while_it_is_read_gives_a_status)
{
    assert_done(moebit_file_save(opened("codes"), "lost", &error));
    begin_use((use){.line = "run lost -o out/file"});
    loses_an_input = true;
    int status = run_in_a_child();
    loses_an_input = false;
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) == 2);
    expect_whole_files();
}

int __wrap_main(int count, char **words) /* NOLINT(bugprone-reserved-identifier) */
{
    (void)count, (void)words;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_full_disk_gives_a_status_and_leaves_whole_files),
        cmocka_unit_test(an_interrupt_ends_the_command_and_leaves_whole_files),
        cmocka_unit_test(an_input_that_is_cut_short_while_it_is_read_gives_a_status),
    };
    return cmocka_run_group_tests(tests, make_inputs, leave_directory);
}
