#include "common/runtime/arguments.h"

void moebit_evaluate_defaults(moebit_evaluate_args *args, size_t size)
{
    const moebit_evaluate_args defaults = {0};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

moebit_status moebit_evaluate(moebit_context *context, const moebit_evaluate_args *args)
{
    moebit_evaluate_args call;
    moebit_evaluate_defaults(&call, sizeof call);
    if (moebit_begin(context, "evaluate") && moebit_adopt(context, &call, sizeof call, args) &&
        moebit_expect_choice(context, "function", (int)call.function) &&
        moebit_expect_tensor(context, "x", &call.x, MOEBIT_FLOATS)) {
        const moebit_evaluate_job job = {moebit_tensor_rows(&call.x), moebit_tensor_cols(&call.x),
                                         call.function, moebit_view_of(&call.x),
                                         moebit_view_of(&call.y)};
        if (moebit_expect_matrix(context, "y", &call.y, MOEBIT_F32, job.rows, job.cols))
            MOEBIT_RUN(context, evaluate, &job);
    }
    return moebit_end(context);
}
