#include "validate/case/names.h"

#include "io/text.h"
#include "validate/case/case_keys.h"

#include <strings.h>

/* What vLLM, FlashInfer, SGLang and transformers call our keys and tensors. */
static const char *const other_names[][2] = {
    {"hidden_states", "x"},
    {"hidden_states_scale", "x_scale"},
    {"router_logits", "logits"},
    {"routing_logits", "logits"},
    {"gating_output", "logits"},
    {"correction_bias", "routing_bias"},
    {"e_score_correction_bias", "routing_bias"},
    {"token_selected_experts", "topk_ids"},
    {"token_final_scales", "topk_weights"},
    {"w1", "w13"},
    {"w13_weight", "w13"},
    {"gemm1_weights", "w13"},
    {"w1_scale", "w13_scale"},
    {"w13_weight_scale", "w13_scale"},
    {"w13_weight_scale_inv", "w13_scale"},
    {"gemm1_weights_scale", "w13_scale"},
    {"w13_weight_scale_2", "w13_global_scale"},
    {"w13_weight_global_scale", "w13_global_scale"},
    {"w13_input_global_scale", "w13_input_scale"},
    {"input_scale", "w13_input_scale"},
    {"a1_scale", "w13_input_scale"},
    {"a1_gscale", "w13_input_scale"},
    {"bias1", "w13_bias"},
    {"w1_bias", "w13_bias"},
    {"gemm1_bias", "w13_bias"},
    {"w2_weight", "w2"},
    {"gemm2_weights", "w2"},
    {"w2_weight_scale", "w2_scale"},
    {"w2_weight_scale_inv", "w2_scale"},
    {"gemm2_weights_scale", "w2_scale"},
    {"w2_weight_scale_2", "w2_global_scale"},
    {"w2_weight_global_scale", "w2_global_scale"},
    {"w2_input_global_scale", "w2_input_scale"},
    {"a2_scale", "w2_input_scale"},
    {"a2_gscale", "w2_input_scale"},
    {"bias2", "w2_bias"},
    {"gemm2_bias", "w2_bias"},
    {"gemm1_alpha", "swiglu_alpha"},
    {"gemm1_beta", "swiglu_beta"},
    {"gemm1_clamp_limit", "swiglu_limit"},
    {"norm_topk_prob", "renormalize"},
    {"scoring_func", "scoring"},
    {"num_expert_group", "n_group"},
    {"num_experts_per_tok", "top_k"},
    {"n_routed_experts", "num_experts"},
    {"global_num_experts", "num_experts"},
    {"n_shared_experts", "num_shared_experts"},
    {"routing_method_type", "routing_method"},
    {"topk_method", "routing_method"},
    {"use_grouped_topk", "routing_method"},
    {"apply_router_weight_on_input", "router_weight_on_input"},
    {"use_routing_scales_on_input", "router_weight_on_input"},
    {"hidden_act", "activation"},
    {"activation_type", "activation"},
    {"rms_norm_eps", "eps"},
    {"epsilon", "eps"},
    {"gamma", "weight"},
    {"preset", "numerics"},
    {"output", "out.y"},
    {"out", "out.y"},
};

static bool is_known(const moebit_fields *fields, const char *name)
{
    return moebit_find_tensor(fields, name) || moebit_is_known_key(fields, name);
}

const char *moebit_meant_name(const moebit_fields *fields, const char *name, bool tensor)
{
    for (size_t i = 0; i < sizeof other_names / sizeof *other_names; i++)
        if (strcmp(name, other_names[i][0]) == 0 && is_known(fields, other_names[i][1]))
            return other_names[i][1];
    for (int i = 0; tensor && i < fields->count; i++)
        if (fields->at[i].type == MOEBIT_FIELD_OUTPUT &&
            strcmp(name, moebit_bare_name(fields->at[i].name)) == 0)
            return fields->at[i].name;
    for (int i = 0; i < fields->count; i++)
        if (moebit_is_key(&fields->at[i]) != tensor && moebit_looks_like(name, fields->at[i].name))
            return fields->at[i].name;
    for (int i = 0; !tensor && moebit_common_key(i); i++)
        if (moebit_looks_like(name, moebit_common_key(i)))
            return moebit_common_key(i);
    return NULL;
}

/* Whether a word of the name, between underscores, begins as a term of the trade does. */
static bool names_an_option(const char *name)
{
    static const char *const stems[] = {
        "accum",  "act",    "alpha",  "beta",     "bias",    "block",   "clamp",    "dtype",
        "eps",    "expert", "factor", "gate",     "gemm",    "group",   "gscale",   "layout",
        "limit",  "logit",  "norm",   "quant",    "recipe",  "renorm",  "residual", "round",
        "rout",   "scal",   "scor",   "shared",   "sigmoid", "softcap", "softmax",  "swiglu",
        "swizzl", "top",    "weight", "interleav"};
    for (const char *word = name; *word; word += strspn(word, "_.- ")) {
        for (size_t i = 0; i < sizeof stems / sizeof *stems; i++)
            if (strncasecmp(word, stems[i], strlen(stems[i])) == 0)
                return true;
        word += strcspn(word, "_.- ");
    }
    return false;
}

static bool is_one_word(const char *text)
{
    text = moebit_skip_blanks(text);
    return !*moebit_skip_blanks(text + strcspn(text, " \t\r\n"));
}

bool moebit_is_note(const moebit_fields *fields, const char *key, const char *value)
{
    if (moebit_find_tensor(fields, key))
        return false;
    if (!is_one_word(value) && !strchr("[(", *moebit_skip_blanks(value)))
        return true;
    if (moebit_choice_value("activation", value) >= 0 || moebit_same_word(value, "sigmoid") ||
        moebit_same_word(value, "softmax"))
        return false;
    return !moebit_meant_name(fields, key, false) && !names_an_option(key) &&
           !moebit_same_word(value, "true") && !moebit_same_word(value, "false");
}
