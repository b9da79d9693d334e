/* MPI, found at run time, so that one build works with none and with either binary interface:
 * Open MPI's, whose handles are addresses, and MPICH's, whose handles are ints. */
#include "comm/transports/transports.h"
#include "common/runtime/dynlib.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#define MPICH_COMM_WORLD 0x44000000
#define MPICH_BYTE 0x4C00010D
#define MPICH_ERRORS_RETURN 0x54000001
#define THREAD_SERIALIZED 2
#define PIECE_BYTES ((size_t)1 << 30) /* counts are ints */
#define TAG 0

/* Holds either kind. An int is passed in the same register, and written to the low bytes. */
typedef uintptr_t handle;

typedef struct mpi_status {
    uint64_t opaque[8];
} mpi_status;

struct moebit_mpi {
    int (*Initialized)(int *);
    int (*Finalized)(int *);
    int (*Init_thread)(int *, char ***, int, int *);
    int (*Query_thread)(int *);
    int (*Is_thread_main)(int *);
    int (*Finalize)(void);
    int (*Comm_idup)(handle, handle *, handle *);
    int (*Comm_free)(handle *);
    int (*Comm_rank)(handle, int *);
    int (*Comm_size)(handle, int *);
    int (*Comm_set_errhandler)(handle, handle);
    int (*Isend)(const void *, int, handle, int, int, handle, handle *);
    int (*Irecv)(void *, int, handle, int, int, handle, handle *);
    int (*Test)(handle *, int *, mpi_status *);
    handle (*Comm_f2c)(int); /* Open MPI only */

    handle world, byte, errors_return;
    handle ranks; /* a duplicate, whose messages cannot meet the caller's */
    bool duplicated;
};

/* MPI belongs to the process. Finalizing waits for every rank, so it is left out once one of them
 * has failed to answer; the launcher then ends the rest. */
static int (*finalize)(void);
static int (*finalized)(int *);
static atomic_bool rank_lost;

/* Below MPI_THREAD_MULTIPLE, threads with a comm each must take turns. No call that waits for
 * another rank is made under this lock, but for the start. */
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static int end_turn(int result)
{
    pthread_mutex_unlock(&turn);
    return result;
}

#define IN_TURN(call) (pthread_mutex_lock(&turn), end_turn(call))

static void finalize_at_exit(void)
{
    int done = 0;
    if (!rank_lost && finalized(&done) == 0 && !done)
        finalize();
}

/* The process's own MPI if it has one, else the kind that its launcher belongs to. */
static void *find_library(void)
{
    static const char *const names[] = {"libmpi.so.40", "libmpi.so.12", "libmpich.so.12",
                                        "libmpi.so"};
    const size_t count = sizeof names / sizeof *names;
    const size_t first = getenv("PMI_RANK") && !getenv("OMPI_COMM_WORLD_RANK") ? 1 : 0;
    /* Symbols are looked up in the whole program, which may hold copies of Open MPI's objects. */
    void *program = dlopen(NULL, RTLD_NOW);
    for (int loads = 0; loads < 2; loads++)
        for (size_t i = 0; i < count && !dlsym(program, "MPI_Init_thread"); i++)
            (void)dlopen(names[(first + i) % count],
                         RTLD_NOW | RTLD_GLOBAL | (loads ? 0 : RTLD_NOLOAD));
    return program;
}

static bool load(moebit_context *context, struct moebit_mpi *mpi)
{
    void *library = find_library();
#define FIND(name) moebit_find_function(library, "MPI_" #name, &mpi->name)
    if (!(FIND(Init_thread) && FIND(Initialized) && FIND(Finalized) && FIND(Finalize) &&
          FIND(Query_thread) && FIND(Is_thread_main) && FIND(Comm_idup) && FIND(Comm_free) &&
          FIND(Comm_rank) && FIND(Comm_size) && FIND(Comm_set_errhandler) && FIND(Isend) &&
          FIND(Irecv) && FIND(Test)))
        return moebit_unsupported(context, "no MPI library was found; install Open MPI or MPICH");
    mpi->world = (handle)dlsym(library, "ompi_mpi_comm_world");
    if (mpi->world && FIND(Comm_f2c)) {
        mpi->byte = (handle)dlsym(library, "ompi_mpi_byte");
        mpi->errors_return = (handle)dlsym(library, "ompi_mpi_errors_return");
        return true;
    }
    mpi->world = MPICH_COMM_WORLD;
    mpi->byte = MPICH_BYTE;
    mpi->errors_return = MPICH_ERRORS_RETURN;
    return dlsym(library, "MPIR_Dup_fn") ||
           moebit_unsupported(context, "this MPI has neither Open MPI's interface nor MPICH's");
}

static bool check(moebit_comm *comm, int result, const char *action)
{
    return result == 0 ||
           moebit_fail(comm->context, MOEBIT_IO_ERROR, "MPI cannot %s (error %d)", action, result);
}

