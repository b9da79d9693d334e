#include "validate/selftest/selftest.h"

#include "validate/ops/ops.h"

#define WIDEST 1024
#define COUNT(array) ((int64_t)(sizeof(array) / sizeof *(array)))

static const moebit_selftest_group tuned_suites[] = {
    {"tuned-dot", &moebit_dot_operation, 60, true, false},
    {"tuned-moe", &moebit_moe_operation, 120, true, false},
    {"blackwell-dot", &moebit_dot_operation, 30, true, true},
    {"blackwell-moe", &moebit_moe_operation, 45, true, true},
};

bool moebit_selftest_group_at(int index, moebit_selftest_group *suite)
{
    for (const moebit_operation *const *at = moebit_operations; *at; at++) {
        if (index-- == 0) {
            *suite =
                (moebit_selftest_group){moebit_operation_label(*at), *at, .rounds = (*at)->rounds};
            return true;
        }
    }
    if (index < COUNT(tuned_suites))
        *suite = tuned_suites[index];
    return index < COUNT(tuned_suites);
}

typedef struct format_pair {
    moebit_format weights;
    moebit_format tokens;
    int64_t most_work; /* multiply-adds in a case */
} format_pair;

/* The count has no factor in common with the other cycles of a tuned suite. */
static const format_pair pairs[] = {
    {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, 600000000},
    {MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_BF16, 20000000},
    {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, 60000000},
    {MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8, 20000000},
    {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, 150000000},
    {MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_FP8_BLOCK, 20000000},
    {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, 60000000},
};

static const format_pair blackwell_pairs[] = {
    {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, 60000000},
    {MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8, 20000000},
    {MOEBIT_FORMAT_MXFP8, MOEBIT_FORMAT_MXFP8, 20000000},
};

/* Rows of one expert, around the tile heights that kernels choose between. */
static const int64_t row_ranges[][2] = {{1, 1}, {2, 16}, {17, 64}, {65, 160}, {161, 600}};

/* A multiple of 128, or an odd multiple of the block. */
static int32_t draw_width(moebit_random *random, int64_t block, int64_t most)
{
    if (moebit_random_one_in(random, 3))
        return (int32_t)(block * (moebit_random_between(random, 0, most / block - 1) | 1));
    return (int32_t)(128 * moebit_random_between(random, 1, most / 128));
}

static void draw_tuned_sizes(moebit_random *random, const format_pair *pair, bool layer,
                             int64_t number, moebit_round *round)
{
    moebit_shape *shape = &round->generator.shape;
    const int64_t *range = row_ranges[number % COUNT(row_ranges)];
    int64_t rows = moebit_random_between(random, range[0], range[1]);
    int64_t block = moebit_format_describe(pair->weights)->block;
    /* Ever smaller shapes are tried until the rows are affordable. */
    for (int64_t most = WIDEST;; most -= 32) {
        shape->experts = layer ? (int32_t)moebit_random_between(random, 1, most / 128) : 1;
        shape->top_k = (int32_t)moebit_random_between(random, 1, (shape->experts + 1) / 2);
        shape->hidden = draw_width(random, block, most);
        shape->intermediate = draw_width(random, block, most);
        round->generator.tokens = moebit_parts(rows * shape->experts, shape->top_k);
        round->work_per_token =
            (int64_t)shape->hidden * shape->intermediate * (layer ? 3 * shape->top_k : 1);
        if (most == 128 || round->generator.tokens * round->work_per_token <= pair->most_work)
            return;
    }
}

typedef const char *const key_list[3][2];

