/* The benchmark's inputs, and their copies in each backend's memory. */
#include "bench/session.h"

#include "common/numerics/recipe_nvfp4.h"

#define POOL_VALUES (1 << 20)
#define PIECE_VALUES 4096
#define OUTLIER_PERIOD 256
#define OUTLIER_GAIN 50.0f
#define GAUSSIAN_BOUND 4.9f

int64_t bench_row_bytes(const moebit_tensor *tensor)
{
    return moebit_tensor_cols(tensor) * (int64_t)moebit_dtype_size(tensor->dtype);
}

int64_t bench_bytes(const moebit_tensor *tensor)
{
    return moebit_tensor_rows(tensor) * bench_row_bytes(tensor);
}

moebit_tensor bench_tensor(bench_session *session, moebit_context *context, moebit_dtype dtype,
                           int64_t rows, int64_t cols)
{
    moebit_tensor tensor = moebit_tensor_2d(NULL, dtype, rows, cols);
    tensor.data = bench_alloc(session, context, bench_bytes(&tensor));
    return tensor;
}

static void fill_pool(bench_session *session)
{
    session->pool = bench_alloc(session, session->host, POOL_VALUES * (int64_t)sizeof(float));
    for (int i = 0; i < POOL_VALUES && bench_ok(session); i++)
        session->pool[i] = moebit_random_normal(&session->random);
}

moebit_tensor bench_gaussian(bench_session *session, int64_t rows, int64_t cols, float deviation,
                             bool outliers)
{
    if (!session->pool)
        fill_pool(session);
    const moebit_tensor tensor =
        bench_tensor(session, session->host, MOEBIT_DTYPE_BF16, rows, cols);
    for (int64_t row = 0; row < rows && bench_ok(session); row++) {
        uint16_t *codes = (uint16_t *)tensor.data + row * cols;
        for (int64_t first = 0; first < cols; first += PIECE_VALUES) {
            const float *piece = session->pool + moebit_random_between(&session->random, 0,
                                                                       POOL_VALUES - PIECE_VALUES);
            const int64_t count = moebit_least(PIECE_VALUES, cols - first);
            for (int64_t i = 0; i < count; i++)
                codes[first + i] = moebit_bf16_encode(piece[i] * deviation);
        }
        for (int64_t col = OUTLIER_PERIOD / 3; outliers && col < cols; col += OUTLIER_PERIOD)
            codes[col] = moebit_bf16_encode(moebit_bf16_decode(codes[col]) * OUTLIER_GAIN);
    }
    return tensor;
}

moebit_tensor bench_tokens(bench_session *session, int64_t cols)
{
    const bench_options *options = session->options;
    return bench_gaussian(session, options->most_tokens, cols, 1, options->outliers);
}

float bench_token_amax(const bench_session *session)
{
    return GAUSSIAN_BOUND * (session->options->outliers ? OUTLIER_GAIN : 1);
}

float bench_decode_scale(moebit_format format, float amax)
{
    if (format == MOEBIT_FORMAT_NVFP4)
        return amax / MOEBIT_NVFP4_RANGE;
    return format == MOEBIT_FORMAT_FP8_TENSOR ? amax / MOEBIT_E4M3_MAX : 1;
}

bench_matrix bench_quantized_shape(bench_session *session, moebit_context *context,
                                   moebit_format format, int64_t rows, int64_t cols,
                                   int32_t block_rows)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    bench_matrix matrix = {.decode = 1};
    matrix.data = bench_tensor(session, context, traits->dtype, rows, cols / traits->packing);
    if (traits->block > 0)
        matrix.scale =
            bench_tensor(session, context, traits->scale_dtype, moebit_ceil_div(rows, block_rows),
                         moebit_ceil_div(cols, traits->block));
    else if (moebit_has_row_scales(format))
        matrix.scale = bench_tensor(session, context, MOEBIT_DTYPE_F32, rows, 1);
    else if (moebit_scaling_of(format) == MOEBIT_SCALING_TENSOR)
        matrix.scale = bench_tensor(session, context, MOEBIT_DTYPE_F32, 1, 1);
    return matrix;
}

bench_matrix bench_quantized(bench_session *session, moebit_tensor x, moebit_format format,
                             float amax, int32_t block_rows)
{
    moebit_quantize_args args;
    moebit_quantize_defaults(&args, sizeof args);
    args.format = format;
    args.block_rows = format == MOEBIT_FORMAT_FP8_BLOCK ? block_rows : 1;
    bench_matrix matrix = bench_quantized_shape(session, session->host, format, x.shape[0],
                                                x.shape[1], args.block_rows);
    matrix.decode = bench_decode_scale(format, amax);
    args.x = x;
    args.data = matrix.data;
    args.scale = matrix.scale;
    if (moebit_has_global_scale(format))
        args.global_decode_scale = moebit_tensor_1d(&matrix.decode, MOEBIT_DTYPE_F32, 1);
    if (bench_ok(session))
        bench_check(session, session->host, moebit_quantize(session->host, &args));
    if (moebit_scaling_of(format) == MOEBIT_SCALING_TENSOR) /* `decode` has it */
        matrix.scale = (moebit_tensor){0};
    return matrix;
}

moebit_tensor bench_upload(bench_session *session, const bench_side *side, moebit_tensor host)
{
    if (host.dtype == MOEBIT_DTYPE_NONE)
        return host;
    moebit_tensor copy = host;
    copy.data = bench_alloc(session, side->context, bench_bytes(&host));
    bench_copy(session, side->context, copy.data, host.data, bench_bytes(&host));
    return copy;
}

moebit_tensor bench_upload_tokens(bench_session *session, const bench_side *side,
                                  moebit_tensor host)
{
    if (host.dtype == MOEBIT_DTYPE_NONE)
        return host;
    host.shape[0] = side->tokens;
    if (!side->picks)
        return bench_upload(session, side, host);
    const int64_t bytes = bench_row_bytes(&host);
    const moebit_tensor copy =
        bench_tensor(session, side->context, host.dtype, side->tokens, host.shape[1]);
    for (int64_t i = 0; i < side->tokens && bench_ok(session); i++)
        bench_copy(session, side->context, (uint8_t *)copy.data + i * bytes,
                   (const uint8_t *)host.data + side->picks[i] * bytes, bytes);
    return copy;
}
