#include "io/checkpoint/scheme.h"

#include "io/checkpoint/groups.h"

#include <fnmatch.h>
#include <stdio.h>

#define unsupported(...) moebit_error_set(error, MOEBIT_UNSUPPORTED, __VA_ARGS__)
#define MIXED "MIXED_PRECISION"

typedef struct algorithm {
    const char *name;
    moebit_format format, act_format;
} algorithm;

/* ModelOpt's quant_algo. */
static const algorithm algorithms[] = {
    {"NVFP4", MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4},
    {"W4A16_NVFP4", MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_BF16},
    {"W4A8_NVFP4_FP8", MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_FP8_TENSOR},
    {"MXFP4", MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP4},
    {"W4A16_MXFP4", MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_BF16},
    {"W4A8_MXFP4_FP8", MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_FP8_TENSOR},
    {"MXFP8", MOEBIT_FORMAT_MXFP8, MOEBIT_FORMAT_MXFP8},
    {"FP8", MOEBIT_FORMAT_FP8_TENSOR, MOEBIT_FORMAT_FP8_TENSOR},
    {"FP8_PER_CHANNEL_PER_TOKEN", MOEBIT_FORMAT_FP8_TOKEN, MOEBIT_FORMAT_FP8_TOKEN},
    {"FP8_PB_WO", MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_BF16},
};

static json_t *quantization(const moebit_checkpoint *checkpoint)
{
    json_t *settings = moebit_checkpoint_setting(checkpoint, "quantization_config");
    return settings ? settings : moebit_checkpoint_setting(checkpoint, "compression_config");
}

/* The object with quant_algo, or NULL. The separate file comes first, since a model that was FP8
 * before keeps that configuration. */
static json_t *modelopt_settings(const moebit_checkpoint *checkpoint)
{
    json_t *const places[] = {moebit_checkpoint_modelopt_file(checkpoint),
                              quantization(checkpoint)};
    for (int i = 0; i < 4; i++) {
        json_t *place = i % 2 ? places[i / 2] : json_object_get(places[i / 2], "quantization");
        if (*moebit_json_word(place, "quant_algo"))
            return place;
    }
    return NULL;
}

static moebit_status find_algorithm(const char *name, const algorithm **found, moebit_error *error)
{
    for (*found = algorithms; *found < algorithms + sizeof algorithms / sizeof *algorithms;
         ++*found)
        if (moebit_same_word(name, (*found)->name))
            return MOEBIT_OK;
    return unsupported("the quantization scheme %.60s of ModelOpt is not supported", name);
}

moebit_status moebit_scheme_check(const moebit_checkpoint *checkpoint, moebit_error *error)
{
    const json_t *modelopt = modelopt_settings(checkpoint);
    const algorithm *found = NULL;
    if (modelopt)
        return moebit_json_says(modelopt, "quant_algo", MIXED)
                   ? MOEBIT_OK
                   : find_algorithm(moebit_json_word(modelopt, "quant_algo"), &found, error);
    const json_t *settings = quantization(checkpoint);
    const char *method = moebit_json_word(settings, "quant_method");
    if (moebit_same_word(method, MOEBIT_COMPRESSED_TENSORS))
        return moebit_groups_check(settings, error);
    const char *const plain[] = {"", "modelopt", "fp8", "mxfp4", "mxfp8"};
    for (size_t i = 0; i < sizeof plain / sizeof *plain; i++)
        if (moebit_same_word(method, plain[i]))
            return MOEBIT_OK;
    return unsupported("the quantization scheme %.60s is not supported; moebit reads modelopt, "
                       "compressed-tensors, fp8, mxfp4 and mxfp8",
                       method);
}

static bool read_block(const json_t *pair, int64_t block[2])
{
    for (size_t i = 0; i < 2; i++) {
        double extent = json_number_value(json_array_get(pair, i));
        if (!(extent >= 1 && extent <= MOEBIT_MAX_EXTENT))
            return false;
        block[i] = (int64_t)extent;
    }
    return true;
}

