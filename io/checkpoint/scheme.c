#include "io/checkpoint/scheme.h"

#include "io/checkpoint/config.h"
#include "io/checkpoint/groups.h"
#include "io/checkpoint/quark.h"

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

/* The language model's value, or else that of the whole checkpoint; NULL for a null. */
static json_t *setting(const moebit_checkpoint *checkpoint, const char *key)
{
    const moebit_config config = moebit_config_of(checkpoint, NULL);
    json_t *value = moebit_config_get(&config, key);
    if (!value || json_is_null(value))
        value = json_object_get(moebit_checkpoint_config_file(checkpoint), key);
    return json_is_null(value) ? NULL : value;
}

static json_t *quantization(const moebit_checkpoint *checkpoint)
{
    json_t *settings = setting(checkpoint, "quantization_config");
    return settings ? settings : setting(checkpoint, "compression_config");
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

/* The keys of the method fp8, which a model keeps when it is quantized further. */
static moebit_status check_fp8_keys(const json_t *settings, moebit_error *error)
{
    static const struct {
        const char *key, *values[4];
    } keys[] = {
        {"fmt", {"e4m3", "float8_e4m3fn", "e4m3fn"}},
        {"scale_fmt", {"ue8m0", "float"}},
        {"activation_scheme", {"dynamic", "static"}},
    };
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        const json_t *stated = json_object_get(settings, keys[i].key);
        const char *value = moebit_json_word(settings, keys[i].key);
        if (stated && !json_is_null(stated) && moebit_find_word(keys[i].values, value) < 0)
            return unsupported("the quantization scheme fp8 with %s \"%.60s\" is not supported",
                               keys[i].key, value);
    }
    return MOEBIT_OK;
}

moebit_status moebit_scheme_check(const moebit_checkpoint *checkpoint, moebit_error *error)
{
    const json_t *settings = quantization(checkpoint);
    const char *method = moebit_json_word(settings, "quant_method");
    if (moebit_same_word(method, "fp8"))
        MOEBIT_PROPAGATE(check_fp8_keys(settings, error));
    const json_t *modelopt = modelopt_settings(checkpoint);
    const algorithm *found = NULL;
    if (modelopt)
        return moebit_json_says(modelopt, "quant_algo", MIXED)
                   ? MOEBIT_OK
                   : find_algorithm(moebit_json_word(modelopt, "quant_algo"), &found, error);
    if (moebit_same_word(method, MOEBIT_COMPRESSED_TENSORS))
        return moebit_groups_check(settings, error);
    if (moebit_same_word(method, MOEBIT_QUARK))
        return moebit_quark_check(settings, error);
    const char *const plain[] = {"", "modelopt", "fp8", "mxfp4", "mxfp8"};
    for (size_t i = 0; i < sizeof plain / sizeof *plain; i++)
        if (moebit_same_word(method, plain[i]))
            return MOEBIT_OK;
    return unsupported("the quantization scheme %.60s is not supported; moebit reads modelopt, "
                       "compressed-tensors, quark, fp8, mxfp4 and mxfp8",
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
           read_block(moebit_groups_block(settings), block) ||
           read_block(moebit_quark_block(settings), block);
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

moebit_status moebit_scheme_contradiction(const char *path, moebit_format format,
                                          const char *stated, moebit_error *error)
{
    return moebit_error_set(error, MOEBIT_INVALID,
                            "the tensors of %s are %s, but the configuration says %.60s", path,
                            moebit_choice_name("format", (int)format), stated);
}

/* Its dynamic scales have the weights' blocks, or are one for each token. DeepSeek-V4 gives its
 * MXFP4 experts this method too. */
static moebit_status fp8_module(const moebit_checkpoint *checkpoint, const char *path,
                                moebit_format format, moebit_input_scheme *input,
                                moebit_error *error)
{
    const json_t *settings = quantization(checkpoint);
    const json_t *experts = setting(checkpoint, "expert_dtype");
    const char *stated =
        experts ? json_string_value(experts) : moebit_json_word(settings, "expert_dtype");
    if (stated && *stated && strstr(path, ".experts.") &&
        !moebit_same_word(stated, format == MOEBIT_FORMAT_MXFP4 ? "fp4" : "fp8"))
        return moebit_scheme_contradiction(path, format, stated, error);
    if (format == MOEBIT_FORMAT_MXFP4 && moebit_json_says(settings, "scale_fmt", "ue8m0"))
        input->format = MOEBIT_FORMAT_MXFP8;
    else if (moebit_format_describe(format)->dtype != MOEBIT_DTYPE_E4M3)
        return moebit_scheme_contradiction(path, format, "fp8", error);
    else if (moebit_json_says(settings, "activation_scheme", "static"))
        input->format = MOEBIT_FORMAT_FP8_TENSOR;
    else
        input->format = format == MOEBIT_FORMAT_FP8_TENSOR ? MOEBIT_FORMAT_FP8_TOKEN : format;
    return MOEBIT_OK;
}

moebit_status moebit_scheme_of_module(const moebit_checkpoint *checkpoint, const char *path,
                                      moebit_format format, moebit_input_scheme *input,
                                      moebit_error *error)
{
    const json_t *settings = quantization(checkpoint);
    *input = (moebit_input_scheme){0};
    if (moebit_json_says(settings, "scale_fmt", "ue8m0"))
        input->scale_type = MOEBIT_SCALE_TYPE_UE8M0;
    const json_t *modelopt = modelopt_settings(checkpoint);
    if (modelopt) {
        const char *name = algorithm_of(modelopt, path);
        const algorithm *stated = NULL;
        if (!*name)
            return MOEBIT_OK;
        MOEBIT_PROPAGATE(find_algorithm(name, &stated, error));
        if (moebit_format_agrees(stated->format, format))
            input->format = stated->act_format;
        return input->format || is_excluded(modelopt, path)
                   ? MOEBIT_OK
                   : moebit_scheme_contradiction(path, format, name, error);
    }
    const char *method = moebit_json_word(settings, "quant_method");
    if (moebit_same_word(method, MOEBIT_COMPRESSED_TENSORS))
        return moebit_groups_of_module(settings, path, format, input, error);
    if (moebit_same_word(method, MOEBIT_QUARK))
        return moebit_quark_of_module(settings, path, format, input, error);
    if (moebit_same_word(method, "fp8"))
        return fp8_module(checkpoint, path, format, input, error);
    if (moebit_is_int4(format))
        return unsupported(
            "%s has packed integers, which moebit reads only where the configuration "
            "describes them as " MOEBIT_COMPRESSED_TENSORS " does",
            path);
    int named = moebit_choice_value("format", method);
    return named < 0 || named == (int)format
               ? MOEBIT_OK
               : moebit_scheme_contradiction(path, format, method, error);
}
