#include "validate/selftest/selftest.h"

#include "common/numerics/bits.h"
#include "validate/ops/ops.h"

#define WIDEST 1024
#define LONE_TOKEN_PERIOD 13 /* a GPU schedules a layer of one token in its own way */
#define COUNT(array) ((int64_t)(sizeof(array) / sizeof *(array)))

typedef struct moebit_tuned_case {
    moebit_format weights, tokens;
    const char *preset; /* NULL for hopper twice, then exact */
    int64_t most_work;  /* millions of multiply-adds */
    const char *key[2]; /* optional, with its value */
} tuned_case;

#define PAIR(weights, tokens) MOEBIT_FORMAT_##weights, MOEBIT_FORMAT_##tokens

/* No count of cases has a factor in common with the other cycles of its suite. */
static const tuned_case plain_cases[] = {
    {PAIR(NVFP4, NVFP4), NULL, 600, {0}}, {PAIR(MXFP4, BF16), NULL, 20, {0}},
    {PAIR(NVFP4, NVFP4), NULL, 60, {0}},  {PAIR(MXFP4, MXFP8), NULL, 20, {0}},
    {PAIR(NVFP4, NVFP4), NULL, 150, {0}}, {PAIR(FP8_BLOCK, FP8_BLOCK), NULL, 20, {0}},
    {PAIR(NVFP4, NVFP4), NULL, 60, {0}},
};

/* The formats that have native kernels there. */
static const tuned_case blackwell_cases[] = {
    {PAIR(NVFP4, NVFP4), "blackwell", 60, {0}},
    {PAIR(MXFP4, MXFP8), "blackwell", 20, {0}},
    {PAIR(MXFP8, MXFP8), "blackwell", 20, {0}},
    {PAIR(FP8_BLOCK, FP8_BLOCK), "blackwell", 20, {0}},
    {PAIR(FP8_TENSOR, FP8_TENSOR), "blackwell", 20, {0}},
    {PAIR(FP8_TOKEN, FP8_TOKEN), "blackwell", 20, {0}},
    {PAIR(BF16, BF16), "blackwell", 20, {0}},
    {PAIR(FP8_TENSOR, FP8_TENSOR), "blackwell", 20, {"promotion", "128"}},
    {PAIR(MXFP4, MXFP4), "blackwell", 20, {0}},
};

/* Where runs are proven exact, and the rest takes a way back. */
static const tuned_case checked_cases[] = {
    {PAIR(NVFP4, NVFP4), "exact", 60, {0}},
    {PAIR(NVFP4, NVFP4), "trtllm", 60, {0}},
    {PAIR(NVFP4, NVFP4), "cutedsl", 60, {0}},
    {PAIR(MXFP4, MXFP4), "exact", 20, {0}},
    {PAIR(MXFP4, MXFP4), "blackwell", 20, {0}},
    {PAIR(MXFP4, MXFP4), "blackwell", 20, {"instruction", "mxf8f6f4"}},
    {PAIR(MXFP4, NVFP4), "exact", 20, {0}},
    {PAIR(MXFP4, MXFP8), "exact", 20, {0}},
    {PAIR(MXFP4, MXFP8), "trtllm", 20, {0}},
    {PAIR(MXFP4, MXFP8), "cutlass", 20, {0}},
    {PAIR(NVFP4, NVFP4), "cutedsl_swap_ab_b300", 20, {0}},
    {PAIR(NVFP4, NVFP4), "cutedsl_swap_ab_b300", 20, {"tile_k", "512"}},
};

/* Sums in parts, which only a layer has. */
static const tuned_case split_cases[] = {
    {PAIR(NVFP4, BF16), "marlin", 20, {0}},
    {PAIR(NVFP4, NVFP4), "humming", 20, {0}},
    {PAIR(NVFP4, BF16), "humming_stream_k", 10, {0}},
    {PAIR(MXFP4, BF16), "marlin", 20, {0}},
    {PAIR(MXFP4, BF16), "marlin_stream_k", 5, {0}},
    {PAIR(MXFP4, BF16), "hopper", 10, {"stream_k2", "128"}},
    {PAIR(MXFP4, MXFP8), "humming_stream_k", 5, {"warp_split", "4x64"}},
    {PAIR(INT4, BF16), "marlin_stream_k", 3, {"warp_split", "4x32"}},
    {PAIR(INT4_G128_FP16, BF16), "humming", 10, {"warp_split", "4x64"}},
    {PAIR(INT4_FP16, BF16), "humming_stream_k", 5, {0}},
    {PAIR(BF16, BF16), "humming_stream_k", 5, {0}},
    {PAIR(FP8_BLOCK, BF16), "marlin_stream_k", 3, {"warp_split", "4x32"}},
    {PAIR(FP8_BLOCK, FP8_BLOCK), "marlin_stream_k", 3, {0}},
    {PAIR(FP8_TENSOR, FP8_TENSOR), "humming", 10, {0}},
};

