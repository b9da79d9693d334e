#include "validate/generate/generator.h"

#include "validate/case/staging.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define NORMAL_REACH 5.0f
#define REALISTIC_REACH 29.0f
#define EVEN_REACH 5.25f /* makes a global scale a power of two, under which ties are exact */
#define OUTLIER_GAIN(generator) ((generator)->huge_outliers ? 1000.0f : 50.0f)
#define OUTLIER_PERIOD 61
#define RUN 16
#define FAVOUR 12.0f /* added to a logit, this beats any normal value */

moebit_random moebit_tensor_stream(const moebit_generator *generator, const char *name)
{
    uint64_t stream = 0;
    while (*name)
        stream = stream * 257 + (unsigned char)*name++;
    return moebit_random_seeded(generator->seed, stream);
}

moebit_tensor moebit_make_zeros(moebit_generator *generator, const char *name, moebit_tensor like)
{
    if (moebit_generator_ok(generator) && moebit_present(&like))
        generator->status = moebit_file_add(generator->file, name, &like, generator->error);
    return moebit_generator_ok(generator) && moebit_present(&like)
               ? like
               : moebit_tensor_2d(NULL, MOEBIT_DTYPE_NONE, 0, 0);
}

moebit_tensor moebit_made_tensor(moebit_generator *generator, const char *name)
{
    moebit_tensor tensor = {0};
    if (moebit_generator_ok(generator))
        generator->status = moebit_file_view(generator->file, name, &tensor, generator->error);
    return moebit_present(&tensor) ? tensor : moebit_tensor_2d(NULL, MOEBIT_DTYPE_NONE, 0, 0);
}

void moebit_make_noise(moebit_generator *generator, const char *name, moebit_tensor like)
{
    moebit_tensor tensor = moebit_make_zeros(generator, name, like);
    moebit_random random = moebit_tensor_stream(generator, name);
    size_t bytes = moebit_count_bytes(&tensor);
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
        uint64_t bits = moebit_random_bits(&random);
        memcpy((char *)tensor.data + at, &bits,
               bytes - at < sizeof bits ? bytes - at : sizeof bits);
    }
}

float moebit_data_reach(const moebit_generator *generator)
{
    if (generator->realistic)
        return REALISTIC_REACH;
    if (generator->edges && generator->seed % 2 == 0)
        return EVEN_REACH;
    if (generator->data == MOEBIT_DATA_CANCELLING)
        return ldexpf(NORMAL_REACH, generator->binades);
    return generator->data == MOEBIT_DATA_OUTLIERS ? NORMAL_REACH * OUTLIER_GAIN(generator)
                                                   : NORMAL_REACH;
}

/* Of each 128 columns, 0-31 are large and cancel within runs of 16, and 64-95 between runs. */
static float cancelling(const float *values, int64_t col, float value, float sign, int binades)
{
    int64_t place = col % 128;
    if (place % 64 >= 2 * RUN)
        return value;
    int64_t distance = place < 64 ? RUN / 2 : RUN;
    return place & distance ? sign * values[col - distance] : ldexpf(value, binades);
}

void moebit_fill_ordinary(const moebit_generator *generator, moebit_random *random, float *values,
                          int64_t cols, float deviation)
{
    float gain = 1;
    for (int64_t col = 0; col < cols; col++) {
        if (generator->data == MOEBIT_DATA_SPREAD && col % RUN == 0)
            gain = ldexpf(1, -(int)moebit_random_between(random, 0, 2 * generator->binades));
        if (generator->data == MOEBIT_DATA_OUTLIERS)
            gain = col % OUTLIER_PERIOD == 7 ? OUTLIER_GAIN(generator) : 1;
        float value = moebit_random_normal(random) * gain * fabsf(deviation);
        if (generator->data == MOEBIT_DATA_CANCELLING)
            value = cancelling(values, col, value, copysignf(1, deviation), generator->binades);
        values[col] = value;
    }
}

/* The magnitudes of a type: zero, two subnormals, the least normal, the largest, Inf and NaN. */
enum {
    FINITE_SPECIALS = 5,
    SPECIALS = 7
};
static const uint32_t specials[][SPECIALS] = {
    [MOEBIT_DTYPE_F32] = {0, 1, 0x7fffff, 0x800000, 0x7f7fffff, 0x7f800000, 0x7fc00001},
    [MOEBIT_DTYPE_BF16] = {0, 1, 0x7f, 0x80, 0x7f7f, 0x7f80, 0x7fc1},
    [MOEBIT_DTYPE_F16] = {0, 1, 0x3ff, 0x400, 0x7bff, 0x7c00, 0x7e01},
    [MOEBIT_DTYPE_E4M3] = {0, 1, 0x7, 0x8, 0x7e, 0x7f, 0x7f},
    [MOEBIT_DTYPE_E5M2] = {0, 1, 0x3, 0x4, 0x7b, 0x7c, 0x7e},
    [MOEBIT_DTYPE_U8] = {0, 1, 0x7, 0x8, 0x7e, 0x7f, 0x7f}, /* the E4M3 and E8M0 edges alike */
};

