#include "io/checkpoint/names.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define LAYERS "layers."
#define ORIGINAL_LAYERS "block." /* in gpt-oss's first release */

/* Where a name says "layers.L.". */
typedef struct position {
    const char *word, *rest;
    int64_t layer;
} position;

/* A tensor that is some layer's router. */
typedef struct router {
    const char *name;
    position at;
    char block[MOEBIT_WORD_SIZE], module[MOEBIT_WORD_SIZE];
} router;

typedef struct search {
    moebit_name_range left;
    const moebit_block_names *names; /* NULL for an unknown family */
    const char *prefix;
} search;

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

static bool is_router(const moebit_block_names *names, const char *rest, router *found)
{
    for (const char *blocks = names->block; moebit_next_alternative(&blocks, found->block);) {
        const char *within = after(rest, found->block);
        for (const char *list = names->router;
             within && moebit_next_alternative(&list, found->module);) {
            const char *end = after(within, found->module);
            if (end && (!*end || !strcmp(end, ".weight") || !strcmp(end, ".weight_packed")))
                return true;
        }
    }
    return false;
}

/* A draft model or a speech model numbers its own layers, and is read only if a prefix asks. */
static bool is_of_another_model(const search *s, const char *name)
{
    const char *list = s->names && !s->prefix ? s->names->other_models : NULL;
    for (char start[MOEBIT_WORD_SIZE]; moebit_next_alternative(&list, start);)
        if (*start && moebit_starts_with(name, start))
            return true;
    return false;
}

static bool next_router(search *s, router *found)
{
    while (s->left.begin < s->left.end) {
        found->name = *s->left.begin++;
        for (found->at = (position){0}; next_position(found->name, &found->at);)
            if (has_prefix(found->name, &found->at, s->prefix) &&
                (s->names ? is_router(s->names, found->at.rest, found)
                          : strstr(found->at.rest, "experts.") != NULL) &&
                !is_of_another_model(s, found->name))
                return true;
    }
    return false;
}

static int64_t next_layer(search s, int64_t layer)
{
    int64_t least = -1;
    for (router r; next_router(&s, &r);)
        if (r.at.layer > layer && (least < 0 || r.at.layer < least))
            least = r.at.layer;
    return least;
}

int64_t moebit_checkpoint_next_layer(const moebit_checkpoint *checkpoint, const char *prefix,
                                     int64_t layer)
{
    const moebit_config config = moebit_config_of(checkpoint, prefix);
    moebit_family family;
    moebit_block_names names;
    bool known = moebit_family_find(checkpoint, &config, &family, NULL) == MOEBIT_OK &&
                 moebit_model_names(&family, &names, NULL) == MOEBIT_OK;
    return next_layer(
        (search){moebit_checkpoint_names(checkpoint, ""), known ? &names : NULL, prefix}, layer);
}

static moebit_status no_router(const moebit_checkpoint *checkpoint, const moebit_family *family,
                               search s, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_checkpoint_expect_whole(checkpoint, error));
    char block[MOEBIT_WORD_SIZE] = "", module[MOEBIT_WORD_SIZE] = "";
    moebit_next_alternative(&(const char *){s.names->block}, block);
    moebit_next_alternative(&(const char *){s.names->router}, module);
    return moebit_error_set(
        error, MOEBIT_INVALID, "no layer%s%.200s has the router of %.60s, " LAYERS "N.%s%s.weight",
        s.prefix ? " with the prefix " : "", s.prefix ? s.prefix : "", family->type, block, module);
}

moebit_status moebit_block_find(const moebit_checkpoint *checkpoint, const moebit_family *family,
                                int64_t layer, const char *prefix, moebit_block *block,
                                moebit_error *error)
{
    moebit_block_names names;
    MOEBIT_PROPAGATE(moebit_model_names(family, &names, error));
    search s = {moebit_checkpoint_names(checkpoint, ""), &names, prefix};
    int64_t first = next_layer(s, -1), last = -1, count = 0;
    if (first < 0)
        return no_router(checkpoint, family, s, error);
    router chosen = {0};
    for (router r; next_router(&s, &r); count++) {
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
    if (!chosen.name)
        MOEBIT_PROPAGATE(moebit_checkpoint_expect_whole(checkpoint, error));
    if (!chosen.name && first == last)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "layer %" PRId64 " has no experts; only layer %" PRId64 " does",
                                layer, first);
    if (!chosen.name)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "layer %" PRId64 " has no experts; %" PRId64 " layers from %" PRId64
                                " to %" PRId64 " do",
                                layer, count, first, last);
    *block = (moebit_block){.layer = chosen.at.layer,
                            .layer_length = (size_t)(chosen.at.rest - chosen.name)};
    snprintf(block->start, sizeof block->start, "%.*s%s", (int)block->layer_length, chosen.name,
             chosen.block);
    memcpy(block->router, chosen.module, sizeof block->router);
    return MOEBIT_OK;
}
