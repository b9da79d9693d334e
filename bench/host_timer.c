/* Timing on a CPU. Reading a large buffer both empties the caches and measures the bandwidth. */
#include "bench/session.h"

#include "common/numerics/bits.h"

#include <time.h>
#include <unistd.h>

#define LEAST_SWEEP_BYTES ((int64_t)256 << 20)
#define PIECE_BYTES ((int64_t)1 << 20)
#define SWEEP_PARTS 4
#define LEAST_ROUNDS 3
#define MOST_ROUNDS 40
#define ROW_US 1e6 /* rounds go on for about this long */
#define BRIEF_US 1e5

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define WIDEST_LOADS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_LOADS
#endif

typedef uint64_t line __attribute__((vector_size(64)));

static double read_us(clockid_t clock)
{
    struct timespec time;
    (void)clock_gettime(clock, &time);
    return (double)time.tv_sec * 1e6 + (double)time.tv_nsec * 1e-3;
}

double bench_now_us(void)
{
    return read_us(CLOCK_MONOTONIC);
}

void bench_allocate_sweep(bench_session *session)
{
    if (session->gpu)
        return;
    int64_t bytes = LEAST_SWEEP_BYTES;
#ifdef _SC_LEVEL3_CACHE_SIZE
    bytes = moebit_most(bytes, 2 * moebit_round_up(sysconf(_SC_LEVEL3_CACHE_SIZE), PIECE_BYTES));
#endif
    session->sweep_bytes = (size_t)bytes;
    session->sweep = bench_alloc(session, session->host, bytes);
    if (bench_ok(session))
        memset(session->sweep, 1, session->sweep_bytes);
}

/* Reads `streams` parts side by side; processors differ in how many they read fastest. */
WIDEST_LOADS static uint64_t read_piece(const line *lines, int64_t streams)
{
    const int64_t length = PIECE_BYTES / (int64_t)sizeof(line) / streams;
    line sum = {0};
    for (int64_t i = 0; i < length; i += 4) {
        for (int64_t stream = 0; stream < streams; stream++) {
            const line *four = lines + stream * length + i;
            sum |= (four[0] | four[1]) | (four[2] | four[3]);
        }
    }
    return sum[0] | sum[1] | sum[2] | sum[3] | sum[4] | sum[5] | sum[6] | sum[7];
}

static int thread_count(const bench_session *session)
{
    return moebit_context_settings(session->timed.context)->threads;
}

/* One thread is charged its CPU time, which leaves out other programs' turns on its core. */
static double spent_us(const bench_session *session)
{
    return read_us(thread_count(session) == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC);
}

static double read_pieces_us(const bench_session *session, int64_t first, int64_t end,
                             int64_t streams)
{
    const int threads = thread_count(session);
    uint64_t sum = 0;
    const double start = spent_us(session);
#pragma omp parallel for num_threads(threads) reduction(| : sum) schedule(dynamic)
    for (int64_t piece = first; piece < end; piece++)
        sum |= read_piece((const line *)(session->sweep + piece * PIECE_BYTES), streams);
    const volatile uint64_t used = sum + (uint64_t)threads;
    (void)used;
    return spent_us(session) - start;
}

/* Returns bytes per microsecond, in the fastest part: on a busy machine the whole is seldom read
 * without an interruption, and the floor would flatter a layer that is. */
static double sweep(const bench_session *session, int64_t streams)
{
    const int64_t pieces = (int64_t)session->sweep_bytes / PIECE_BYTES / SWEEP_PARTS;
    double least_us = INFINITY;
    for (int64_t part = 0; part < SWEEP_PARTS; part++)
        least_us =
            fmin(least_us, read_pieces_us(session, part * pieces, (part + 1) * pieces, streams));
    return (double)(pieces * PIECE_BYTES) / least_us;
}

void bench_host_copy(const bench_session *session, void *to, const void *from, size_t bytes)
{
    const size_t threads = (size_t)thread_count(session);
#pragma omp parallel for num_threads(threads)
    for (size_t part = 0; part < threads; part++) {
        const size_t first = bytes * part / threads, end = bytes * (part + 1) / threads;
        memcpy((uint8_t *)to + first, (const uint8_t *)from + first, end - first);
    }
}

static bool another_round(const bench_session *session, int done, double elapsed_us)
{
    if (session->options->rounds > 0)
        return done < session->options->rounds;
    if (session->options->brief)
        return elapsed_us < (done < LEAST_ROUNDS ? ROW_US : BRIEF_US);
    return done < LEAST_ROUNDS || (done < MOST_ROUNDS && elapsed_us < ROW_US);
}

double bench_host_time(bench_session *session, bench_task *const *tasks, int count)
{
    double bandwidth = 0;
    const double first = spent_us(session);
    for (int round = 0;
         bench_ok(session) && another_round(session, round, spent_us(session) - first); round++) {
        for (int i = 0; i < count; i++) {
            bandwidth = fmax(bandwidth, sweep(session, 1 << round % 3));
            const double start = spent_us(session);
            tasks[i]->run(session, tasks[i]->argument);
            const double us = spent_us(session) - start;
            tasks[i]->us = round == 0 ? us : fmin(tasks[i]->us, us);
        }
    }
    return bandwidth;
}