/* Every other decoder, order of scales and emulated step. */
static const tuned_case format_cases[] = {
    {PAIR(BF16, BF16), "hopper", 20, {0}},
    {PAIR(BF16, BF16), "vllm_triton", 20, {0}},
    {PAIR(BF16, BF16), "transformers_eager", 20, {0}},
    {PAIR(BF16, BF16), "exact", 20, {0}},
    {PAIR(BF16, BF16), "hopper", 20, {"accumulate", "sm80"}},
    {PAIR(BF16, BF16), "hopper", 20, {"split_k", "2"}},
    {PAIR(MXFP8, MXFP8), "hopper", 20, {0}},
    {PAIR(MXFP8, MXFP8), "exact", 20, {0}},
    {PAIR(INT4_G128_FP16, BF16), "marlin", 20, {0}},
    {PAIR(MXFP4, MXFP4), "hopper", 20, {0}},
    {PAIR(MXFP4, BF16), "triton_kernels", 20, {0}},
    {PAIR(NVFP4, BF16), "marlin", 20, {0}},
    {PAIR(NVFP4, FP8_TOKEN), "hopper", 20, {0}},
    {PAIR(NVFP4, NVFP4), "blackwell", 20, {"split_k", "3"}},
    {PAIR(NVFP4, NVFP4), "cutedsl_swap_ab_b300", 20, {"split_k", "2"}},
    {PAIR(MXFP8, MXFP8), "blackwell", 20, {0}},
    {PAIR(FP8_TENSOR, BF16), "hopper", 20, {0}},
    {PAIR(FP8_TENSOR, FP8_TENSOR), "hopper", 20, {0}},
    {PAIR(FP8_TENSOR, FP8_TENSOR), "hopper", 20, {"promotion", "none"}},
    {PAIR(FP8_TENSOR, FP8_TENSOR), "cutlass_hopper", 20, {0}},
    {PAIR(FP8_TENSOR, FP8_TENSOR), "hopper", 20, {"instruction", "mma_sync"}},
    {PAIR(FP8_TOKEN, FP8_TOKEN), "hopper", 20, {0}},
    {PAIR(FP8_TOKEN, FP8_TOKEN), "vllm_cutlass", 20, {0}},
    {PAIR(FP8_TOKEN, FP8_TOKEN), "hopper", 20, {"accumulate", "sm89"}},
    {PAIR(FP8_BLOCK, FP8_BLOCK), "deepgemm_hopper", 20, {0}},
    {PAIR(FP8_BLOCK, FP8_BLOCK), "vllm_triton", 20, {0}},
    {PAIR(FP8_BLOCK, FP8_BLOCK), "vllm_triton_swap_ab", 20, {0}},
    {PAIR(FP8_BLOCK, FP8_BLOCK), "blackwell", 20, {0}},
    {PAIR(FP8_BLOCK, BF16), "hopper", 20, {0}},
    {PAIR(INT4, BF16), "marlin", 20, {0}},
    {PAIR(INT4_G128_FP16, BF16), "exact", 20, {0}},
};

/* Each pair that a layer takes, in turn. The suite needs three rounds for each. */
static const tuned_case pair_cases[] = {
    {PAIR(NONE, NONE), "exact", 5, {0}},
    {PAIR(NONE, NONE), "hopper", 5, {0}},
    {PAIR(NONE, NONE), "blackwell", 5, {0}},
};

#define CASES(array) true, array, (int)COUNT(array)

