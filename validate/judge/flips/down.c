/* The second half of the layer as a linear map. The matrix is read from the weights. Every factor
 * around it is measured on the library's own steps, so that no scale is restated here. */
#include "validate/judge/flips/flips.h"

#include "validate/judge/flips/matrix.h"
#include "validate/ops/moe/moe.h"

#include <string.h>

#define MOST_UNFITTED 0.05 /* of a slot's term, if the sum is linear in the rows */

/* The result with one slot's rows alone, less that with none, is a multiple of those rows. */
static bool measure_factors(moebit_down *down)
{
    moebit_trace *trace = down->trace;
    moebit_judge_state *judge = trace->result.judge;
    int64_t tokens = trace->result.tokens, slots = trace->routes / tokens, cols = down->cols;
    moebit_pool pool = {0};
    moebit_tensor all = moebit_tensor_named(judge, trace->inputs[MOEBIT_STEP_FINALIZE], "gemm2");
    moebit_tensor alone = moebit_new_tensor(judge, &pool, all);
    size_t bytes = (size_t)cols * moebit_dtype_size(all.dtype);
    const float *rest =
        moebit_trace_with(trace, MOEBIT_STEP_FINALIZE, "gemm2", alone, "out.y", &pool);
    bool linear = rest != NULL;
    for (int64_t slot = 0; linear && slot < slots; slot++) {
        memset(alone.data, 0, moebit_count_bytes(&alone));
        for (size_t route = (size_t)slot; route < (size_t)trace->routes; route += (size_t)slots)
            memcpy((char *)alone.data + route * bytes, (char *)all.data + route * bytes, bytes);
        moebit_pool own = {0};
        const float *y =
            moebit_trace_with(trace, MOEBIT_STEP_FINALIZE, "gemm2", alone, "out.y", &own);
        linear = y != NULL;
        for (int64_t token = 0; linear && token < tokens; token++) {
            const float *row = down->rows + (token * slots + slot) * cols;
            double product = 0, size = 0, term = 0, rounded = 0;
            for (int64_t col = 0, at = token * cols; col < cols; col++, at++) {
                double added = (double)y[at] - rest[at];
                product += added * row[col];
                size += (double)row[col] * row[col];
                term += added * added;
                rounded += (double)rest[at] * rest[at];
            }
            if (!(size > 0 && isfinite(size + term)))
                continue;
            down->factors[token * slots + slot] = (float)(product / size);
            linear = term - product * product / size <= pow(MOST_UNFITTED, 2) * (term + rounded);
        }
        moebit_pool_release(&own);
    }
    moebit_pool_release(&pool);
    return linear;
}

/* A layer of that expert alone is prepared, which undoes whatever layout the case has. */
static moebit_weights *plain_expert(moebit_judge_state *judge, moebit_context *plain,
                                    const moebit_file *whole, int32_t expert, int64_t hidden)
{
    moebit_file *alone = NULL, *results = NULL;
    MOEBIT_JUDGE_CALL(judge, moebit_case_create("moe", NULL, &alone, judge->error));
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&results, judge->error));
    for (const moebit_field *field = moebit_expert_fields; field->name; field++)
        if (moebit_is_key(field))
            moebit_put_key(judge, alone, field->name, moebit_file_get(whole, field->name));
        else
            moebit_put_tensor(judge, alone, field->name,
                              moebit_tensor_named(judge, whole, field->name));
    moebit_put_key(judge, alone, "w13_layout", moebit_file_get(whole, "w13_layout"));
    moebit_put_key(judge, alone, "scale_layout", moebit_file_get(whole, "scale_layout"));
    moebit_put_key(judge, alone, "shards", NULL);
    moebit_put_key(judge, alone, "last_stage", "quantize");
    int32_t id = 0;
    float one = 1;
    /* One expert's input scale may be 0. */
    for (const char *const *name = (const char *[]){"w13_input_scale", "w2_input_scale", NULL};
         *name; name++)
        if (moebit_file_find(whole, *name))
            moebit_put_tensor(judge, alone, *name, moebit_tensor_1d(&one, MOEBIT_DTYPE_F32, 1));
    moebit_pool pool = {0};
    moebit_put_tensor(judge, alone, "keep", moebit_tensor_1d(&expert, MOEBIT_DTYPE_I32, 1));
    moebit_put_tensor(judge, alone, "topk_ids", moebit_tensor_2d(&id, MOEBIT_DTYPE_I32, 1, 1));
    moebit_put_tensor(judge, alone, "topk_weights", moebit_tensor_2d(&one, MOEBIT_DTYPE_F32, 1, 1));
    moebit_put_tensor(
        judge, alone, "x",
        moebit_new_tensor(judge, &pool, moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, 1, hidden)));
    moebit_weights *weights = NULL;
    MOEBIT_JUDGE_CALL(judge, moebit_runner_execute(plain, alone,
                                                   &(moebit_runner_options){.prepared = &weights},
                                                   results, judge->error));
    moebit_file_close(results);
    moebit_file_close(alone);
    moebit_pool_release(&pool);
    return weights;
}

