/* The seeded search for a failing case. */
#include "validate/search/attempt.h"

#include "common/runtime/sized.h"
#include "io/c_environment.h"
#include "io/safetensors.h"
#include "validate/generate/generator.h"
#include "validate/ops/ops.h"

#define COUNT(array) ((int64_t)(sizeof(array) / sizeof *(array)))
#define TILE 128
#define RANDOMIZED_SPACING 2 /* rounds: the others keep the model's keys, at larger sizes */

/* Around the tiles that kernels choose between. */
static const int64_t token_counts[] = {1, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 127, 129};

static int32_t draw_width(moebit_random *random)
{
    if (moebit_random_one_in(random, 3))
        return 32 * (int32_t)moebit_random_between(random, 1, 9);
    return TILE * (int32_t)moebit_random_between(random, 1, 2);
}

static void draw_shape(moebit_random *random, const moebit_operation *operation,
                       moebit_shape *shape)
{
    int64_t most = operation == &moebit_route_operation ? 8 : 3;
    *shape = (moebit_shape){.name = "drawn", .format = MOEBIT_FORMAT_NVFP4};
    shape->hidden = draw_width(random);
    shape->intermediate = draw_width(random);
    shape->experts = 1 << moebit_random_between(random, 1, most);
    shape->top_k = (int32_t)moebit_random_between(random, 1, shape->experts < 8 ? 2 : 4);
}

/* Correct kernels differ freely on the ends of the range, so those need exact numerics. */
static moebit_data draw_data(moebit_random *random, const moebit_operation *operation, bool exact,
                             bool randomized)
{
    bool layer = operation == &moebit_moe_operation;
    if (!randomized && (layer || operation == &moebit_dot_operation) &&
        moebit_random_one_in(random, 4))
        return MOEBIT_DATA_STRICT;
    if ((layer || operation == &moebit_quantize_operation || operation == &moebit_norm_operation ||
         operation == &moebit_route_operation) &&
        moebit_random_one_in(random, 2))
        return MOEBIT_DATA_EDGES;
    int64_t drawn = moebit_random_between(random, 0, moebit_count_distributions());
    moebit_data data =
        drawn < moebit_count_distributions() ? moebit_distribution(drawn) : MOEBIT_DATA_REALISTIC;
    return exact || moebit_describe_data(data).is_mild ? data : MOEBIT_DATA_REALISTIC;
}

/* Close the generator's file even after a failure. */
static moebit_status draw_case(const moebit_file *model, const moebit_fuzz_options *options,
                               int64_t round, moebit_generator *generator, moebit_error *error)
{
    const moebit_operation *operation = NULL;
    MOEBIT_PROPAGATE(moebit_case_operation(model, &operation, error));
    moebit_random random = moebit_random_seeded(options->seed, (uint64_t)round);
    generator->seed = moebit_random_bits(&random);
    generator->randomized = options->any_keys && !options->shape &&
                            options->data != MOEBIT_DATA_STRICT && round % RANDOMIZED_SPACING != 0;
    generator->tokens = token_counts[moebit_random_between(&random, 0, COUNT(token_counts) - 1)];
    generator->routes =
        (moebit_route_pattern)moebit_random_between(&random, 0, MOEBIT_ROUTES_COUNT - 1);
    generator->poisoned = moebit_random_one_in(&random, 2);
    generator->one_scale = options->one_scale;
    draw_shape(&random, operation, &generator->shape);
    moebit_data data = draw_data(&random, operation, options->exact, generator->randomized);
    moebit_choose_data(generator, options->data < 0 ? data : (moebit_data)options->data);
    static const moebit_dtype types[] = {MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F16,
                                         MOEBIT_DTYPE_F32};
    generator->input_type = types[moebit_random_between(&random, 0, COUNT(types) - 1)];
    if (options->shape)
        MOEBIT_PROPAGATE(moebit_shape_parse(options->shape, &generator->shape, error));
    const moebit_generator drawn = *generator;
    MOEBIT_PROPAGATE(moebit_file_alias(model, &generator->file, error));
    const moebit_status status = moebit_make_case(generator, error);
    if (status != MOEBIT_INVALID || options->shape)
        return status;
    /* The model's formats or layout may need whole tiles. */
    moebit_file_close(generator->file);
    *generator = drawn;
    generator->shape.hidden = (int32_t)moebit_whole_parts(drawn.shape.hidden, TILE);
    generator->shape.intermediate = (int32_t)moebit_whole_parts(drawn.shape.intermediate, TILE);
    MOEBIT_PROPAGATE(moebit_file_alias(model, &generator->file, error));
    return moebit_make_case(generator, error);
}