static const moebit_selftest_group tuned_suites[] = {
    {"tuned-dot", &moebit_dot_operation, 60, CASES(plain_cases)},
    {"tuned-moe", &moebit_moe_operation, 120, CASES(plain_cases)},
    {"blackwell-dot", &moebit_dot_operation, 45, CASES(blackwell_cases)},
    {"blackwell-moe", &moebit_moe_operation, 90, CASES(blackwell_cases)},
    {"checked-dot", &moebit_dot_operation, 60, CASES(checked_cases)},
    {"checked-moe", &moebit_moe_operation, 60, CASES(checked_cases)},
    {"split-moe", &moebit_moe_operation, 70, CASES(split_cases)},
    {"formats-dot", &moebit_dot_operation, 62, CASES(format_cases)},
    {"formats-moe", &moebit_moe_operation, 155, CASES(format_cases)},
    {"pairs-moe", &moebit_moe_operation, 231, CASES(pair_cases)},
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

/* Rows of one expert, around the tile heights that kernels choose between. */
static const int64_t row_ranges[][2] = {{1, 1}, {2, 16}, {17, 64}, {65, 160}, {161, 600}};

/* A multiple of 128, or an odd multiple of the block. */
static int32_t draw_width(moebit_random *random, int64_t block, int64_t most)
{
    if (moebit_random_one_in(random, 3))
        return (int32_t)(block * (moebit_random_between(random, 0, most / block - 1) | 1));
    return (int32_t)(128 * moebit_random_between(random, 1, most / 128));
}

static void draw_tuned_sizes(moebit_random *random, const tuned_case *pair, bool layer,
                             int64_t number, moebit_round *round)
{
    moebit_shape *shape = &round->generator.shape;
    const int64_t *range = row_ranges[number % COUNT(row_ranges)];
    int64_t rows = moebit_random_between(random, range[0], range[1]);
    int64_t block = moebit_most(
        moebit_most(moebit_format_block(pair->weights), moebit_format_block(pair->tokens)), 16);
    /* Ever smaller shapes are tried until the rows are affordable. */
    for (int64_t most = WIDEST;; most -= 32) {
        shape->experts = layer ? (int32_t)moebit_random_between(random, 1, most / 128) : 1;
        shape->top_k = (int32_t)moebit_random_between(random, 1, (shape->experts + 1) / 2);
        shape->hidden = draw_width(random, block, most);
        shape->intermediate = draw_width(random, block, most);
        round->generator.tokens = moebit_parts(rows * shape->experts, shape->top_k);
        round->work_per_token =
            (int64_t)shape->hidden * shape->intermediate * (layer ? 3 * shape->top_k : 1);
        if (most == 128 ||
            round->generator.tokens * round->work_per_token <= 1000000 * pair->most_work)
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
    {{"activation", "gelu"}, {"logits_dtype", "bf16"}},
    {{"activation", "silu"}, {"logits_dtype", "f32"}},
    {{"activation", "relu2"}},
    {{"activation", "gelu_tanh_no_mul"}, {"num_shared_experts", "1"}},
    {{"activation", "relu2"}, {"per_token_scale", "1"}},
    {{"activation", "silu"}, {"per_token_scale", "1"}},
};

static moebit_status set_keys(moebit_file *file, key_list keys, moebit_error *error)
{
    for (size_t i = 0; i < sizeof(key_list) / sizeof *keys && keys[i][0]; i++)
        MOEBIT_PROPAGATE(moebit_case_set(file, keys[i][0], keys[i][1], error));
    return MOEBIT_OK;
}

/* A scale for a tensor or a row is no part of a dot product. */
static const char *format_name(moebit_format format, bool layer)
{
    return layer || !moebit_has_outer_scale(format) ? moebit_choice_name("format", (int)format)
                                                    : "e4m3";
}

/* Takes one digit of `*number`, whose base is the count of the formats with that use. */
static moebit_format next_format(int64_t *number, unsigned use)
{
    moebit_format formats[MOEBIT_FORMAT_COUNT] = {0};
    int count = 0;
    for (int format = 0; format < MOEBIT_FORMAT_COUNT; format++)
        if (moebit_layer_use_of((moebit_format)format) & use)
            formats[count++] = (moebit_format)format;
    const moebit_format chosen = formats[*number % moebit_most(count, 1)];
    *number /= moebit_most(count, 1);
    return chosen;
}

static tuned_case case_at(const moebit_selftest_group *suite, int64_t number)
{
    tuned_case chosen = suite->cases[number % suite->case_count];
    if (chosen.weights == MOEBIT_FORMAT_NONE) {
        number /= suite->case_count;
        chosen.weights = next_format(&number, MOEBIT_USE_WEIGHTS);
        chosen.tokens = next_format(&number, MOEBIT_USE_TOKENS);
    }
    return chosen;
}

static moebit_status plan_tuned(const moebit_selftest_group *suite, moebit_random *random,
                                int64_t number, moebit_round *round, moebit_error *error)
{
    moebit_file *file = round->generator.file;
    bool layer = suite->operation == &moebit_moe_operation;
    const tuned_case chosen = case_at(suite, number), *pair = &chosen;
    const char *preset = pair->preset ? pair->preset : number % 3 == 2 ? "exact" : "hopper";
    round->generator.huge_outliers = moebit_random_one_in(random, 2);
    MOEBIT_PROPAGATE(set_keys(file, (key_list){{pair->key[0], pair->key[1]}}, error));
    draw_tuned_sizes(random, pair, layer, number, round);
    if (layer && number % LONE_TOKEN_PERIOD == 0)
        round->generator.tokens = 1;
    if (layer) {
        int64_t forms = COUNT(layer_forms) - (pair->tokens == MOEBIT_FORMAT_NVFP4 ? 0 : 2);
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
        (key_list){{MOEBIT_PRESET_KEY, preset},
                   {layer ? "format" : "b_format", format_name(pair->weights, layer)},
                   {layer ? "act_format" : "a_format", format_name(pair->tokens, layer)}},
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
