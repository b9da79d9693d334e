#include "io/checkpoint/quark.h"

#include "io/json.h"

#include <fnmatch.h>

#define unsupported(...) moebit_error_set(error, MOEBIT_UNSUPPORTED, __VA_ARGS__)

static bool is_stated(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return value && !json_is_null(value) && !json_is_false(value);
}

/* Of a `weight` or `input_tensors`; none if moebit has no such format. */
static moebit_format format_of(const json_t *spec, bool activations)
{
    if (!spec || json_is_null(spec))
        return MOEBIT_FORMAT_BF16;
    bool fp4 = moebit_json_says(spec, "dtype", "fp4");
    if (!(fp4 || moebit_json_says(spec, "dtype", "fp8_e4m3")))
        return MOEBIT_FORMAT_NONE;
    double group = json_number_value(json_object_get(spec, "group_size"));
    bool grouped = moebit_json_says(spec, "qscheme", "per_group");
    if (grouped && group == 32 && moebit_json_says(spec, "scale_format", "e8m0"))
        return fp4 ? MOEBIT_FORMAT_MXFP4 : MOEBIT_FORMAT_MXFP8;
    if (fp4 || json_is_false(json_object_get(spec, "symmetric")))
        return MOEBIT_FORMAT_NONE;
    bool dynamic = json_is_true(json_object_get(spec, "is_dynamic"));
    if (activations ? grouped && group == 128 : moebit_json_says(spec, "qscheme", "per_block"))
        return MOEBIT_FORMAT_FP8_BLOCK;
    if (moebit_json_says(spec, "qscheme", "per_channel") && dynamic == activations)
        return MOEBIT_FORMAT_FP8_TOKEN;
    if (moebit_json_says(spec, "qscheme", "per_tensor"))
        return dynamic ? MOEBIT_FORMAT_FP8_TOKEN : MOEBIT_FORMAT_FP8_TENSOR;
    return MOEBIT_FORMAT_NONE;
}

static moebit_status refuse(const char *part, const json_t *spec, moebit_error *error)
{
    if (json_is_array(spec))
        return unsupported("Quark's quantization of %s in two stages is not supported", part);
    return unsupported("the quantization scheme of Quark is not supported: its %s is %.20s %.20s",
                       part, moebit_json_word(spec, "dtype"), moebit_json_word(spec, "qscheme"));
}

moebit_status moebit_quark_check(const json_t *settings, moebit_error *error)
{
    const json_t *algorithms = json_object_get(settings, "algo_config");
    for (size_t i = 0; i == 0 || i < json_array_size(algorithms); i++) {
        const json_t *one = json_is_array(algorithms) ? json_array_get(algorithms, i) : algorithms;
        if (is_stated(one, "online_r1_rotation") || is_stated(one, "r4"))
            return unsupported("an algo_config that rotates activations is not supported");
    }
    return MOEBIT_OK;
}

const json_t *moebit_quark_block(const json_t *settings)
{
    const json_t *scheme = json_object_get(settings, "global_quant_config");
    return json_object_get(json_object_get(scheme, "weight"), "block_size");
}

/* The first pattern that matches; or the scheme of linear modules; or that of all. */
static const json_t *scheme_of(const json_t *settings, const char *path)
{
    json_t *named = json_object_get(settings, "layer_quant_config");
    for (void *at = json_object_iter(named); at; at = json_object_iter_next(named, at))
        if (fnmatch(json_object_iter_key(at), path, 0) == 0)
            return json_object_iter_value(at);
    const json_t *typed =
        json_object_get(json_object_get(settings, "layer_type_quant_config"), "Linear");
    return typed ? typed : json_object_get(settings, "global_quant_config");
}

moebit_status moebit_quark_of_module(const json_t *settings, const char *path, moebit_format format,
                                     moebit_input_scheme *input, moebit_error *error)
{
    const json_t *scheme = scheme_of(settings, path);
    const json_t *weight = json_object_get(scheme, "weight");
    const json_t *tokens = json_object_get(scheme, "input_tensors");
    moebit_format stated = format_of(weight, false);
    if (!stated)
        return refuse("weight", weight, error);
    if (!moebit_format_agrees(stated, format))
        return moebit_scheme_contradiction(path, format, moebit_choice_name("format", (int)stated),
                                           error);
    if (is_stated(scheme, "output_tensors") && strstr(path, "expert"))
        return refuse("output_tensors", json_object_get(scheme, "output_tensors"), error);
    if (!(input->format = format_of(tokens, true)))
        return refuse("input_tensors", tokens, error);
    if (input->format == MOEBIT_FORMAT_FP8_BLOCK &&
        moebit_json_says(tokens, "scale_type", "float8_e8m0fnu"))
        input->scale_type = MOEBIT_SCALE_TYPE_UE8M0;
    if (!moebit_json_says(tokens, "scale_format", "e8m0"))
        return MOEBIT_OK;
    /* "even" doubles the scale from a significand of 1.75 on, as compressed-tensors does. */
    const char *mode = moebit_json_word(tokens, "scale_calculation_mode");
    if (moebit_same_word(mode, "floor"))
        input->recipe = MOEBIT_RECIPE_OCP;
    else if (!*mode || (moebit_same_word(mode, "even") && input->format == MOEBIT_FORMAT_MXFP4))
        input->recipe = *mode ? MOEBIT_RECIPE_COMPRESSED_TENSORS : 0;
    else
        return unsupported("Quark's scale_calculation_mode %.20s is not supported for %s", mode,
                           moebit_choice_name("format", (int)input->format));
    return MOEBIT_OK;
}
