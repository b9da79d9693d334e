#include "io/checkpoint/groups.h"

#include <fnmatch.h>

#define unsupported(...) moebit_error_set(error, MOEBIT_UNSUPPORTED, __VA_ARGS__)
#define MAX_GROUPS 1024
#define MAX_PATTERN 256

static double number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

/* Of a group's `weights` or `input_activations`; none if moebit has no such format. */
static moebit_format format_of(const json_t *args, bool activations)
{
    if (!json_is_object(args))
        return MOEBIT_FORMAT_BF16;
    double bits = number(args, "num_bits"), group = number(args, "group_size");
    if (json_is_false(json_object_get(args, "symmetric")))
        return MOEBIT_FORMAT_NONE;
    if (!moebit_json_says(args, "type", "float"))
        return moebit_json_says(args, "type", "int") && bits == 4 && !activations
                   ? MOEBIT_FORMAT_INT4
                   : MOEBIT_FORMAT_NONE;
    if (bits == 4 && (group == 16 || group == 32))
        return group == 16 ? MOEBIT_FORMAT_NVFP4 : MOEBIT_FORMAT_MXFP4;
    if (bits != 8)
        return MOEBIT_FORMAT_NONE;
    if (group > 0)
        return group == 32                    ? MOEBIT_FORMAT_MXFP8
               : group == 128 || !activations ? MOEBIT_FORMAT_FP8_BLOCK
                                              : MOEBIT_FORMAT_NONE;
    if (moebit_json_says(args, "strategy", "block"))
        return MOEBIT_FORMAT_FP8_BLOCK;
    bool by_rows = moebit_json_says(args, "strategy", activations ? "token" : "channel");
    return by_rows || json_is_true(json_object_get(args, "dynamic")) ? MOEBIT_FORMAT_FP8_TOKEN
                                                                     : MOEBIT_FORMAT_FP8_TENSOR;
}

static moebit_format weights_of(const json_t *group)
{
    return format_of(json_object_get(group, "weights"), false);
}

static moebit_format activations_of(const json_t *group)
{
    return format_of(json_object_get(group, "input_activations"), true);
}

static moebit_status refuse(const json_t *settings, const json_t *group, const char *part,
                            moebit_error *error)
{
    const json_t *args = json_object_get(group, part);
    const char *format = moebit_json_word(group, "format");
    return unsupported("the quantization scheme %.60s of " MOEBIT_COMPRESSED_TENSORS
                       " is not supported: its %s are %s%.0f-bit %.20s by %.20s",
                       *format ? format : moebit_json_word(settings, "format"), part,
                       json_is_false(json_object_get(args, "symmetric")) ? "asymmetric " : "",
                       number(args, "num_bits"), moebit_json_word(args, "type"),
                       moebit_json_word(args, "strategy"));
}

/* A rotation that is not folded into the weights has to be applied when the model runs. */
static bool rotates_activations(const json_t *settings)
{
    json_t *groups =
        json_object_get(json_object_get(settings, "transform_config"), "config_groups");
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        const json_t *uses = json_object_get(json_object_iter_value(at), "apply");
        for (size_t i = 0; i < json_array_size(uses); i++)
            if (moebit_json_says(json_array_get(uses, i), "location", "input") ||
                moebit_json_says(json_array_get(uses, i), "location", "output"))
                return true;
    }
    return false;
}

moebit_status moebit_groups_check(const json_t *settings, moebit_error *error)
{
    if (rotates_activations(settings))
        return unsupported("a transform_config that rotates activations is not supported");
    json_t *groups = json_object_get(settings, "config_groups");
    if (json_object_size(groups) > MAX_GROUPS)
        return moebit_error_set(error, MOEBIT_INVALID, "config.json has more than %d config_groups",
                                MAX_GROUPS);
    const json_t *last = NULL;
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at))
        if (weights_of(last = json_object_iter_value(at)) != MOEBIT_FORMAT_NONE)
            return MOEBIT_OK;
    return last ? refuse(settings, last, "weights", error) : MOEBIT_OK;
}

const json_t *moebit_groups_block(const json_t *settings)
{
    json_t *groups = json_object_get(settings, "config_groups");
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        const json_t *weights = json_object_get(json_object_iter_value(at), "weights");
        if (json_is_array(json_object_get(weights, "block_structure")))
            return json_object_get(weights, "block_structure");
    }
    return NULL;
}

/* Whether the start of `path` matches. Patterns with more than dots, ".*", "\d+", escapes and a
 * last "$" match nothing. */
static bool matches(const char *pattern, const char *path)
{
    char glob[4 * MAX_PATTERN], *end = glob;
    if (strlen(pattern) >= MAX_PATTERN)
        return false;
    for (const char *at = pattern + (*pattern == '^'); *at && strcmp(at, "$") != 0; at++) {
        if (moebit_starts_with(at, ".*") || moebit_starts_with(at, "\\d+")) {
            end = stpcpy(end, *at == '.' ? "*" : "[0-9]*");
            at += *at == '.' ? 1 : 2;
        } else if (moebit_starts_with(at, "\\.") || !strchr("\\()[]{}|+*?", *at)) {
            *end++ = (char)(*at == '.' ? '?' : *at == '\\' ? *++at : *at);
        } else {
            return false;
        }
    }
    stpcpy(end, moebit_ends_with(pattern, "$") ? "" : "*");
    return fnmatch(glob, path, 0) == 0;
}

/* 2 for a target that names the module, 1 for its class, else 0. */
static int claim(const json_t *group, const char *path)
{
    const json_t *targets = json_object_get(group, "targets");
    int best = 0;
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const char *target = json_string_value(json_array_get(targets, i));
        if (!target)
            continue;
        if (moebit_starts_with(target, "re:") ? matches(target + 3, path) : !strcmp(target, path))
            return 2;
        best |= strcmp(target, "Linear") == 0;
    }
    return best;
}

/* The tensors' format nearly always leaves one group; the targets decide between several. */
moebit_status moebit_groups_of_module(const json_t *settings, const char *path,
                                      moebit_format format, moebit_input_scheme *input,
                                      moebit_error *error)
{
    json_t *groups = json_object_get(settings, "config_groups");
    const json_t *chosen = NULL, *foreign = NULL;
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        const json_t *group = json_object_iter_value(at);
        if (weights_of(group) == MOEBIT_FORMAT_NONE)
            foreign = group;
        else if (moebit_format_agrees(weights_of(group), format) &&
                 (!chosen || claim(group, path) > claim(chosen, path)))
            chosen = group;
    }
    if (json_is_object(json_object_get(chosen, "output_activations")) && strstr(path, "expert"))
        return refuse(settings, chosen, "output_activations", error);
    if (chosen) {
        input->format = activations_of(chosen);
        if (input->format == MOEBIT_FORMAT_FP8_BLOCK &&
            moebit_json_says(json_object_get(chosen, "input_activations"), "scale_dtype",
                             "torch.uint8"))
            input->scale_type = MOEBIT_SCALE_TYPE_UE8M0;
        return input->format ? MOEBIT_OK : refuse(settings, chosen, "input_activations", error);
    }
    if (foreign)
        return refuse(settings, foreign, "weights", error);
    return json_object_size(groups) == 0
               ? MOEBIT_OK
               : moebit_error_set(error, MOEBIT_INVALID,
                                  "the tensors of %s are %s, which none of config_groups describes",
                                  path, moebit_choice_name("format", (int)format));
}