/* The plain layer, and the others that a kernel fuses with its GEMMs. */
static key_list layer_forms[] = {
    {{"activation", "silu"}},
    {{"activation", "silu"}},
    {{"activation", "silu"}, {"swiglu_limit", "1.5"}, {"num_shared_experts", "1"}},
    {{"activation", "swiglu_oai"}, {"swiglu_alpha", "1.702"}, {"swiglu_beta", "1"}},
    {{"activation", "situ"}, {"situ_linear_beta", "25"}, {"routing_method", "deepseek_v3"}},
    {{"norm_variant", "single_rounding"}, {"residual_rounding", "after"}},
    {{"finalize_variant", "expert_norm"}, {"input_scales", "per_expert"}},
    {{"activation", "silu"}, {"num_redundant_experts", "3"}},
    {{"activation", "silu"}, {"router_weight_at", "activation"}, {"combine_dtype", "mxfp8"}},
    {{"activation", "silu"}, {"combine", "rounded"}},
    {{"activation", "relu2"}, {"per_token_scale", "1"}},
};

static moebit_status set_keys(moebit_file *file, key_list keys, moebit_error *error)
{
    for (size_t i = 0; i < sizeof(key_list) / sizeof *keys && keys[i][0]; i++)
        MOEBIT_PROPAGATE(moebit_case_set(file, keys[i][0], keys[i][1], error));
    return MOEBIT_OK;
}

static moebit_status plan_tuned(const moebit_selftest_group *suite, moebit_random *random,
                                int64_t number, moebit_round *round, moebit_error *error)
{
    moebit_file *file = round->generator.file;
    bool layer = suite->operation == &moebit_moe_operation;
    const format_pair *pair = suite->blackwell ? &blackwell_pairs[number % COUNT(blackwell_pairs)]
                                               : &pairs[number % COUNT(pairs)];
    const char *preset = suite->blackwell ? "blackwell" : number % 3 == 2 ? "exact" : "hopper";
    draw_tuned_sizes(random, pair, layer, number, round);
    if (layer) {
        int64_t forms = COUNT(layer_forms) - (pair->tokens != MOEBIT_FORMAT_NVFP4);
        MOEBIT_PROPAGATE(
            set_keys(file, layer_forms[moebit_random_between(random, 0, forms - 1)], error));
    }
    bool halves =
        round->generator.shape.hidden % 256 == 0 && round->generator.shape.intermediate % 256 == 0;
    if (layer && (halves || pair->weights != MOEBIT_FORMAT_FP8_BLOCK) &&
        moebit_random_one_in(random, 6))
        MOEBIT_PROPAGATE(moebit_case_set(file, "shards", "2", error));
    return set_keys(
        file,
        (key_list){
            {MOEBIT_PRESET_KEY, preset},
            {layer ? "format" : "b_format", moebit_choice_name("format", (int)pair->weights)},
            {layer ? "act_format" : "a_format", moebit_choice_name("format", (int)pair->tokens)}},
        error);
}

moebit_status moebit_draw_round(const moebit_selftest_group *suite, uint64_t seed, int64_t number,
                                moebit_round *round, moebit_error *error)
{
    *round = (moebit_round){.generator = {.seed = seed}};
    moebit_generator *generator = &round->generator;
    moebit_random random = moebit_tensor_stream(generator, suite->name);
    random = moebit_random_seeded(random.state, (uint64_t)number);
    generator->seed = moebit_random_bits(&random);
    generator->randomized = !suite->tuned;
    generator->shape.name = suite->name;
    generator->data =
        moebit_distribution(moebit_random_between(&random, 0, moebit_count_distributions() - 1));
    generator->routes =
        (moebit_route_pattern)moebit_random_between(&random, 0, MOEBIT_ROUTES_COUNT - 1);
    generator->binades = (int)moebit_random_between(&random, 3, 14);
    round->strided = moebit_random_one_in(&random, suite->tuned ? 4 : 2);
    MOEBIT_PROPAGATE(moebit_case_create(suite->operation->name, suite->operation->kind,
                                        &generator->file, error));
    if (suite->tuned)
        MOEBIT_PROPAGATE(plan_tuned(suite, &random, number, round, error));
    return moebit_make_case(generator, error);
}