/* Puts special values in a few places: alone, for a block or for a whole row. Most rows stay
 * clean, since a result that is all NaN would hide every other fault. */
void moebit_sprinkle(const moebit_generator *generator, moebit_random *random,
                     const moebit_tensor *tensor)
{
    int64_t rows = moebit_tensor_rows(tensor);
    int64_t cols = moebit_tensor_cols(tensor);
    if (!moebit_describe_data(generator->data).has_specials || rows * cols == 0)
        return;
    int kinds = generator->data == MOEBIT_DATA_NONFINITE ? SPECIALS : FINITE_SPECIALS;
    uint64_t sign = (uint64_t)1 << (8 * moebit_dtype_size(tensor->dtype) - 1);
    for (int64_t left = moebit_random_between(random, 0, 4); left > 0; left--) {
        const int64_t lengths[] = {1, 1, 2 * RUN, cols};
        int64_t length = lengths[moebit_random_between(random, 0, 3)];
        int64_t row = moebit_random_between(random, 0, rows - 1);
        int64_t first = moebit_random_between(random, 0, cols - 1) / length * length;
        int64_t kind = moebit_random_between(random, 0, kinds - 1);
        if (kinds == SPECIALS && moebit_random_one_in(random, 2))
            kind = moebit_random_between(random, FINITE_SPECIALS, SPECIALS - 1);
        for (int64_t col = first; col < first + length && col < cols; col++)
            moebit_element_put(tensor, row * cols + col,
                               specials[tensor->dtype][kind] |
                                   (moebit_random_one_in(random, 2) ? sign : 0));
    }
}

typedef enum style {
    AROUND,
    VALUES,
    LOGITS
} style;

typedef struct row_recipe {
    style style;
    float center;
    float size;
} row_recipe;

/* About log-normal, with a deviation of `binades`: 2^x, linear between the integers. */
static float draw_size(moebit_random *random, float binades)
{
    float exponent = binades * moebit_random_normal(random);
    return ldexpf(1 + exponent - floorf(exponent), (int)floorf(exponent));
}

static void vary_sizes(const moebit_generator *generator, moebit_random *random, float *values,
                       int64_t cols)
{
    moebit_random channels = moebit_tensor_stream(generator, "channels");
    float token = 0.7f * draw_size(random, 0.5f);
    for (int64_t col = 0; col < cols; col++)
        values[col] *= token * draw_size(&channels, 0.75f);
}

static void fill_row(const moebit_generator *generator, moebit_random *random,
                     const row_recipe *recipe, float *values, int64_t cols)
{
    if (recipe->style == AROUND) {
        for (int64_t col = 0; col < cols; col++)
            values[col] = recipe->center + recipe->size * (2 * moebit_random_uniform(random) - 1);
        return;
    }
    /* Rows near either end of fp32's range. */
    int exponent = 0;
    if (generator->data == MOEBIT_DATA_EXTREME && moebit_random_one_in(random, 3))
        exponent = (int)moebit_random_between(random, -140, 120);
    moebit_fill_ordinary(generator, random, values, cols, ldexpf(recipe->size, exponent));
    if (generator->realistic && recipe->style == VALUES)
        vary_sizes(generator, random, values, cols);
    if (recipe->style != LOGITS)
        return;
    if (generator->routes == MOEBIT_ROUTES_ONE_EXPERT)
        values[generator->seed % (uint64_t)cols] = FAVOUR * moebit_data_reach(generator);
    for (int64_t col = 1; col < cols && generator->routes == MOEBIT_ROUTES_EMPTY_EXPERTS; col += 2)
        values[col] = -FAVOUR * moebit_data_reach(generator);
}

