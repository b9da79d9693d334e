/* The cases of the suite that a kernel means by its format alone. */
#include "moebit/suite.h"

#include "validate/case/key_values.h"
#include "validate/ops/ops.h"

#include <string.h>

/* What takes another kernel, and not just another argument. NULL stands for no such key. */
static const char *const plain_keys[][2] = {
    {"activation", "silu"},        {"per_token_scale", "0"},     {"scale_type", "f32"},
    {"scale_terms", "checkpoint"}, {"scale_layout", "linear"},   {"x_scale_layout", "linear"},
    {"first_stage", "quantize"},   {"w13_layout", "gate_up"},    {"router_weight_on_input", "none"},
    {"num_shared_experts", "0"},   {"local_expert_offset", "0"}, {"parallel", NULL},
};

bool moebit_suite_is_plain(const moebit_file *keys, const moebit_file *file)
{
    if (!moebit_file_get(keys, "format"))
        return true;
    /* Tokens that come swizzled or quantized go together, and so do ranks and their share. */
    const bool quantized =
        moebit_file_get(keys, "first_stage") || moebit_file_get(keys, "x_scale_layout");
    const bool split = moebit_file_get(keys, "parallel");
    for (size_t i = 0; i < sizeof plain_keys / sizeof *plain_keys; i++) {
        const char *key = plain_keys[i][0];
        const bool follows = (quantized && (strcmp(key, "first_stage") == 0 ||
                                            strcmp(key, "x_scale_layout") == 0)) ||
                             (split && strcmp(key, "num_shared_experts") == 0);
        if (!follows && !moebit_file_get(keys, key) &&
            !moebit_key_agrees(file, key, plain_keys[i][1]))
            return false;
    }
    const moebit_format format = (moebit_format)moebit_choice_key(keys, "format", "format", 0);
    return moebit_file_get(keys, "act_format") ||
           moebit_key_agrees(file, "act_format",
                             moebit_choice_name("format", (int)moebit_usual_act_format(format)));
}
