/* The result's width is read off the results. Every shape of step is then tried with every grid on
 * a sample of the rows, and the best is refined on all of them, a parameter at a time. */
#include "probe/fit.h"

#include "common/jobs/operand.h"
#include "probe/stimuli.h"

#include <stdlib.h>

#define SAMPLE_ROWS 1024

/* With more than 40 grid bits, the sum of a step of FP4 is no longer exact in a double. */
static const struct {
    int low, high;
} limits[] = {
    [PROBE_PRODUCTS] = {1, MOEBIT_LONG_STEP},
    [PROBE_TERM_PRODUCTS] = {1, MOEBIT_LONG_STEP},
    [PROBE_GRID_BITS] = {8, 40},
    [PROBE_RESULT_BITS] = {1, 23},
    [PROBE_LEAST_EXPONENT] = {-160, -120},
};

typedef struct evidence {
    const moebit_dot_args *recording;
    int64_t first_row, rows;
    int depth;
    moebit_factor *a, *b; /* [rows, depth], under the reading being tried */
} evidence;

static void decode(const evidence *data, moebit_format format, const moebit_tensor *elements,
                   const moebit_tensor *scales, moebit_reading reading, moebit_factor *factors)
{
    const moebit_operand operand = {.format = format,
                                    .data = elements->data,
                                    .data_stride = moebit_tensor_cols(elements) *
                                                   (int64_t)moebit_dtype_size(elements->dtype),
                                    .scales = scales->data,
                                    .scale_stride = moebit_tensor_cols(scales)};
    for (int64_t row = 0; row < data->rows; row++)
        for (int k = 0; k < data->depth; k++)
            *factors++ = moebit_operand_factor(&operand, reading, row, k);
}

static void read_as(const evidence *data, moebit_reading reading)
{
    const moebit_dot_args *args = data->recording;
    decode(data, args->a_format, &args->a, &args->a_scale, reading, data->a);
    decode(data, args->b_format, &args->b, &args->b_scale, reading, data->b);
}

/* Tiny results depend on the floor, which would pass for a change of the grid. */
static bool is_in_sample(const evidence *data, int64_t row)
{
    const float result = ((const float *)data->recording->d.data)[row];
    return row >= data->rows - SAMPLE_ROWS && fabsf(result) > 0x1p-100f;
}

/* Counting stops once it is past `bound`. */
static int64_t count_misses(const evidence *data, const probe_fit *fit, bool sample, int64_t bound)
{
    const int *values = fit->values;
    const moebit_dot_plan plan = {.model = {values[PROBE_PRODUCTS], values[PROBE_TERM_PRODUCTS],
                                            values[PROBE_GRID_BITS], values[PROBE_RESULT_BITS],
                                            values[PROBE_LEAST_EXPONENT]},
                                  .reading = fit->reading};
    const float *c = data->recording->c.data, *d = data->recording->d.data;
    int64_t misses = 0;
    for (int64_t row = data->rows - 1; row >= data->first_row && misses <= bound; row--) {
        if (sample && !is_in_sample(data, row))
            continue;
        moebit_dot_sum sum;
        sum.chain = c[row];
        moebit_dot_extend_chain(&plan, &sum, data->a + row * data->depth,
                                data->b + row * data->depth, data->depth);
        misses += moebit_bits(sum.chain) != moebit_bits(d[row]);
    }
    return misses;
}

static bool is_possible(const evidence *data, const probe_fit *fit)
{
    int products = fit->values[PROBE_PRODUCTS], term_products = fit->values[PROBE_TERM_PRODUCTS];
    /* K = 96 might be a step of 64 and a shorter one. */
    if (products < 1 || term_products < 1 || products > data->depth ||
        (data->depth % products != 0 && products != MOEBIT_DOT_SPAN) ||
        products % term_products != 0 || data->depth % term_products != 0)
        return false;
    if (fit->reading == MOEBIT_READ_AS_FP16)
        return products == 32 && term_products == 1;
    return fit->reading == MOEBIT_READ_GROUPED || term_products == 1;
}

static bool suits(const moebit_dot_args *args, moebit_reading reading)
{
    const moebit_format_traits *traits = moebit_format_describe(args->a_format);
    if (reading == MOEBIT_READ_GROUPED)
        return moebit_is_fp4(args->a_format) && moebit_is_fp4(args->b_format);
    return reading == MOEBIT_READ_NATIVE ||
           (!traits->block && moebit_dtype_size(traits->dtype) == 1);
}

