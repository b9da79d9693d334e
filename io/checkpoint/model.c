/* From config.json to a layer's routing and activation. */
#include "io/checkpoint/layer.h"

#include "io/json.h"

#include <math.h>
#include <string.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, "config.json: " __VA_ARGS__)
#define unsupported(...) moebit_error_set(error, MOEBIT_UNSUPPORTED, "config.json: " __VA_ARGS__)

/* The defaults are those of each family's configuration class in transformers. They stand in for an
 * absent key only: transformers reads a null as false, or fails on it. */
typedef struct family {
    const char *type;
    moebit_routing_method method;
    int32_t top_k;
    bool reads_norm_topk_prob, norm_topk_prob;
    int32_t n_group, topk_group;
    float routed_scaling_factor;
} family;

static const family families[] = {
    {"qwen3_moe", MOEBIT_ROUTING_RENORMALIZE_NAIVE, 8, true, false, 1, 1, 1},
    {"qwen3_vl_moe_text", MOEBIT_ROUTING_RENORMALIZE_NAIVE, 4, false, true, 1, 1, 1},
    {"mixtral", MOEBIT_ROUTING_RENORMALIZE_NAIVE, 2, false, true, 1, 1, 1},
    {"granitemoe", MOEBIT_ROUTING_RENORMALIZE, 2, false, true, 1, 1, 1},
    {"gpt_oss", MOEBIT_ROUTING_RENORMALIZE, 4, false, true, 1, 1, 1},
    {"deepseek_v3", MOEBIT_ROUTING_DEEPSEEK_V3, 8, true, true, 8, 4, 2.5f},
    {"kimi_k2", MOEBIT_ROUTING_DEEPSEEK_V3, 8, true, true, 8, 4, 2.5f},
    {"nemotron_h", MOEBIT_ROUTING_DEEPSEEK_V3, 2, true, true, 1, 1, 1},
    {"llama4_text", MOEBIT_ROUTING_LLAMA4, 1, false, true, 1, 1, 1},
};
#define FAMILY_COUNT (sizeof families / sizeof families[0])

static const struct {
    const char *name;
    moebit_activation activation;
} activations[] = {
    {"silu", MOEBIT_ACTIVATION_SILU},
    {"swish", MOEBIT_ACTIVATION_SILU},
    {"gelu", MOEBIT_ACTIVATION_GELU},
    {"gelu_new", MOEBIT_ACTIVATION_GELU_TANH},
    {"gelu_pytorch_tanh", MOEBIT_ACTIVATION_GELU_TANH},
    {"relu2", MOEBIT_ACTIVATION_RELU2},
};

moebit_status moebit_model_count(const moebit_checkpoint *checkpoint, const char *key,
                                 int32_t *value, moebit_error *error)
{
    const json_t *setting = moebit_checkpoint_stated(checkpoint, key);
    if (!setting)
        return MOEBIT_OK;
    double number = json_number_value(setting);
    if (!(number >= 1 && number <= INT32_MAX) || number != floor(number))
        return invalid("%s is not a positive whole number", key);
    *value = (int32_t)number;
    return MOEBIT_OK;
}

static moebit_status read_number(const moebit_checkpoint *checkpoint, const char *key, float *value,
                                 moebit_error *error)
{
    const json_t *setting = moebit_checkpoint_stated(checkpoint, key);
    if (setting && !(json_number_value(setting) > 0))
        return invalid("%s is not a positive number", key);
    if (setting)
        *value = (float)json_number_value(setting);
    return MOEBIT_OK;
}

static moebit_status read_text(const moebit_checkpoint *checkpoint, const char *key,
                               const char **value, moebit_error *error)
{
    const json_t *setting = moebit_checkpoint_stated(checkpoint, key);
    if (setting && !json_is_string(setting))
        return invalid("%s is not a string", key);
    if (setting)
        *value = json_string_value(setting);
    return MOEBIT_OK;
}

static moebit_status require_text(const moebit_checkpoint *checkpoint, const char *key,
                                  const char *only, moebit_error *error)
{
    const char *value = only;
    MOEBIT_PROPAGATE(read_text(checkpoint, key, &value, error));
    return !moebit_same_word(value, only)
               ? unsupported("%s is \"%.60s\"; moebit knows only \"%s\"", key, value, only)
               : MOEBIT_OK;
}

