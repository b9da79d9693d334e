/* The ranks under test. Every process draws the inputs of all ranks and knows what each should get,
 * so one test serves every transport; it plays only its own ranks.
 *
 * Arguments: BACKEND LAUNCH TRANSPORT. LAUNCH is a list of rank counts to emulate, such as 1,3,8;
 * or `mpirun`; or `fork=N` for processes that are joined by sockets through the callback. */
#ifndef TESTS_COMM_WORLD_H
#define TESTS_COMM_WORLD_H

#include "tests/support/tensors.h"

#define MAX_RANKS 16
#define WORLD_WORDS 4 /* of the command line, with the program's name */

extern int ranks, first_played, end_played;
extern moebit_comm *comms[MAX_RANKS];
extern moebit_context *device; /* of the comms; `context` makes the expected results */
extern moebit_comm_config comm_config;

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name that is declared */
#define EACH_RANK(rank) for (int rank = 0; rank < ranks; rank++)
#define EACH_PLAYED(rank) for (int rank = first_played; rank < end_played; rank++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Gives the program's exit status. */
int run_in_world(int count, char **words, int (*run_suites)(void));

/* Moves a tensor to the device, until the next wait. */
void stage(moebit_tensor *tensor);

#define assert_started(call) expect_on_device(call, MOEBIT_OK, "")
void expect_on_device(moebit_status got, moebit_status want, const char *words);

/* These end the call on the played ranks, and bring back what was staged. `started` are the
 * statuses of the starts. */
void wait_for_all(void);
void assert_all_fail(const moebit_status *started, moebit_status want, const char *words);

/* Keeps the message of a start that failed for assert_all_fail(). */
moebit_status started_by(int rank, moebit_status status);

#endif