static moebit_context *plain_context(moebit_judge_state *judge)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = MOEBIT_BACKEND_REF;
    moebit_context *context = NULL;
    MOEBIT_JUDGE_CALL(judge, moebit_context_create(&config, &context, judge->error));
    return context;
}

const float *moebit_read_w2(moebit_judge_state *judge, const moebit_file *inputs, int64_t rows,
                            int64_t cols)
{
    moebit_context *plain = plain_context(judge);
    moebit_weights *weights = plain_expert(judge, plain, inputs, 0, rows);
    float *matrix = moebit_pool_take(judge, &judge->pool, rows * cols, sizeof *matrix);
    if (matrix)
        moebit_decode_w2(weights, matrix);
    moebit_weights_destroy(plain, weights);
    moebit_context_destroy(plain);
    return matrix;
}

bool moebit_down_open(moebit_down *down, moebit_trace *trace)
{
    moebit_judge_state *judge = trace->result.judge;
    moebit_pool *pool = &trace->run.pool;
    int64_t cols = trace->result.cols;
    *down = (moebit_down){trace, plain_context(judge), .cols = cols};
    moebit_tensor rows = moebit_tensor_named(judge, trace->run.results, "out.gemm2");
    if (moebit_count_elements(&rows) != trace->routes * cols)
        return false;
    down->rows = moebit_widened(judge, pool, rows).data;
    down->biases =
        moebit_trace_with(trace, MOEBIT_STEP_GEMM2, "h",
                          moebit_new_tensor(judge, pool, trace->h.data), "out.gemm2", pool);
    down->factors = moebit_pool_take(judge, pool, trace->routes, sizeof(float));
    down->matrix = moebit_pool_take(judge, pool, cols * trace->channels, sizeof(float));
    down->sizes = moebit_pool_take(judge, pool, trace->channels, sizeof(float));
    down->products = moebit_pool_take(judge, pool, cols, sizeof(float));
    if (!down->products || !down->biases)
        return false;
    if (trace->result.last == MOEBIT_STEP_FINALIZE)
        return measure_factors(down);
    for (int64_t route = 0; route < trace->routes; route++)
        down->factors[route] = 1;
    return true;
}

void moebit_down_release(moebit_down *down)
{
    moebit_context_destroy(down->plain);
}

float moebit_down_read(moebit_down *down, int64_t route)
{
    const moebit_trace *trace = down->trace;
    moebit_judge_state *judge = trace->result.judge;
    if (trace->experts[route] < 0 || down->factors[route] == 0)
        return 0;
    int64_t channels = trace->channels;
    moebit_weights *weights = plain_expert(judge, down->plain, trace->result.inputs,
                                           (int32_t)trace->experts[route], down->cols);
    moebit_pool pool = {0};
    float *terms = moebit_pool_take(judge, &pool, channels, sizeof *terms);
    if (terms)
        moebit_decode_w2(weights, down->matrix);
    memset(down->sizes, 0, (size_t)channels * sizeof(float));
    const float *h = trace->decoded + route * channels;
    /* Products are taken in units of the largest element, so that their squares stay in range. */
    float unit = 0;
    for (int64_t i = 0; i < channels; i++)
        unit = fmaxf(unit, fabsf(h[i]));
    double product = 0, size = 0;
    for (int64_t row = 0; terms && unit > 0 && row < down->cols; row++) {
        float *values = down->matrix + row * channels, *sizes = down->sizes, inverse = 1 / unit;
        for (int64_t i = 0; i < channels; i++) {
            sizes[i] += values[i] * values[i];
            terms[i] = values[i] * (h[i] * inverse);
        }
        down->products[row] = moebit_dot_floats(terms, terms, channels);
        double sum = moebit_dot_floats(values, h, channels);
        int64_t at = route * down->cols + row;
        product += sum * ((double)down->rows[at] - down->biases[at]);
        size += sum * sum;
    }
    moebit_weights_destroy(down->plain, weights);
    moebit_pool_release(&pool);
    float gain = size > 0 ? (float)(product / size) * down->factors[route] : 0;
    for (int64_t row = 0; row < down->cols; row++)
        down->products[row] = sqrtf(down->products[row]) * unit * fabsf(gain);
    return isfinite(gain) ? gain : 0;
}
