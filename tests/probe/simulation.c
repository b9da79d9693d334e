#include "tests/probe/simulation.h"

#include "common/jobs/operand.h"
#include "common/options/mma_models.h"
#include "tests/support/harness.h"

simulation simulated;

static void decode_row(moebit_format format, const moebit_tensor *data, const moebit_tensor *scales,
                       const moebit_dot_plan *plan, int64_t row, moebit_factor *factors)
{
    const moebit_operand operand = {.format = format,
                                    .data = data->data,
                                    .data_stride =
                                        data->shape[1] * (int64_t)moebit_dtype_size(data->dtype),
                                    .scales = scales->data,
                                    .scale_stride = scales->shape[1]};
    for (int k = 0; k < plan->depth; k++)
        factors[k] = moebit_operand_factor(&operand, plan->reading, row, k);
}

static moebit_status deliver(const moebit_tensor *results)
{
    if (simulated.alter_results)
        simulated.alter_results(results);
    return MOEBIT_OK;
}

static moebit_status multiply(const probe_device *device, const probe_instruction *instruction,
                              bool twin, const moebit_dot_args *args, moebit_error *error)
{
    (void)device;
    if (simulated.trapping && strcmp(instruction->name, simulated.trapping) == 0)
        return moebit_error_set(error, MOEBIT_DEVICE_ERROR, "an illegal instruction");
    moebit_numerics numerics = {.accumulate = twin ? MOEBIT_ACCUMULATE_SM100 : simulated.accumulate,
                                .instruction = instruction->selector,
                                .promotion = MOEBIT_PROMOTION_NONE,
                                .split_k = 1};
    moebit_dot_plan plan =
        moebit_plan_dot(&numerics, args->a_format, args->b_format, instruction->depth);
    if (simulated.alter_plan)
        simulated.alter_plan(&plan);
    for (int64_t row = 0; row < args->d.shape[0]; row++) {
        moebit_factor a[MOEBIT_LONG_STEP] = {0}, b[MOEBIT_LONG_STEP] = {0};
        moebit_dot_sum sum;
        decode_row(args->a_format, &args->a, &args->a_scale, &plan, row, a);
        decode_row(args->b_format, &args->b, &args->b_scale, &plan, row, b);
        const float c = ((const float *)args->c.data)[row];
        if (simulated.fours_without_c) {
            plan.model.term_products = 16;
            for (int k = 0; k < plan.depth; k++)
                if (fabs(a[k].value * b[k].value) > 2 * fabsf(c))
                    plan.model.term_products = 4;
        }
        moebit_dot_start(&plan, &sum, c);
        for (int k = 0; k < plan.depth; k += MOEBIT_DOT_SPAN)
            moebit_dot_feed(&plan, &sum, a + k, b + k, k, (moebit_interval_scales){1, 1});
        ((float *)args->d.data)[row] = moebit_dot_result(&sum);
    }
    return deliver(&args->d);
}

static moebit_status evaluate(const probe_device *device, bool twin,
                              const moebit_evaluate_args *args, moebit_error *error)
{
    (void)device, (void)twin, (void)error;
    assert_ok(moebit_evaluate(context, args));
    return deliver(&args->y);
}

static moebit_status matmul(const probe_device *device, const moebit_dot_args *args,
                            moebit_error *error)
{
    if (device->capability < 100 &&
        moebit_format_describe(args->a_format)->scale_dtype == MOEBIT_DTYPE_U8)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED, "no kernel");
    /* Any order of summing must do, and this one is not the exact model's. */
    moebit_dot_args own = *args;
    own.numerics = numerics_of("hopper split_k=2");
    assert_ok(moebit_dot(context, &own));
    return deliver(&args->d);
}

moebit_status probe_open_gpu(probe_device *device, moebit_error *error)
{
    *device = (probe_device){.description = "a simulation",
                             .capability = simulated.capability,
                             .multiply = multiply,
                             .evaluate = evaluate,
                             .matmul = matmul};
    return simulated.capability ? MOEBIT_OK : moebit_error_set(error, MOEBIT_UNSUPPORTED, "no GPU");
}

void probe_close_gpu(probe_device *device)
{
    (void)device;
}
