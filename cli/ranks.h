/* The flags that split a command over ranks, and the processes that a launcher has started. */
#ifndef MOEBIT_CLI_RANKS_H
#define MOEBIT_CLI_RANKS_H

#include "cli/cli.h"

#define CLI_RANK_FLAGS                                                                   \
    {"ranks", "N", "emulate that many ranks; under mpirun they are its processes"},      \
        {"transport", "NAME", "emulated, mpi, nccl or peer (default mpi under mpirun)"}, \
    {                                                                                    \
        "timeout", "SECONDS", "how long a rank waits for the others (default 300)"       \
    }

typedef struct cli_ranks {
    moebit_context *context;
    moebit_comm *comm; /* NULL if the ranks are emulated */
    int32_t count;     /* 0 if nothing says how many there are */
} cli_ranks;

/* Opens the context and, if `wanted` and the flags or a launcher say so, joins the other
 * processes. Close the ranks even after a failure. */
moebit_status cli_open_ranks(const cli_args *args, bool wanted, cli_ranks *ranks,
                             moebit_error *error);

/* Whether this process is the one that writes and prints results. */
bool cli_is_first_rank(const cli_ranks *ranks);

/* Every process learns whether all have succeeded, which is returned. */
moebit_status cli_close_ranks(cli_ranks *ranks, moebit_status status, moebit_error *error);

#endif