static int widest_fraction(const evidence *data)
{
    const float *d = data->recording->d.data;
    uint32_t used = 0;
    for (int64_t row = 0; row < data->rows; row++)
        used |= isnormal(d[row]) ? moebit_bits(d[row]) : 0;
    int bits = 23;
    while (bits > 1 && !(used >> (23 - bits) & 1))
        bits--;
    return bits;
}

/* Tries every value of one parameter, and keeps in `best` the one that explains the most. */
static bool scan(const evidence *data, probe_fit trial, probe_parameter parameter, bool sample,
                 probe_fit *best)
{
    bool improved = false;
    best->pinned[parameter] = true;
    for (int value = limits[parameter].high; value >= limits[parameter].low; value--) {
        trial.values[parameter] = value;
        if (!is_possible(data, &trial))
            continue;
        int64_t misses = count_misses(data, &trial, sample, best->misses);
        if (misses < best->misses) {
            memcpy(best->values, trial.values, sizeof best->values);
            best->reading = trial.reading;
            best->misses = misses;
            best->pinned[parameter] = improved = true;
        } else if (misses == best->misses && value != best->values[parameter]) {
            best->pinned[parameter] = false;
        }
    }
    return improved;
}

static void search_shapes(const evidence *data, moebit_reading reading, probe_fit *best)
{
    probe_fit trial = *best;
    trial.reading = reading;
    read_as(data, reading);
    for (int products = data->depth; products >= 1; products--) {
        for (int term_products = products; term_products >= 1; term_products--) {
            trial.values[PROBE_PRODUCTS] = products;
            trial.values[PROBE_TERM_PRODUCTS] = term_products;
            if (is_possible(data, &trial))
                scan(data, trial, PROBE_GRID_BITS, true, best);
        }
    }
}

static void search(const evidence *data, probe_fit *best)
{
    static const moebit_reading readings[] = {MOEBIT_READ_GROUPED, MOEBIT_READ_NATIVE,
                                              MOEBIT_READ_AS_FP16};
    *best = (probe_fit){.misses = INT64_MAX};
    best->values[PROBE_RESULT_BITS] = widest_fraction(data);
    best->values[PROBE_LEAST_EXPONENT] = -135; /* near every known floor */
    for (size_t i = 0; i < sizeof readings / sizeof *readings; i++)
        if (suits(data->recording, readings[i]))
            search_shapes(data, readings[i], best);

    read_as(data, best->reading);
    best->misses = count_misses(data, best, false, INT64_MAX);
    for (bool improved = true; improved;) {
        improved = false;
        for (int parameter = PROBE_PARAMETER_COUNT - 1; parameter >= 0; parameter--)
            improved |= scan(data, *best, (probe_parameter)parameter, false, best);
    }
}

/* Asked apart, since the adder may cut other sums when c is the largest term than when it is not.
 */
static int fit_tiny_groups(evidence data, probe_fit fit)
{
    data.first_row = PROBE_PLAIN_ROWS;
    data.rows = PROBE_PLAIN_ROWS + PROBE_TINY_ROWS;
    fit.misses = INT64_MAX;
    scan(&data, fit, PROBE_TERM_PRODUCTS, false, &fit);
    return fit.misses == 0 && fit.pinned[PROBE_TERM_PRODUCTS] ? fit.values[PROBE_TERM_PRODUCTS] : 0;
}

moebit_status probe_fit_parameters(const moebit_dot_args *recording, probe_fit *fit,
                                   moebit_error *error)
{
    evidence data = {.recording = recording,
                     .rows = moebit_tensor_rows(&recording->a),
                     .depth = (int)moebit_tensor_cols(&recording->a) *
                              moebit_format_describe(recording->a_format)->packing};
    data.a = calloc(2 * (size_t)(data.rows * data.depth), sizeof *data.a);
    if (!data.a)
        return moebit_error_memory(error);
    data.b = data.a + data.rows * data.depth;
    search(&data, fit);
    if (recording->a_format == MOEBIT_FORMAT_NVFP4)
        fit->tiny_term_products = fit_tiny_groups(data, *fit);
    free(data.a);
    return MOEBIT_OK;
}
