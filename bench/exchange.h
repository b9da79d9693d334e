/* Times the all-to-all alone, with the payloads of a layer: quantized tokens, their scales, ids and
 * weights out, and BF16 rows back. */
#ifndef MOEBIT_BENCH_EXCHANGE_H
#define MOEBIT_BENCH_EXCHANGE_H

#include "bench/bench.h"

/* Times are medians, and of all ranks if they are emulated. Bytes are those that the first rank of
 * this process sends to the others, and gets back. */
typedef struct bench_exchange_row {
    int64_t tokens; /* of each rank */
    double dispatch_us, combine_us;
    int64_t dispatch_bytes, combine_bytes;
    bool identical; /* every row that came, on any rank, is the one that was due */
} bench_exchange_row;

/* `comms` are the `count` ranks that this process plays. */
moebit_status bench_exchange(moebit_context *context, moebit_comm *const *comms, int32_t count,
                             const bench_options *options, bench_exchange_row *row,
                             moebit_error *error);

#endif