static moebit_status find_family(const moebit_checkpoint *checkpoint, const char *type,
                                 const family **found, moebit_error *error)
{
    MOEBIT_PROPAGATE(read_text(checkpoint, "model_type", &type, error));
    char known[FAMILY_COUNT * 32], *end = known;
    for (*found = families; *found < families + FAMILY_COUNT; ++*found) {
        if (moebit_same_word(type, (*found)->type))
            return MOEBIT_OK;
        end = stpcpy(stpcpy(end, end == known ? "" : ", "), (*found)->type);
    }
    if (!*type)
        return invalid("there is no model_type");
    return unsupported("model_type is \"%.60s\"; moebit knows %s", type, known);
}

static moebit_status read_routing(const moebit_checkpoint *checkpoint, const family *f,
                                  moebit_route_args *route, moebit_error *error)
{
    moebit_route_defaults(route, sizeof *route);
    route->method = f->method;
    route->top_k = f->top_k;
    MOEBIT_PROPAGATE(moebit_model_count(checkpoint, "experts_per_token", &route->top_k, error));
    MOEBIT_PROPAGATE(moebit_model_count(checkpoint, "num_experts_per_tok", &route->top_k, error));
    const json_t *norm =
        f->reads_norm_topk_prob ? moebit_checkpoint_stated(checkpoint, "norm_topk_prob") : NULL;
    if (norm && !json_is_boolean(norm))
        return invalid("norm_topk_prob is neither true nor false");
    bool normalized = norm ? json_is_true(norm) : f->norm_topk_prob;

    if (f->method == MOEBIT_ROUTING_LLAMA4 && route->top_k > 1)
        route->method = MOEBIT_ROUTING_TOPK_SIGMOID;
    if (f->method != MOEBIT_ROUTING_DEEPSEEK_V3) {
        route->method = normalized ? route->method : MOEBIT_ROUTING_DEFAULT;
        route->logits_dtype = MOEBIT_PRECISION_BF16;
        return MOEBIT_OK;
    }
    if (!normalized) {
        route->method = MOEBIT_ROUTING_GROUPED_TOPK;
        route->scoring = MOEBIT_SCORING_SIGMOID;
        route->renormalize = false;
    }
    route->n_group = f->n_group;
    route->topk_group = f->topk_group;
    route->routed_scaling_factor = f->routed_scaling_factor;
    MOEBIT_PROPAGATE(require_text(checkpoint, "scoring_func", "sigmoid", error));
    MOEBIT_PROPAGATE(require_text(checkpoint, "topk_method", "noaux_tc", error));
    MOEBIT_PROPAGATE(moebit_model_count(checkpoint, "n_group", &route->n_group, error));
    MOEBIT_PROPAGATE(moebit_model_count(checkpoint, "topk_group", &route->topk_group, error));
    return read_number(checkpoint, "routed_scaling_factor", &route->routed_scaling_factor, error);
}

static moebit_status read_activation(const moebit_checkpoint *checkpoint, moebit_model *model,
                                     moebit_error *error)
{
    /* Its configuration says "silu", and these two constants are only in its code. */
    if (strcmp(model->type, "gpt_oss") == 0) {
        model->activation = MOEBIT_ACTIVATION_SWIGLU_OAI;
        model->swiglu_alpha = 1.702f;
        model->swiglu_beta = 1;
        model->swiglu_limit = 7;
        model->interleaved = true;
        return read_number(checkpoint, "swiglu_limit", &model->swiglu_limit, error);
    }
    bool nemotron = strcmp(model->type, "nemotron_h") == 0;
    const char *key = nemotron ? "mlp_hidden_act" : "hidden_act";
    const char *name = nemotron ? "relu2" : "silu";
    MOEBIT_PROPAGATE(read_text(checkpoint, key, &name, error));
    for (size_t i = 0; i < sizeof activations / sizeof activations[0]; i++) {
        model->activation = activations[i].activation;
        if (moebit_same_word(name, activations[i].name))
            return MOEBIT_OK;
    }
    return unsupported("%s is \"%.60s\", which is no activation that moebit has", key, name);
}

moebit_status moebit_model_read(const moebit_checkpoint *checkpoint, const char *type,
                                moebit_model *model, moebit_error *error)
{
    const family *f = NULL;
    MOEBIT_PROPAGATE(find_family(checkpoint, type ? type : "", &f, error));
    *model = (moebit_model){.type = f->type, .swiglu_alpha = 1, .swiglu_limit = INFINITY};
    if (f->method == MOEBIT_ROUTING_LLAMA4)
        model->router_weight_on_input = MOEBIT_WEIGHT_ON_INPUT_X;
    MOEBIT_PROPAGATE(read_routing(checkpoint, f, &model->route, error));
    return read_activation(checkpoint, model, error);
}
