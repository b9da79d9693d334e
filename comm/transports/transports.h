/* The transports, and what they share. */
#ifndef MOEBIT_COMM_TRANSPORTS_H
#define MOEBIT_COMM_TRANSPORTS_H

#include "comm/comm.h"

extern const moebit_link moebit_emulated_link;
extern const moebit_link moebit_host_link; /* MPI or the caller's function */
extern const moebit_link moebit_nccl_link;
extern const moebit_link moebit_peer_link;

/* emulated.c. The last rank to close frees the group. False if memory runs out. */
bool moebit_form_group(moebit_comm *const *comms, int32_t ranks);

/* host.c. Trades `bytes` with each rank through the host's transport. `send` moves on by
 * `send_stride` from rank to rank, and `receive` by `bytes`. */
bool moebit_trade(moebit_comm *comm, const void *send, size_t send_stride, void *receive,
                  size_t bytes);
void moebit_trade_headers(moebit_comm *comm);

/* mpi.c. Opening sets the comm's rank and their number. */
bool moebit_mpi_open(moebit_comm *comm);
bool moebit_mpi_exchange(moebit_comm *comm, const moebit_message *messages);
void moebit_mpi_close(moebit_comm *comm);

/* window_lock.c. The first two give a descriptor to close, or -1. The owner unlinks the name once
 * the others hold it. The last says whether all of them have closed theirs in that time. */
typedef struct moebit_window_name {
    char text[64];
} moebit_window_name;

int moebit_window_lock_create(moebit_window_name *name);
int moebit_window_lock_hold(const moebit_window_name *name);
bool moebit_window_lock_await(int file, double seconds);

/* waiting.c. moebit_keep_waiting() lets others have the processor for a moment. Once the comm's
 * time is up it fails the call and blames `rank`, or all others if that is negative. */
double moebit_seconds(void);
bool moebit_keep_waiting(moebit_comm *comm, double since, int32_t rank);

#endif
