/* Tokens that every recipe quantizes to the same values, although they lie off the grid.
 *
 * There are up to 64 patterns, which further tokens repeat with other routes. Where the format
 * allows, a token begins and ends with 16 large values, its ballast. Their products cancel in an
 * fp32 sum but not in a 16-bit one, which exposes a kernel that accumulates in 16 bits.
 * Where the case allows such sums, a token has a single run, which no slice of K cuts. */
#include "validate/generate/strict/strict.h"

#include "common/numerics/recipe.h"

#define UNIT 0.25f       /* the least scale of a run */
#define BALLAST 4.0f     /* the scale of the ballast */
#define SATURATING 8.75f /* the same for NVFP4: a quarter past the largest block scale */

static bool has_fp4_tokens(const moebit_strict *strict)
{
    return moebit_format_describe(strict->act_format)->packing == 2;
}

/* From the magnitude of this E2M1 code to the next value of the tokens' format, down or up. */
static float gap(const moebit_strict *strict, int code, int direction)
{
    float value = moebit_e2m1_decode((uint8_t)code);
    if (has_fp4_tokens(strict))
        return moebit_e2m1_decode((uint8_t)(code + direction)) - value;
    if (strict->act_format == MOEBIT_FORMAT_BF16 || code == 0)
        return 0;
    return moebit_e4m3_decode((uint8_t)(moebit_e4m3_encode(value) + direction)) - value;
}

/* Ties lie above an even code only, since some recipes round every tie down. */
static float off_grid(const moebit_strict *strict, moebit_random *random, int code, bool ties)
{
    float value = moebit_e2m1_decode((uint8_t)code);
    if (strict->on_grid)
        return value;
    if (ties && (code % 2 == 0 || !has_fp4_tokens(strict)))
        return value + gap(strict, code, 1) / 2;
    return value + gap(strict, code, code > 0 && moebit_random_one_in(random, 2) ? -1 : 1) / 4;
}

static void draw_run(const moebit_strict *strict, moebit_random *random, float scale, bool ties,
                     float *given, float *quantized)
{
    for (int i = 0; i < strict->run_length; i++) {
        int code = (int)moebit_random_between(random, 0, 6);
        float signed_scale = moebit_random_one_in(random, 2) ? -scale : scale;
        given[i] = signed_scale * off_grid(strict, random, code, ties);
        quantized[i] = signed_scale * moebit_e2m1_decode((uint8_t)code);
    }
    /* One element decides the block's scale. In NVFP4 it makes that scale round up. */
    int64_t peak = moebit_random_between(random, 0, strict->run_length - 1);
    float top = moebit_has_float_scales(strict->act_format) ? 7 : MOEBIT_E2M1_MAX;
    given[peak] = quantized[peak] = copysignf(top * scale, given[peak]);
    if (strict->act_format == MOEBIT_FORMAT_NVFP4 && !strict->fine && !strict->on_grid && !ties)
        given[peak] *= 1 - 0x1p-6f;
}

static float draw_scale(const moebit_strict *strict, moebit_random *random, int run, bool ties)
{
    if (strict->layer->weights.per_token_scale) /* so that amax / 2688 is a power of two */
        return run == 0 ? 1.75f * UNIT : 0.875f * UNIT;
    if (strict->act_format == MOEBIT_FORMAT_NVFP4 && !ties)
        return UNIT * (float)moebit_random_between(random, 8, 15) / 8;
    return UNIT * (float)moebit_random_between(random, 1, 2);
}

/* Spreads the runs over the columns that the ballast leaves, from the first to the last. */
static void place_runs(moebit_strict *strict)
{
    const moebit_weights_args *weights = &strict->layer->weights;
    int64_t block = moebit_format_describe(strict->act_format)->block;
    int64_t edge = block > MOEBIT_RUN ? block / MOEBIT_RUN : 1;
    strict->run_length = (int)moebit_least(strict->hidden, MOEBIT_RUN);
    int64_t places = strict->hidden / strict->run_length;
    int64_t spare = strict->narrow_sums ? 0 : strict->hidden % strict->run_length;
    /* FP8 accumulators are too narrow for it, and it would decide a token's own scale. */
    strict->ballast = places >= 4 * edge && spare == 0 && !strict->narrow_sums &&
                      !weights->per_token_scale && strict->act_format != MOEBIT_FORMAT_FP8_TENSOR &&
                      !moebit_has_float_scales(strict->act_format);
    edge = strict->ballast ? edge : 0;
    places -= 2 * edge;

    int64_t patterns = moebit_least(moebit_most(strict->generator->tokens, 1), MOEBIT_MAX_PATTERNS);
    strict->pattern_count = (int)(patterns = moebit_least(patterns, places));
    strict->run_count = places >= 2 * patterns && !strict->narrow_sums ? 2 : 1;
    int64_t runs = patterns * strict->run_count;
    for (int64_t i = 0; i < runs; i++)
        strict->patterns[i % patterns].starts[i / patterns] =
            spare + MOEBIT_RUN * (edge + i * (places - 1) / moebit_most(runs - 1, 1));
}

static void put_run(const moebit_strict *strict, const moebit_tensor *x, int64_t first_token,
                    int64_t token_step, int64_t start, const float *given)
{
    for (int64_t token = first_token; token < x->shape[0]; token += token_step)
        for (int i = 0; i < strict->run_length; i++)
            moebit_float_put(x, token * strict->hidden + start + i, given[i]);
}

void moebit_make_strict_tokens(moebit_strict *strict)
{
    moebit_generator *generator = strict->generator;
    moebit_random random = moebit_tensor_stream(generator, "x");
    moebit_tensor x = moebit_make_zeros(
        generator, "x",
        moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, generator->tokens, strict->hidden));
    int64_t block = moebit_most(moebit_scale_span(strict->act_format, strict->hidden), 1);
    float given[MOEBIT_RUN] = {0};
    place_runs(strict);
    for (int index = 0; index < strict->pattern_count; index++) {
        moebit_pattern *pattern = &strict->patterns[index];
        float scale = 0;
        for (int run = 0; run < strict->run_count; run++) {
            /* A tie is safe only under a scale whose reciprocal is exact. */
            bool ties = (index + run) % 2 == 1 && !strict->layer->weights.per_token_scale;
            if (run == 0 || pattern->starts[0] / block != pattern->starts[1] / block)
                scale = draw_scale(strict, &random, run, ties);
            draw_run(strict, &random, scale, ties, given, pattern->values[run]);
            put_run(strict, &x, index, strict->pattern_count, pattern->starts[run], given);
        }
    }
    if (strict->ballast) {
        float unused[MOEBIT_RUN];
        bool saturates = strict->act_format == MOEBIT_FORMAT_NVFP4;
        draw_run(strict, &random, saturates ? SATURATING : BALLAST, false, given, unused);
        put_run(strict, &x, 0, 1, 0, given);
        put_run(strict, &x, 0, 1, strict->hidden - MOEBIT_RUN, given);
    }
}
