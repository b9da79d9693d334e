/* The calls that only copy: the barrier and the all-gather. */
#include "comm/comm.h"

static void do_nothing(moebit_comm *comm)
{
    (void)comm;
}

moebit_status moebit_barrier(moebit_comm *comm)
{
    static moebit_comm_step *const steps[] = {do_nothing, NULL};
    if (moebit_call_begin(comm, "barrier", 0))
        comm->steps = steps;
    return moebit_call_started(comm);
}

void moebit_all_gather_defaults(moebit_all_gather_args *args, size_t size)
{
    const moebit_all_gather_args defaults = {0};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static void store_rows(moebit_comm *comm)
{
    const moebit_all_gather_args *args = comm->call;
    const moebit_tensor *rows = &comm->inbox.rows;
    if (moebit_expect_matrix(comm->context, "y", &args->y, MOEBIT_ANY_DTYPE, rows->shape[0],
                             rows->shape[1]))
        moebit_copy_rows(comm, &args->y, rows);
}

static void post_rows(moebit_comm *comm, const moebit_all_gather_args *args)
{
    static moebit_comm_step *const steps[] = {store_rows, NULL};
    const int64_t cols = moebit_tensor_cols(&args->x);
    if (!moebit_expect_tensor(comm->context, "x", &args->x, MOEBIT_ANY_DTYPE) ||
        !moebit_expect_matrix(comm->context, "y", &args->y, MOEBIT_ONLY(args->x.dtype),
                              moebit_tensor_rows(&args->y), cols))
        return;
    moebit_agree_choice(comm, "the type", "dtype", (int)args->x.dtype);
    moebit_agree(comm, "the number of columns", cols);
    moebit_agree(comm, "the number of rows in y", moebit_tensor_rows(&args->y));
    const moebit_tensor rows =
        moebit_comm_matrix(comm, args->x.dtype, moebit_tensor_rows(&args->x), cols);
    moebit_copy_rows(comm, &rows, &args->x);
    moebit_post(comm, rows, NULL);
    comm->steps = steps;
}

moebit_status moebit_all_gather(moebit_comm *comm, const moebit_all_gather_args *args)
{
    moebit_all_gather_args *call = moebit_call_begin(comm, "all_gather", sizeof *call);
    if (call && moebit_adopt(comm->context, call, sizeof *call, args))
        post_rows(comm, call);
    return moebit_call_started(comm);
}
