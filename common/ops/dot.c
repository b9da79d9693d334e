#include "common/options/mma_models.h"

#include "common/ops/quantized_tensor.h"
#include "common/options/overrides.h"
#include "common/options/presets.h"
#include "moebit/dot.h"

#include <inttypes.h>

void moebit_dot_defaults(moebit_dot_args *args, size_t size)
{
    const moebit_dot_args defaults = {.a_format = MOEBIT_FORMAT_NVFP4,
                                      .b_format = MOEBIT_FORMAT_NVFP4};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

typedef struct operand_names {
    const char *format, *data, *scale, *width;
} operand_names;

static bool check_operand(moebit_context *context, moebit_quantized *operand, operand_names names)
{
    if (!moebit_expect_format(context, names.format, operand->format))
        return false;
    if (moebit_has_outer_scale(operand->format))
        return moebit_invalid(context,
                              "the scale of %s plays no part in a dot product; make %s e4m3",
                              moebit_format_name(operand->format), names.format);
    if (!moebit_measure_quantized(context, operand, names.data))
        return false;
    const bool tall_blocks = moebit_scaling_of(operand->format) == MOEBIT_SCALING_TILE &&
                             moebit_tensor_rows(&operand->scale) != operand->rows;
    operand->block_rows = tall_blocks ? MOEBIT_FP8_BLOCK : 1;
    return moebit_expect_blocks(context, operand, names.width) &&
           moebit_expect_quantized(context, operand, names.data, names.scale, 0);
}

static bool check_sums(moebit_context *context, const char *name, const moebit_tensor *sums,
                       unsigned dtypes, const moebit_gemm_job *job)
{
    return job->paired
               ? moebit_expect_flat(context, name, sums, dtypes, job->routes)
               : moebit_expect_matrix(context, name, sums, dtypes, job->routes, job->b.rows);
}

static bool plan(moebit_context *context, const moebit_dot_args *args, moebit_gemm_job *job)
{
    moebit_numerics numerics;
    moebit_quantized a = {.format = args->a_format, .data = args->a, .scale = args->a_scale};
    moebit_quantized b = {.format = args->b_format, .data = args->b, .scale = args->b_scale};
    if (!moebit_resolve(context, args->numerics, &numerics) ||
        !moebit_expect_choice(context, "pairing", (int)args->pairing) ||
        !check_operand(context, &a,
                       (operand_names){"a_format", "a", "a_scale", "the width of a"}) ||
        !check_operand(context, &b,
                       (operand_names){"b_format", "b", "b_scale", "the width of b"}) ||
        !moebit_expect_overrides_read(context, args->numerics, &numerics,
                                      moebit_options_of_dot(&numerics, a.format, b.format)))
        return false;
    const bool paired = args->pairing == MOEBIT_PAIRING_ROWS;
    if (a.cols != b.cols)
        return moebit_invalid(context, "a has rows of %" PRId64 " elements and b of %" PRId64,
                              a.cols, b.cols);
    if (paired && a.rows != b.rows)
        return moebit_invalid(context,
                              "the %" PRId64 " rows of a cannot pair with the %" PRId64 " of b",
                              a.rows, b.rows);
    *job = (moebit_gemm_job){
        .plan = moebit_plan_dot(&numerics, a.format, b.format, a.cols),
        .a = moebit_operand_of(&a),
        .b = {.experts = 1, .rows = b.rows, .cols = b.cols, .plain = moebit_operand_of(&b)},
        .routes = a.rows,
        .routes_per_row = 1,
        .paired = paired,
        .c = moebit_address_of(&args->c),
        .c_stride = paired ? 1 : moebit_stride(&args->c),
        .d = args->d.data,
        .d_stride = paired ? 1 : moebit_stride(&args->d),
    };
    return check_sums(context, "c", &args->c, MOEBIT_F32 | MOEBIT_OPTIONAL, job) &&
           check_sums(context, "d", &args->d, MOEBIT_F32, job);
}

/* Packs b where the backend would pack weights, so that a dot product runs the layer's kernels. */
static void compose(moebit_context *context, const void *opaque)
{
    moebit_gemm_job job = *(const moebit_gemm_job *)opaque;
    if (job.routes == 0 || job.b.rows == 0)
        return;
    job.b.partner = job.a.format;
    const bool packable = context->backend.packed_bytes && !job.paired && !job.c && job.b.cols > 0;
    const size_t packed_bytes = packable ? context->backend.packed_bytes(context, &job.b) : 0;
    if (packed_bytes > 0) {
        const moebit_operand plain = job.b.plain;
        job.b.packed = moebit_take(context, (int64_t)packed_bytes, 1);
        job.b.plain = (moebit_operand){.format = plain.format, .block_rows = plain.block_rows};
        if (moebit_running(context))
            context->backend.pack(context, &job.b, 0, &plain);
    }
    context->backend.gemm(context, &job);
}

moebit_status moebit_dot(moebit_context *context, const moebit_dot_args *args)
{
    moebit_dot_args call;
    moebit_gemm_job job;
    moebit_dot_defaults(&call, sizeof call);
    if (moebit_begin(context, "dot") && moebit_adopt(context, &call, sizeof call, args) &&
        plan(context, &call, &job))
        moebit_execute(context, compose, &job);
    return moebit_end(context);
}
