/* Rounds three numbers to FP4. */
#include <moebit/moebit.h>

#include <stdio.h>

int main(void)
{
    moebit_context *context = NULL;
    moebit_error error;
    if (moebit_context_create(NULL, &context, &error) != MOEBIT_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    float x[] = {0.7f, 2.5f, -100}, y[3] = {0};
    moebit_evaluate_args args;
    moebit_evaluate_defaults(&args, sizeof args);
    args.function = MOEBIT_FUNCTION_ROUND_E2M1;
    args.x = moebit_tensor_2d(x, MOEBIT_DTYPE_F32, 1, 3);
    args.y = moebit_tensor_2d(y, MOEBIT_DTYPE_F32, 1, 3);
    moebit_status status = moebit_evaluate(context, &args);
    if (status == MOEBIT_OK)
        printf("%g %g %g\n", y[0], y[1], y[2]);
    else
        fprintf(stderr, "%s\n", moebit_last_error(context));
    moebit_context_destroy(context);
    return status != MOEBIT_OK;
}
