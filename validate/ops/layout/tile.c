#include "validate/ops/ops.h"

#include <inttypes.h>

typedef struct arguments {
    moebit_tile_rule rule;
    moebit_tensor query;
} arguments;

enum {
    TOKENS,
    EXPERTS,
    TOP_K,
    LIMIT,
    COLUMNS
};

static const moebit_field fields[] = {
    {MOEBIT_CHOICE("tile_rule", rule, "tile_rule")},
    {MOEBIT_INPUT("query", query), .flags = MOEBIT_REQUIRED | MOEBIT_AS_I32 | MOEBIT_ON_HOST},
    {MOEBIT_OUTPUT("tile_tokens_dim")},
    {0},
};

static void defaults(void *given)
{
    ((arguments *)given)->rule = MOEBIT_TILE_RULE_FLASHINFER;
}

static void run(moebit_runner *runner, void *given)
{
    const arguments *args = given;
    if (args->query.dtype != MOEBIT_DTYPE_I32 || moebit_tensor_cols(&args->query) != COLUMNS)
        moebit_runner_refuse(runner, "query must be I32 [N, 4]: tokens, experts, top_k and limit");
    int64_t count = moebit_tensor_rows(&args->query);
    moebit_tensor tiles = moebit_runner_host_tensor(
        runner, "out.tile_tokens_dim", moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, count));
    for (int64_t i = 0; i < count && moebit_runner_ok(runner); i++) {
        const int32_t *row = (const int32_t *)args->query.data + i * COLUMNS;
        int32_t tile =
            moebit_tile_tokens_dim(args->rule, row[TOKENS], row[EXPERTS], row[TOP_K], row[LIMIT]);
        if (tile < 0)
            moebit_runner_refuse(runner,
                                 "row %" PRId64 " of query has a negative count or no expert", i);
        ((int32_t *)tiles.data)[i] = tile;
    }
}

static void make(moebit_generator *generator, void *args)
{
    (void)args;
    moebit_tensor query = moebit_make_zeros(
        generator, "query", moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, generator->tokens, COLUMNS));
    for (int64_t i = 0; i < query.shape[0]; i++) {
        int32_t *row = (int32_t *)query.data + i * COLUMNS;
        row[TOKENS] = (int32_t)moebit_random_between(&generator->random, 1, (int64_t)2 << i % 14);
        row[EXPERTS] = generator->shape.experts;
        row[TOP_K] = generator->shape.top_k;
        row[LIMIT] = 64 << moebit_draw(generator, 0, 2, 1);
    }
}

const moebit_operation moebit_tile_operation = {
    .name = "layout",
    .kind = "tile_tokens_dim",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .rounds = 20,
    .defaults = defaults,
    .run = run,
    .make = make,
};