static void store_row(moebit_generator *generator, const float *values, const moebit_tensor *tensor,
                      int64_t row)
{
    int64_t cols = moebit_tensor_cols(tensor);
    char *to = (char *)tensor->data + (size_t)(row * cols) * moebit_dtype_size(tensor->dtype);
    if (tensor->dtype == MOEBIT_DTYPE_F32) {
        memcpy(to, values, (size_t)cols * sizeof *values);
        return;
    }
    moebit_quantize_args args;
    moebit_quantize_defaults(&args, sizeof args);
    args.format = tensor->dtype == MOEBIT_DTYPE_BF16 ? MOEBIT_FORMAT_BF16 : MOEBIT_FORMAT_FP16;
    args.x = moebit_tensor_2d(values, MOEBIT_DTYPE_F32, 1, cols);
    args.data = moebit_tensor_2d(to, tensor->dtype, 1, cols);
    generator->status = moebit_context_status(
        generator->converter, moebit_quantize(generator->converter, &args), generator->error);
}

static void make_floats(moebit_generator *generator, const char *name, moebit_tensor like,
                        row_recipe recipe)
{
    moebit_tensor tensor = moebit_make_zeros(generator, name, like);
    int64_t cols = moebit_tensor_cols(&tensor);
    if (moebit_count_elements(&tensor) == 0)
        return;
    float *values = calloc((size_t)cols, sizeof *values);
    if (!values) {
        generator->status = moebit_error_memory(generator->error);
        return;
    }
    moebit_random random = moebit_tensor_stream(generator, name);
    for (int64_t row = 0; row < moebit_tensor_rows(&tensor) && moebit_generator_ok(generator);
         row++) {
        fill_row(generator, &random, &recipe, values, cols);
        store_row(generator, values, &tensor, row);
    }
    free(values);
    if (recipe.style != AROUND) {
        moebit_sprinkle(generator, &random, &tensor);
        generator->has_data = true;
    }
}

void moebit_make_around(moebit_generator *generator, const char *name, moebit_tensor like,
                        float center, float radius)
{
    make_floats(generator, name, like, (row_recipe){AROUND, center, radius});
}

void moebit_make_values(moebit_generator *generator, const char *name, moebit_tensor like,
                        float deviation)
{
    make_floats(generator, name, like, (row_recipe){VALUES, 0, deviation});
}

void moebit_make_logits(moebit_generator *generator, const char *name, moebit_tensor like)
{
    make_floats(generator, name, like, (row_recipe){LOGITS, 0, 1});
    generator->possible_routes = MOEBIT_BIT(MOEBIT_ROUTES_INVALID_IDS) - 1;
}

static bool holds(const moebit_tensor *ids, int64_t first, int64_t end, int64_t id)
{
    while (first < end && moebit_element_value(ids, first) != (double)id)
        first++;
    return first < end;
}

void moebit_make_ids(moebit_generator *generator, const char *name, moebit_tensor like,
                     int64_t experts)
{
    moebit_tensor ids = moebit_make_zeros(generator, name, like);
    moebit_random random = moebit_tensor_stream(generator, name);
    int64_t slots = moebit_tensor_cols(&ids);
    int64_t range = generator->routes == MOEBIT_ROUTES_EMPTY_EXPERTS ? experts / 2 : experts;
    range = range < slots ? slots : range;
    for (int64_t route = 0; route < moebit_count_elements(&ids); route++) {
        int64_t id = moebit_random_between(&random, 0, range - 1);
        while (holds(&ids, route - route % slots, route, id))
            id = (id + 1) % range;
        if (generator->routes == MOEBIT_ROUTES_ONE_EXPERT)
            id = (int64_t)(generator->seed % (uint64_t)range);
        if (generator->routes == MOEBIT_ROUTES_INVALID_IDS && moebit_random_one_in(&random, 3))
            id = -1;
        moebit_element_put(&ids, route, (uint64_t)id);
    }
    generator->possible_routes = MOEBIT_BIT(MOEBIT_ROUTES_COUNT) - 1;
}

void moebit_make_row_map(moebit_generator *generator, const char *name, moebit_tensor like,
                         int64_t rows)
{
    moebit_tensor map = moebit_make_zeros(generator, name, like);
    moebit_random random = moebit_tensor_stream(generator, name);
    int64_t routes = map.shape[map.rank - 2] * map.shape[map.rank - 1];
    for (int64_t first = 0; first < moebit_count_elements(&map); first += routes) {
        int32_t *places = (int32_t *)map.data + first;
        for (int64_t route = 0; route < routes; route++) {
            int64_t other = moebit_random_between(&random, 0, route);
            places[route] = places[other];
            places[other] = (int32_t)(route * rows / routes);
        }
        for (int64_t route = 0; route < routes; route++)
            if (generator->routes == MOEBIT_ROUTES_INVALID_IDS && moebit_random_one_in(&random, 3))
                places[route] = -1;
    }
    generator->possible_routes = MOEBIT_BIT(MOEBIT_ROUTES_INVALID_IDS);
}
