/* The command, run inside this process so that the test can fail the calls that it makes. The
 * linker starts the program at __wrap_main. */
#ifndef TESTS_FAILURES_COMMAND_H
#define TESTS_FAILURES_COMMAND_H

#include "tests/case/cases.h"

/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
int __wrap_main(int count, char **words);

typedef struct use {
    const char *line; /* after "moebit"; whatever it writes lies in the folder "out" */
    int status;       /* when nothing fails */
    bool varies;      /* what it prints differs from run to run */
} use;

/* A group's setup, which makes the files that the lines name. */
int make_inputs(void **state);

/* Runs the line with no fault and remembers what it gives. Later runs repeat it. */
void begin_use(use wanted);

/* Runs the line over an old "out/file", which the two checks below put back. Takes no scratch. */
void run_use(void);
int last_exit_status(void);

/* The last run gave what it gives with no fault. Or, if `cause` is not NULL, it ended with the exit
 * status `refusal` and a message that holds `cause`, and left no file but whole ones. */
void expect_usual_or_refused(int refusal, const char *cause);
void expect_whole_files(void);

#endif
