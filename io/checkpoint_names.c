#include "io/checkpoint_names.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LAYERS "layers."
#define PROJECTIONS "gate_proj", "up_proj", "down_proj"
#define FUSED "experts.gate_up_proj", "experts.down_proj"

static const moebit_block_names blocks[] = {
    {"mlp.", "gate", PROJECTIONS, "shared_experts.", FUSED},           /* Qwen3, DeepSeek */
    {"mlp.", "router", PROJECTIONS, NULL, FUSED},                      /* gpt-oss */
    {"feed_forward.", "router", PROJECTIONS, "shared_expert.", FUSED}, /* Llama 4 */
    {"block_sparse_moe.", "gate", "w1", "w3", "w2", NULL, FUSED},      /* Mixtral */
    {"block_sparse_moe.", "router", PROJECTIONS, NULL, FUSED},         /* Granite, resaved */
    {"block_sparse_moe.", "router.layer", PROJECTIONS, NULL, "input_linear.weight",
     "output_linear.weight"}, /* Granite */
    {"mixer.", "gate", PROJECTIONS, "shared_experts.", "experts.up_proj",
     "experts.down_proj"}, /* Nemotron-H */
};

/* A tensor that is some layer's router. */
typedef struct router {
    const char *name;
    const moebit_block_names *names;
    int64_t layer;
    int prefix_bytes, start_bytes;
} router;

static const char *after(const char *text, const char *prefix)
{
    return text && strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool parse_router(const char *name, router *found)
{
    for (const char *at = name; (at = strstr(at, LAYERS)); at++) {
        const char *digits = at + strlen(LAYERS);
        if ((at > name && at[-1] != '.') || !isdigit((unsigned char)*digits))
            continue;
        char *end = NULL;
        int64_t layer = strtoll(digits, &end, 10);
        for (size_t i = 0; i < sizeof blocks / sizeof blocks[0]; i++) {
            const char *inside = after(after(end, "."), blocks[i].block);
            const char *rest = after(after(inside, blocks[i].router), ".weight");
            if (rest && !*rest) {
                *found = (router){name, &blocks[i], layer, (int)(at - name), (int)(inside - name)};
                return true;
            }
        }
    }
    return false;
}

/* The user's prefix may lack its last dot. */
static bool has_prefix(const router *found, const char *prefix)
{
    const char *rest = after(found->name, prefix);
    const char *layers = found->name + found->prefix_bytes;
    return rest && (rest == layers || (rest + 1 == layers && *prefix));
}

static bool next_router(const moebit_checkpoint *checkpoint, const char *prefix, router *found)
{
    for (const char *name = found->name; (name = moebit_checkpoint_next(checkpoint, name));)
        if (parse_router(name, found) && (!prefix || has_prefix(found, prefix)))
            return true;
    return false;
}

moebit_status moebit_block_find(const moebit_checkpoint *checkpoint, int64_t index,
                                const char *prefix, const moebit_block_names **names, char *start,
                                size_t start_size, moebit_error *error)
{
    int64_t first = INT64_MAX, last = -1, count = 0;
    for (router r = {0}; next_router(checkpoint, prefix, &r); count++) {
        first = r.layer < first ? r.layer : first;
        last = r.layer > last ? r.layer : last;
    }
    if (!count)
        return moebit_error_set(error, MOEBIT_INVALID, "no layer%s%.200s has a router",
                                prefix ? " with the prefix " : "", prefix ? prefix : "");

    router chosen = {0};
    for (router r = {0}; next_router(checkpoint, prefix, &r);) {
        if (r.layer != (index < 0 ? first : index))
            continue;
        if (chosen.name)
            return moebit_error_set(
                error, MOEBIT_INVALID,
                "both %.200s and %.200s match; choose a prefix, such as \"%.*s\"", chosen.name,
                r.name, chosen.prefix_bytes, chosen.name);
        chosen = r;
    }
    if (!chosen.name)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "layer %" PRId64 " has no experts; %" PRId64 " layers from %" PRId64
                                " to %" PRId64 " do",
                                index, count, first, last);
    if ((size_t)snprintf(start, start_size, "%.*s", chosen.start_bytes, chosen.name) >= start_size)
        return moebit_error_set(error, MOEBIT_INVALID, "the name %.200s is too long", chosen.name);
    *names = chosen.names;
    return MOEBIT_OK;
}
