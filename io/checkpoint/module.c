#include "io/checkpoint/module.h"

#include "io/safetensors.h"

#include <stdio.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)

/* After a module's path come a dot, or for a fused one an underscore, and one of these. */
static const struct {
    const char *word;
    moebit_role role;
    bool encodes;
} words[] = {
    {"weight", MOEBIT_ROLE_WEIGHT, false},
    {"weight_packed", MOEBIT_ROLE_WEIGHT, false},
    {"weight.blocks", MOEBIT_ROLE_WEIGHT, false},
    {"blocks", MOEBIT_ROLE_WEIGHT, false},
    {"weight_scale", MOEBIT_ROLE_SCALE, false},
    {"weight_scale_inv", MOEBIT_ROLE_SCALE, false},
    {"scale_inv", MOEBIT_ROLE_SCALE, false},
    {"weight.scales", MOEBIT_ROLE_SCALE, false},
    {"scales", MOEBIT_ROLE_SCALE, false},
    {"scale", MOEBIT_ROLE_SCALE, false},
    {"weight_scale_2", MOEBIT_ROLE_GLOBAL_SCALE, false},
    {"weight_global_scale", MOEBIT_ROLE_GLOBAL_SCALE, true},
    {"input_scale", MOEBIT_ROLE_INPUT_SCALE, false},
    {"activation_scale", MOEBIT_ROLE_INPUT_SCALE, false},
    {"input_global_scale", MOEBIT_ROLE_INPUT_SCALE, true},
    {"bias", MOEBIT_ROLE_BIAS, false},
};
#define WORD_COUNT (sizeof words / sizeof *words)

static bool is_word(const char *suffix, const char *word)
{
    return (*suffix == '.' || *suffix == '_') && strcmp(suffix + 1, word) == 0;
}

static moebit_status take(moebit_checkpoint *checkpoint, const char *name, moebit_role role,
                          moebit_module *module, moebit_error *error)
{
    if (module->tensors[role])
        return invalid("%s and %s cannot both apply", module->tensors[role]->name, name);
    return moebit_checkpoint_take(checkpoint, name, &module->tensors[role], error);
}

static moebit_status take_if_known(moebit_checkpoint *checkpoint, const char *name,
                                   moebit_module *module, moebit_error *error)
{
    const char *suffix = name + strlen(module->path);
    if (!*suffix)
        return take(checkpoint, name, MOEBIT_ROLE_WEIGHT, module, error);
    if (is_word(suffix, "pre_quant_scale"))
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "%s scales the module's input (AWQ), which is not supported", name);
    if (is_word(suffix, "weight_shape"))
        return moebit_checkpoint_take(checkpoint, name, &module->unpacked_shape, error);
    for (size_t i = 0; i < WORD_COUNT; i++) {
        if (!is_word(suffix, words[i].word))
            continue;
        module->in_blocks |= moebit_ends_with(suffix, "blocks");
        if (words[i].encodes)
            *(words[i].role == MOEBIT_ROLE_INPUT_SCALE ? &module->input_encodes
                                                       : &module->encodes) = true;
        return take(checkpoint, name, words[i].role, module, error);
    }
    return MOEBIT_OK;
}

moebit_status moebit_module_read(moebit_checkpoint *checkpoint, const char *path,
                                 moebit_module *module, moebit_error *error)
{
    *module = (moebit_module){0};
    snprintf(module->path, sizeof module->path, "%s", path);
    moebit_name_range range = moebit_checkpoint_names(checkpoint, module->path);
    for (; range.begin < range.end; range.begin++)
        MOEBIT_PROPAGATE(take_if_known(checkpoint, *range.begin, module, error));
    return MOEBIT_OK;
}

bool moebit_module_path(const char *name, char path[MOEBIT_NAME_SIZE])
{
    size_t length = strlen(name), kept = moebit_ends_with(name, "_proj") ? length : 0;
    for (size_t i = 0; i < WORD_COUNT && !kept; i++) {
        size_t suffix = strlen(words[i].word) + 1;
        if (words[i].role == MOEBIT_ROLE_WEIGHT && length > suffix &&
            is_word(name + length - suffix, words[i].word))
            kept = length - suffix;
    }
    snprintf(path, MOEBIT_NAME_SIZE, "%.*s", (int)kept, name);
    return kept > 0;
}

bool moebit_module_has_nibbles(const moebit_module *module)
{
    const moebit_entry *weight = module->tensors[MOEBIT_ROLE_WEIGHT];
    const moebit_entry *scale = module->tensors[MOEBIT_ROLE_SCALE];
    if (weight->dtype == MOEBIT_DTYPE_I32)
        return moebit_ends_with(weight->name, "_packed");
    /* DeepSeek-V4 keeps FP4 in I8. INT8 has float scales. */
    if (strcmp(weight->type, "I8") == 0)
        return !scale || scale->dtype == MOEBIT_DTYPE_U8;
    return weight->dtype == MOEBIT_DTYPE_U8 && strcmp(weight->type, "F8_E8M0") != 0;
}

moebit_status moebit_module_extents(const moebit_module *module, moebit_extents *extents,
                                    moebit_error *error)
{
    const moebit_entry *weight = module->tensors[MOEBIT_ROLE_WEIGHT];
    if (!weight)
        return invalid("the tensor %s.weight is missing", module->path);
    bool packed = moebit_module_has_nibbles(module);
    if (!moebit_is_float(weight->dtype) && weight->dtype != MOEBIT_DTYPE_E4M3 && !packed)
        return moebit_error_set(
            error, MOEBIT_UNSUPPORTED,
            "%s has the type %s, of a quantization scheme that is not supported", weight->name,
            weight->type);
    char shape[MOEBIT_SHAPE_TEXT_SIZE];
    moebit_shape_text(weight->rank, weight->shape, shape);
    int axes = weight->rank - module->in_blocks;
    if (axes != 2 && axes != 3)
        return invalid("%s has the shape %s, but should have %d axes, or one more for the experts",
                       weight->name, shape, 2 + module->in_blocks);
    int64_t cols = weight->shape[axes - 1] * (module->in_blocks ? weight->shape[axes] : 1);
    cols *= weight->dtype == MOEBIT_DTYPE_I32 ? (int64_t)sizeof(int32_t) : 1;
    bool nibbles = strcmp(weight->type, "F4") == 0;
    *extents = (moebit_extents){axes == 3 ? weight->shape[0] : 0, weight->shape[axes - 2],
                                nibbles ? cols / 2 : cols, packed ? 2 : 1};
    if (weight->bytes == 0 || (nibbles && cols % 2) || extents->experts > MOEBIT_MAX_EXTENT ||
        extents->rows > MOEBIT_MAX_EXTENT / 4 || extents->cols > MOEBIT_MAX_EXTENT / 4)
        return invalid("%s has the shape %s, which is empty, too large or not of whole bytes",
                       weight->name, shape);
    return MOEBIT_OK;
}
