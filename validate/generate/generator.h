/* Making a case's inputs. Like a runner, a generator remembers its first failure and then does
 * nothing.
 *
 * An operation has one recipe for two uses. Plainly, it gives what a model would hold, at a named
 * shape. When randomized, its keys have been drawn from the registry, and the moebit_draw functions
 * give small odd sizes and rare optional tensors in place of their `usual` argument. */
#ifndef MOEBIT_VALIDATE_GENERATE_GENERATOR_H
#define MOEBIT_VALIDATE_GENERATE_GENERATOR_H

#include "moebit/case.h"
#include "validate/case/elements.h"
#include "validate/case/keys.h"
#include "validate/generate/data.h"
#include "validate/generate/random.h"
#include "validate/generate/shapes.h"

typedef enum moebit_route_pattern {
    MOEBIT_ROUTES_EVEN,
    MOEBIT_ROUTES_EMPTY_EXPERTS, /* half of them get no token */
    MOEBIT_ROUTES_ONE_EXPERT,    /* every token has the same one */
    MOEBIT_ROUTES_INVALID_IDS,   /* some are -1 */
    MOEBIT_ROUTES_COUNT,
} moebit_route_pattern;

typedef struct moebit_generator {
    /* The caller's choices. A randomized generator draws the shape and the tokens itself. */
    moebit_file *file;
    bool randomized;
    uint64_t seed;
    moebit_shape shape;
    int64_t tokens;
    moebit_data data;
    int binades;        /* how far spread and cancelling data range */
    bool huge_outliers; /* 1,000 times the rest, and not 50 */
    moebit_route_pattern routes;
    bool realistic, edges, strict; /* kinds that are built on Gaussian data */
    moebit_dtype input_type;       /* of a quantizer, in place of BF16; or none */
    bool poisoned;
    bool one_scale;     /* for gate and up */
    bool strict_router; /* a strict layer has logits, and not ids and weights */
    bool given_routes;  /* a dense layer has ids and weights in place of logits */

    /* What the case turned out to hold. */
    bool has_data;
    uint32_t possible_routes; /* a bit for each moebit_route_pattern that its tensors can follow */
    bool has_width;
    bool has_odd_size; /* a width that is no multiple of 64 */

    moebit_settings settings;
    moebit_context *converter;
    moebit_random random;
    moebit_status status;
    moebit_error *error;
} moebit_generator;

void moebit_choose_data(moebit_generator *generator, moebit_data data);
moebit_status moebit_make_case(moebit_generator *generator, moebit_error *error);

static inline bool moebit_generator_ok(const moebit_generator *generator)
{
    return generator->status == MOEBIT_OK;
}

/* generator.c: choices. */

int64_t moebit_draw(moebit_generator *generator, int64_t low, int64_t high, int64_t usual);
bool moebit_draw_one_in(moebit_generator *generator, int64_t count, bool usual);
moebit_dtype moebit_draw_float_type(moebit_generator *generator, moebit_dtype usual);
moebit_dtype moebit_draw_index_type(moebit_generator *generator);

/* A multiple of `step`, up to about `most`. The generator fails if `usual` is no such multiple. */
int64_t moebit_draw_width(moebit_generator *generator, int64_t step, int64_t most, int64_t usual);

bool moebit_key_given(const moebit_generator *generator, const char *key);

/* Replaces a drawn recipe that the format does not have. */
void moebit_fit_recipe(moebit_generator *generator, moebit_recipe *recipe, moebit_format format);

/* fill.c: tensors of the type and shape of `like`; none if that is absent. Each has its own random
 * stream, so more tokens extend a case and change nothing else. */

moebit_tensor moebit_make_zeros(moebit_generator *generator, const char *name, moebit_tensor like);

/* The case's tensor of that name, which may be written to. It has no elements if it is absent. */
moebit_tensor moebit_made_tensor(moebit_generator *generator, const char *name);

void moebit_make_noise(moebit_generator *generator, const char *name, moebit_tensor like);

/* Well-behaved values, within `radius` of `center`. */
void moebit_make_around(moebit_generator *generator, const char *name, moebit_tensor like,
                        float center, float radius);

/* The generator's kind of data. A product cancels if exactly one factor has a negative `deviation`.
 */
void moebit_make_values(moebit_generator *generator, const char *name, moebit_tensor like,
                        float deviation);

/* Router logits that follow the generator's routes. */
void moebit_make_logits(moebit_generator *generator, const char *name, moebit_tensor like);

/* [T, K] ids below `experts`, distinct within a token, that follow the generator's routes. */
void moebit_make_ids(moebit_generator *generator, const char *name, moebit_tensor like,
                     int64_t experts);

/* [T, K] places among `rows` >= T * K, all different or -1; the same for each further matrix. */
void moebit_make_row_map(moebit_generator *generator, const char *name, moebit_tensor like,
                         int64_t rows);

/* About the largest magnitude of moebit_make_values with a deviation of 1. */
float moebit_data_reach(const moebit_generator *generator);

/* Used by fill_quantized.c. */
moebit_random moebit_tensor_stream(const moebit_generator *generator, const char *name);
void moebit_fill_ordinary(const moebit_generator *generator, moebit_random *random, float *values,
                          int64_t cols, float deviation);
void moebit_sprinkle(const moebit_generator *generator, moebit_random *random,
                     const moebit_tensor *tensor);

/* fill_quantized.c */

typedef struct moebit_quantized_request {
    const char *name;
    const char *scale_name; /* NULL to leave the scales out */
    moebit_format format;
    moebit_tensor plain; /* the shape in elements */
    int64_t block_rows;
    moebit_scale_layout scale_layout;
    float deviation; /* as for moebit_make_values */
} moebit_quantized_request;

/* Rearranges the case's linear scale bytes of that name, if it has them. */
void moebit_swizzle_made(moebit_generator *generator, const char *name, moebit_format format,
                         moebit_scale_layout layout);

/* Gives the global decode scale, which is 1 for a format that has none. */
float moebit_make_quantized(moebit_generator *generator, const moebit_quantized_request *request);

#endif
