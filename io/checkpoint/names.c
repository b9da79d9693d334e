#include "io/checkpoint/names.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define LAYERS "layers."
#define ORIGINAL_LAYERS "block." /* in gpt-oss's first release */
#define PROJECTIONS .gate = "gate_proj", .up = "up_proj", .down = "down_proj"
#define FUSED .fused_up = "experts.gate_up_proj", .fused_down = "experts.down_proj"

static const moebit_block_names blocks[] = {
    /* Qwen3 and DeepSeek; gpt-oss; Llama 4; Mixtral */
    {LAYERS, "mlp.", "gate", PROJECTIONS, .shared = "shared_experts.", FUSED},
    {LAYERS, "mlp.", "router", PROJECTIONS, FUSED},
    {LAYERS, "feed_forward.", "router", PROJECTIONS, .shared = "shared_expert.", FUSED},
    {LAYERS, "block_sparse_moe.", "gate", "w1", "w3", "w2", FUSED},
    /* Granite, saved again and as released */
    {LAYERS, "block_sparse_moe.", "router", PROJECTIONS, FUSED},
    {LAYERS, "block_sparse_moe.", "router.layer", PROJECTIONS, .fused_up = "input_linear",
     .fused_down = "output_linear"},
    /* Nemotron-H */
    {LAYERS, "mixer.", "gate", PROJECTIONS, .shared = "shared_experts.",
     .fused_up = "experts.up_proj", .fused_down = "experts.down_proj"},
    {ORIGINAL_LAYERS, "mlp.", "gate", PROJECTIONS, .fused_up = "mlp1", .fused_down = "mlp2",
     .foreign = "norm.scale", .model_type = "gpt_oss"},
};

/* Where a name says "layers.L.". */
typedef struct position {
    const char *word, *rest;
    int64_t layer;
} position;

/* A tensor that is some layer's router. */
typedef struct router {
    const char *name;
    const moebit_block_names *names;
    position at;
} router;

static const char *after(const char *text, const char *prefix)
{
    return text && moebit_starts_with(text, prefix) ? text + strlen(prefix) : NULL;
}

/* Moves to the next such place in the name. */
static bool next_position(const char *name, position *at)
{
    const char *word = at->word ? at->rest : name;
    for (; word; word = after(strchr(word, '.'), ".")) {
        const char *digits = after(word, LAYERS);
        digits = digits ? digits : after(word, ORIGINAL_LAYERS);
        if (!digits || *digits < '0' || *digits > '9')
            continue;
        char *end = NULL;
        *at = (position){word, NULL, strtoll(digits, &end, 10)};
        if ((at->rest = after(end, ".")))
            return true;
    }
    return false;
}

/* The user's prefix may lack its last dot. */
static bool has_prefix(const char *name, const position *at, const char *prefix)
{
    const char *rest = prefix ? after(name, prefix) : at->word;
    return rest && (rest == at->word || (rest + 1 == at->word && *prefix));
}

bool moebit_name_is_in_layer(const char *name, int64_t layer, const char *prefix)
{
    for (position at = {0}; next_position(name, &at);)
        if ((layer < 0 || at.layer == layer) && has_prefix(name, &at, prefix))
            return true;
    return layer < 0 && !prefix;
}

static bool parse_router(const char *name, const char *prefix, router *found)
{
    for (position at = {0}; next_position(name, &at);) {
        for (size_t i = 0; i < sizeof blocks / sizeof blocks[0]; i++) {
            const char *rest = after(after(at.rest, blocks[i].block), blocks[i].router);
            if (rest && (!strcmp(rest, ".weight") || !strcmp(rest, ".weight_packed")) &&
                after(at.word, blocks[i].layers) && has_prefix(name, &at, prefix)) {
                *found = (router){name, &blocks[i], at};
                return true;
            }
        }
    }
    return false;
}

static bool next_router(moebit_name_range *left, const char *prefix, router *found)
{
    while (left->begin < left->end)
        if (parse_router(*left->begin++, prefix, found))
            return true;
    return false;
}

int64_t moebit_checkpoint_next_layer(const moebit_checkpoint *checkpoint, const char *prefix,
                                     int64_t layer)
{
    int64_t least = -1;
    moebit_name_range left = moebit_checkpoint_names(checkpoint, "");
    for (router r; next_router(&left, prefix, &r);)
        if (r.at.layer > layer && (least < 0 || r.at.layer < least))
            least = r.at.layer;
    return least;
}

moebit_status moebit_block_find(const moebit_checkpoint *checkpoint, int64_t layer,
                                const char *prefix, moebit_block *block, moebit_error *error)
{
    int64_t first = moebit_checkpoint_next_layer(checkpoint, prefix, -1), last = -1, count = 0;
    if (first < 0)
        return moebit_error_set(error, MOEBIT_INVALID, "no layer%s%.200s has a router",
                                prefix ? " with the prefix " : "", prefix ? prefix : "");
    router chosen = {0};
    moebit_name_range left = moebit_checkpoint_names(checkpoint, "");
    for (router r; next_router(&left, prefix, &r); count++) {
        last = r.at.layer > last ? r.at.layer : last;
        if (r.at.layer != (layer < 0 ? first : layer))
            continue;
        if (chosen.name)
            return moebit_error_set(
                error, MOEBIT_INVALID,
                "both %.200s and %.200s match; choose a prefix, such as \"%.*s\"", chosen.name,
                r.name, (int)(chosen.at.word - chosen.name), chosen.name);
        chosen = r;
    }
    if (!chosen.name && first == last)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "layer %" PRId64 " has no experts; only layer %" PRId64 " does",
                                layer, first);
    if (!chosen.name)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "layer %" PRId64 " has no experts; %" PRId64 " layers from %" PRId64
                                " to %" PRId64 " do",
                                layer, count, first, last);
    *block = (moebit_block){.names = chosen.names, .layer = chosen.at.layer};
    snprintf(block->start, sizeof block->start, "%.*s%s", (int)(chosen.at.rest - chosen.name),
             chosen.name, chosen.names->block);
    return MOEBIT_OK;
}