bool moebit_scheme_block(const moebit_checkpoint *checkpoint, int64_t block[2])
{
    const json_t *settings = quantization(checkpoint);
    return read_block(json_object_get(settings, "weight_block_size"), block) ||
           read_block(moebit_groups_block(settings), block);
}

/* Cuts a path's last name off, if it has several. */
static bool go_to_owner(char *path)
{
    char *dot = strrchr(path, '.');
    if (dot)
        *dot = '\0';
    return dot != NULL;
}

/* A mixed checkpoint lists a module, or one that holds it. Gives "" if it does neither. */
static const char *algorithm_of(const json_t *modelopt, const char *path)
{
    if (!moebit_json_says(modelopt, "quant_algo", MIXED))
        return moebit_json_word(modelopt, "quant_algo");
    const json_t *modules = json_object_get(modelopt, "quantized_layers");
    char owner[MOEBIT_NAME_SIZE];
    snprintf(owner, sizeof owner, "%s", path);
    const json_t *entry = json_object_get(modules, owner);
    while (!entry && go_to_owner(owner))
        entry = json_object_get(modules, owner);
    return moebit_json_word(entry, "quant_algo");
}

/* Such a module stays as it was, which may be FP8. A pattern covers what lies within its match. */
static bool is_excluded(const json_t *modelopt, const char *path)
{
    const json_t *patterns = json_object_get(modelopt, "exclude_modules");
    patterns = patterns ? patterns : json_object_get(modelopt, "ignore");
    char owner[MOEBIT_NAME_SIZE];
    snprintf(owner, sizeof owner, "%s", path);
    do {
        for (size_t i = 0; i < json_array_size(patterns); i++) {
            const char *pattern = json_string_value(json_array_get(patterns, i));
            if (pattern && fnmatch(pattern, owner, 0) == 0)
                return true;
        }
    } while (go_to_owner(owner));
    return false;
}

static moebit_status contradiction(const char *path, moebit_format format, const char *stated,
                                   moebit_error *error)
{
    return moebit_error_set(error, MOEBIT_INVALID,
                            "the tensors of %s are %s, but the configuration says %.60s", path,
                            moebit_choice_name("format", (int)format), stated);
}

/* Its dynamic scales have the weights' blocks, or are one for each token. */
static moebit_format fp8_activations(const json_t *settings, moebit_format format)
{
    if (moebit_json_says(settings, "activation_scheme", "static"))
        return MOEBIT_FORMAT_FP8_TENSOR;
    return format == MOEBIT_FORMAT_FP8_TENSOR ? MOEBIT_FORMAT_FP8_TOKEN : format;
}

moebit_status moebit_scheme_of_module(const moebit_checkpoint *checkpoint, const char *path,
                                      moebit_format format, moebit_format *act_format,
                                      moebit_error *error)
{
    *act_format = MOEBIT_FORMAT_NONE;
    const json_t *modelopt = modelopt_settings(checkpoint);
    if (modelopt) {
        const char *name = algorithm_of(modelopt, path);
        const algorithm *stated = NULL;
        if (!*name)
            return MOEBIT_OK;
        MOEBIT_PROPAGATE(find_algorithm(name, &stated, error));
        if (moebit_format_agrees(stated->format, format))
            *act_format = stated->act_format;
        return *act_format || is_excluded(modelopt, path)
                   ? MOEBIT_OK
                   : contradiction(path, format, name, error);
    }
    const json_t *settings = quantization(checkpoint);
    const char *method = moebit_json_word(settings, "quant_method");
    if (moebit_same_word(method, MOEBIT_COMPRESSED_TENSORS))
        return moebit_groups_of_module(settings, path, format, act_format, error);
    if (moebit_same_word(method, "fp8")) {
        *act_format = fp8_activations(settings, format);
        return moebit_format_describe(format)->dtype == MOEBIT_DTYPE_E4M3
                   ? MOEBIT_OK
                   : contradiction(path, format, method, error);
    }
    int named = moebit_choice_value("format", method);
    return named < 0 || named == (int)format ? MOEBIT_OK
                                             : contradiction(path, format, method, error);
}