/* `attempt->cause` says why a round was skipped. */
static moebit_status play_round(moebit_context *context, const moebit_file *model,
                                const moebit_fuzz_options *options, int64_t round,
                                moebit_attempt *attempt, moebit_fuzz_result *found,
                                moebit_error *error)
{
    moebit_generator generator = {0};
    *attempt = (moebit_attempt){.end = MOEBIT_ATTEMPT_INVALID};
    moebit_status status = draw_case(model, options, round, &generator, &attempt->cause);
    if (status == MOEBIT_OK)
        status = moebit_try_kernel(context, generator.file, options, true, attempt, error);
    else if (status == MOEBIT_INVALID)
        status = MOEBIT_OK;
    else
        moebit_error_format(error, status, "%s", attempt->cause.message);
    found->skipped += attempt->end < MOEBIT_ATTEMPT_PASSED;
    found->passed +=
        attempt->end == MOEBIT_ATTEMPT_PASSED && !attempt->undecided && !attempt->repeated;
    found->repeated += attempt->repeated;
    found->undecided += attempt->undecided;
    if (status == MOEBIT_OK && attempt->end > MOEBIT_ATTEMPT_PASSED) {
        found->round = round;
        status = moebit_shrink_failure(context, generator.file, options, attempt, found, error);
    }
    moebit_file_close(attempt->results);
    moebit_file_close(generator.file);
    return status;
}

static moebit_status fuzz(moebit_context *context, const moebit_file *model,
                          const moebit_fuzz_options *options, moebit_fuzz_result *result,
                          moebit_error *error)
{
    moebit_fuzz_options wanted;
    MOEBIT_PROPAGATE(moebit_begin_search(options, &wanted, result, error));
    if (wanted.rounds < 1 || wanted.first_round < 0 ||
        wanted.first_round > INT64_MAX - wanted.rounds)
        return moebit_error_set(error, MOEBIT_INVALID, "the rounds are not a range from 0 up");
    if (wanted.data >= 0 && !moebit_describe_data((moebit_data)wanted.data).exists)
        return moebit_error_set(error, MOEBIT_INVALID, "data (%d) is no moebit_data", wanted.data);
    moebit_fuzz_result found = {.round = -1};
    moebit_attempt attempt = {0};
    for (int64_t i = 0; i < wanted.rounds && !found.failing; i++)
        MOEBIT_PROPAGATE(
            play_round(context, model, &wanted, wanted.first_round + i, &attempt, &found, error));
    moebit_sized_write(result, result->size, &found, sizeof found);
    if (found.passed || found.undecided || found.repeated || found.failing)
        return MOEBIT_OK;
    moebit_status status =
        attempt.end == MOEBIT_ATTEMPT_DECLINED ? MOEBIT_UNSUPPORTED : MOEBIT_INVALID;
    return moebit_error_set(error, status, "no case could be tried; the last one: %.900s",
                            attempt.cause.message);
}

moebit_status moebit_fuzz(moebit_context *context, const moebit_file *model,
                          const moebit_fuzz_options *options, moebit_fuzz_result *result,
                          moebit_error *error)
{
    moebit_c_environment saved = moebit_c_environment_enter();
    moebit_status status = fuzz(context, model, options, result, error);
    moebit_c_environment_leave(&saved);
    return status;
}