static bool start_mpi(moebit_comm *comm)
{
    const struct moebit_mpi *mpi = comm->mpi;
    int started = 0, ended = 0, level = 0;
    mpi->Initialized(&started);
    mpi->Finalized(&ended);
    if (ended)
        return moebit_invalid(comm->context, "MPI has been finalized");
    if (started)
        return true;
    if (!check(comm, mpi->Init_thread(NULL, NULL, THREAD_SERIALIZED, &level), "start"))
        return false;
    finalize = mpi->Finalize;
    finalized = mpi->Finalized;
    (void)atexit(finalize_at_exit);
    return true;
}

static bool thread_may_call(const struct moebit_mpi *mpi)
{
    int level = 0, is_main = 0;
    mpi->Query_thread(&level);
    mpi->Is_thread_main(&is_main);
    return level >= THREAD_SERIALIZED || is_main;
}

static bool check_thread(moebit_comm *comm)
{
    return thread_may_call(comm->mpi) ||
           moebit_invalid(comm->context, "MPI serves only the thread that started it; start it "
                                         "with MPI_THREAD_SERIALIZED or more");
}

static bool await(moebit_comm *comm, handle *request, double since, int32_t rank)
{
    mpi_status status;
    int done = 0;
    while (check(comm, IN_TURN(comm->mpi->Test(request, &done, &status)), "move a message") &&
           !done && moebit_keep_waiting(comm, since, rank))
        continue;
    return moebit_ok(comm->context);
}

/* Requests that never ended keep their memory. */
static bool give_up(moebit_comm *comm)
{
    comm->lent = true;
    rank_lost = true;
    return false;
}

bool moebit_mpi_open(moebit_comm *comm)
{
    struct moebit_mpi *mpi = comm->mpi = calloc(1, sizeof *mpi);
    if (!mpi)
        return moebit_fail(comm->context, MOEBIT_OUT_OF_MEMORY, "out of memory");
    if (!load(comm->context, mpi) || !IN_TURN(start_mpi(comm)) || !check_thread(comm))
        return false;
    const int32_t given = comm->config.mpi_comm;
    handle parent = mpi->world, request = 0;
    if (given != -1) {
        pthread_mutex_lock(&turn);
        parent = mpi->Comm_f2c ? mpi->Comm_f2c(given) : (handle)(uint32_t)given;
        pthread_mutex_unlock(&turn);
    }
    if (!parent)
        return moebit_invalid(comm->context, "mpi_comm (%d) is no communicator", given);
    if (!check(comm, IN_TURN(mpi->Comm_idup(parent, &mpi->ranks, &request)),
               "duplicate the communicator") ||
        !await(comm, &request, moebit_seconds(), -1))
        return give_up(comm);
    mpi->duplicated = true;
    pthread_mutex_lock(&turn);
    mpi->Comm_set_errhandler(mpi->ranks, mpi->errors_return);
    mpi->Comm_rank(mpi->ranks, &comm->config.rank);
    mpi->Comm_size(mpi->ranks, &comm->config.ranks);
    pthread_mutex_unlock(&turn);
    return true;
}

static int piece(size_t bytes, size_t done)
{
    return bytes <= done ? 0 : (int)(bytes - done < PIECE_BYTES ? bytes - done : PIECE_BYTES);
}

/* Moves the piece of each message that starts at `done`. Whether there was any. */
static bool move_pieces(moebit_comm *comm, const moebit_message *messages, size_t done)
{
    const struct moebit_mpi *mpi = comm->mpi;
    handle requests[2 * MOEBIT_MAX_COMM_RANKS] = {0};
    int32_t partners[2 * MOEBIT_MAX_COMM_RANKS];
    int count = 0;
    pthread_mutex_lock(&turn);
    for (int32_t rank = 0; rank < comm->config.ranks; rank++) {
        const moebit_message *message = &messages[rank];
        const int coming = piece(message->receive_bytes, done);
        const int going = piece(message->send_bytes, done);
        if (coming > 0 && check(comm,
                                mpi->Irecv((char *)message->receive + done, coming, mpi->byte, rank,
                                           TAG, mpi->ranks, &requests[count]),
                                "receive"))
            partners[count++] = rank;
        if (going > 0 && check(comm,
                               mpi->Isend((const char *)message->send + done, going, mpi->byte,
                                          rank, TAG, mpi->ranks, &requests[count]),
                               "send"))
            partners[count++] = rank;
    }
    pthread_mutex_unlock(&turn);
    const double since = moebit_seconds();
    for (int i = 0; i < count && moebit_ok(comm->context); i++)
        await(comm, &requests[i], since, partners[i]);
    return count > 0 && moebit_ok(comm->context);
}

bool moebit_mpi_exchange(moebit_comm *comm, const moebit_message *messages)
{
    if (!check_thread(comm))
        return false;
    for (size_t done = 0; move_pieces(comm, messages, done);)
        done += PIECE_BYTES;
    return moebit_ok(comm->context) || give_up(comm);
}

void moebit_mpi_close(moebit_comm *comm)
{
    struct moebit_mpi *mpi = comm->mpi;
    if (!mpi)
        return;
    if (comm->timed_out)
        rank_lost = true;
    if (comm->lent)
        return;
    int ended = 0;
    if (mpi->duplicated && mpi->Finalized(&ended) == 0 && !ended && thread_may_call(mpi))
        (void)IN_TURN(mpi->Comm_free(&mpi->ranks));
    free(mpi);
}
