/* From a family's fields and config.json to a layer's names, sizes, routing and activation. */
#include "io/checkpoint/model.h"

#include "common/options/activations.h"
#include "common/options/routing_methods.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)
#define unsupported(...) moebit_error_set(error, MOEBIT_UNSUPPORTED, __VA_ARGS__)

typedef struct settings {
    moebit_model model;
    const char *activation, *shared_activation;
    bool gated, clamps_after;
} settings;

typedef enum field_kind {
    NAME, /* of modules; config.json has no say in it */
    TEXT,
    CHOICE, /* of the enumeration that has the field's name */
    PRECISION,
    FLAG,
    COUNT, /* at least 1 */
    SIZE,  /* a moebit_size; null says no more than absence, or for a count that there is none */
    POSITIVE,
    NUMBER, /* at least 0 */
    LIMIT,  /* positive; where the family's default is null, 0 means none too */
} field_kind;

typedef struct field {
    const char *name;
    field_kind kind;
    size_t offset;
} field;

#define AT(member) offsetof(settings, model.member)
#define VECTOR_FIELD(id, name, ...) {#name, NAME, AT(names.vectors[MOEBIT_VECTOR_##id])},

static const field fields[] = {
    {"block", NAME, AT(names.block)},
    {"router", NAME, AT(names.router)},
    {"other_models", NAME, AT(names.other_models)},
    {"gate", NAME, AT(names.routed.gate)},
    {"up", NAME, AT(names.routed.up)},
    {"gate_up", NAME, AT(names.routed.gate_up)},
    {"down", NAME, AT(names.routed.down)},
    {"shared", NAME, AT(names.shared_owner)},
    {"shared_gate", NAME, AT(names.shared.gate)},
    {"shared_up", NAME, AT(names.shared.up)},
    {"shared_gate_up", NAME, AT(names.shared.gate_up)},
    {"shared_down", NAME, AT(names.shared.down)},
    {"shared_router", NAME, AT(names.shared_router)},
    {"latent_in", NAME, AT(names.latent_in)},
    {"latent_out", NAME, AT(names.latent_out)},
    {"hash_table", NAME, AT(names.hash_table)},
    {"interleaved", NAME, AT(names.interleaved)},
    {"transposed", NAME, AT(names.transposed)},
    {"ignored", NAME, AT(names.ignored)},
    MOEBIT_VECTORS(VECTOR_FIELD) /* the optional tensors */
    {"hidden_size", SIZE, AT(hidden)},
    {"intermediate_size", SIZE, AT(intermediate)},
    {"num_experts", SIZE, AT(experts)},
    {"num_shared_experts", SIZE, AT(shared_experts)},
    {"shared_size", SIZE, AT(shared_size)},
    {"latent_size", SIZE, AT(latent)},
    {"hash_layers", SIZE, AT(hash_layers)},
    {"router_bias", FLAG, AT(router_bias)},
    {"expert_bias", FLAG, AT(expert_bias)},
    {"shared_bias", FLAG, AT(shared_bias)},
    {"latent_bias", FLAG, AT(latent_bias)},
    {"routing_method", CHOICE, AT(route.method)},
    {"scoring", CHOICE, AT(route.scoring)},
    {"logits_dtype", PRECISION, AT(route.logits_dtype)},
    {"top_k", COUNT, AT(route.top_k)},
    {"renormalize", FLAG, AT(route.renormalize)},
    {"n_group", COUNT, AT(route.n_group)},
    {"topk_group", COUNT, AT(route.topk_group)},
    {"group_keys", COUNT, AT(route.group_keys)},
    {"routed_scaling_factor", POSITIVE, AT(route.routed_scaling_factor)},
    {"logit_scale", POSITIVE, AT(route.logit_scale)},
    {"logit_softcap", NUMBER, AT(route.logit_softcap)},
    {"gate_norm_eps", NUMBER, AT(route.gate_norm_eps)},
    {"divides_logits_by_root", FLAG, AT(divides_logits_by_root)},
    {"router_weight_on_input", CHOICE, AT(router_weight_on_input)},
    {"apply_routed_scale_to_output", FLAG, AT(apply_routed_scale_to_output)},
    {"averages", FLAG, AT(averages)},
    {"activation", TEXT, offsetof(settings, activation)},
    {"shared_activation", TEXT, offsetof(settings, shared_activation)},
    {"gated", FLAG, offsetof(settings, gated)},
    {"clamps_after", FLAG, offsetof(settings, clamps_after)},
    {"swiglu_alpha", POSITIVE, AT(activation.swiglu_alpha)},
    {"swiglu_beta", NUMBER, AT(activation.swiglu_beta)},
    {"swiglu_limit", LIMIT, AT(activation.swiglu_limit)},
    {"shared_swiglu_limit", LIMIT, AT(shared_activation.swiglu_limit)},
    {"situ_beta", POSITIVE, AT(activation.situ_beta)},
    {"situ_linear_beta", POSITIVE, AT(activation.situ_linear_beta)},
    {"eps", NUMBER, AT(eps)},
    {"latent_norm_eps", NUMBER, AT(latent_norm_eps)},
    {"gain_center", NUMBER, AT(gain_center)},
    {"weight_before_norm", FLAG, AT(weight_before_norm)},
};
#define FIELDS_END (fields + sizeof fields / sizeof *fields)

/* The names in transformers, and ours with a gate and without. Other names are taken as ours. */
static const char *const activations[][3] = {
    {"silu", "silu", "silu_no_mul"},
    {"swish", "silu", "silu_no_mul"},
    {"gelu", "gelu", "gelu_no_mul"},
    {"gelu_new", "gelu_tanh", "gelu_tanh_no_mul"},
    {"gelu_pytorch_tanh", "gelu_tanh", "gelu_tanh_no_mul"},
};

/* A field's value, and for messages where it comes from. */
typedef struct found {
    const json_t *value, *fallback;
    char key[MOEBIT_WORD_SIZE]; /* in config.json; empty for the family's own value */
    char source[3 * MOEBIT_WORD_SIZE];
} found;

/* A field is a value, or a pair of keys of config.json and the value for when it has none. A key
 * may have a list, with a value for each layer. */
static moebit_status look_up(const moebit_family *family, const moebit_config *config,
                             const field *f, found *at, moebit_error *error)
{
    const json_t *rule = moebit_family_get(family, f->name);
    *at = (found){.value = rule, .fallback = rule};
    snprintf(at->source, sizeof at->source, "the family %.60s: %s", family->type, f->name);
    if (!json_is_array(rule) || !config || f->kind == NAME)
        return MOEBIT_OK;
    const char *keys = json_string_value(json_array_get(rule, 0));
    if (!keys || json_array_size(rule) != 2)
        return invalid("%s is not a value, or a pair of keys and a default", at->source);
    at->value = at->fallback = json_array_get(rule, 1);
    for (char key[MOEBIT_WORD_SIZE]; moebit_next_alternative(&keys, key);) {
        const json_t *stated = moebit_config_get(config, key);
        if (json_array_size(stated) > 0 &&
            !(stated = json_array_get(stated, (size_t)config->layer)))
            return invalid("config.json: the list %s ends before this layer", key);
        if (!stated || (*at->key && json_is_null(stated)))
            continue;
        if (*at->key && !json_is_null(at->value) && !json_equal(stated, at->value))
            return invalid("config.json: %s and %s differ", at->key, key);
        at->value = stated;
        memcpy(at->key, key, sizeof key);
        snprintf(at->source, sizeof at->source, "config.json: %s", key);
    }
    return MOEBIT_OK;
}

static moebit_status store_number(const field *f, const found *at, void *place, moebit_error *error)
{
    double number = json_is_number(at->value) ? json_number_value(at->value) : -1;
    if (f->kind == LIMIT && number == 0 && json_is_null(at->fallback))
        return MOEBIT_OK;
    bool whole = f->kind == COUNT || f->kind == SIZE, zero = f->kind == SIZE || f->kind == NUMBER;
    if (number < 0 || (number == 0 && !zero) ||
        (whole ? number > INT32_MAX || number != floor(number)
               : number > FLT_MAX && f->kind != LIMIT))
        return invalid("%s is not a %s %snumber", at->source, zero ? "non-negative" : "positive",
                       whole ? "whole " : "");
    if (whole)
        *(int32_t *)place = (int32_t)number;
    else
        *(float *)place = number > FLT_MAX ? INFINITY : (float)number;
    return MOEBIT_OK;
}

/* A default stands in for an absent key only: transformers reads a null as false, or fails. */
static moebit_status store(const field *f, const found *at, void *place, moebit_error *error)
{
    const char *text = json_string_value(at->value);
    if (f->kind == SIZE) {
        *(moebit_size *)place = (moebit_size){.value = -1};
        memcpy(((moebit_size *)place)->key, at->key, sizeof at->key);
    }
    if (!at->value || (json_is_null(at->value) && (json_is_null(at->fallback) || f->kind == SIZE)))
        return MOEBIT_OK;
    switch (f->kind) {
    case NAME:
    case TEXT:
        *(const char **)place = text;
        return text ? MOEBIT_OK : invalid("%s is not a string", at->source);
    case CHOICE:
    case PRECISION:
        if (!text)
            return invalid("%s is not a string", at->source);
        *(int *)place = moebit_choice_value(f->kind == CHOICE ? f->name : "precision", text);
        return *(int *)place < 0
                   ? unsupported("%s is \"%.60s\", which moebit does not have", at->source, text)
                   : MOEBIT_OK;
    case FLAG:
        *(bool *)place = json_is_true(at->value);
        return json_is_boolean(at->value) ? MOEBIT_OK
                                          : invalid("%s is neither true nor false", at->source);
    case COUNT:
    case SIZE:
    case POSITIVE:
    case NUMBER:
    case LIMIT:
        break;
    }
    return store_number(f, at, place, error);
}

/* Without a configuration, only the names. */
static moebit_status read_fields(const moebit_family *family, const moebit_config *config,
                                 settings *s, moebit_error *error)
{
    for (const field *f = fields; f < FIELDS_END; f++) {
        if (!config && f->kind != NAME)
            continue;
        found at;
        MOEBIT_PROPAGATE(look_up(family, config, f, &at, error));
        MOEBIT_PROPAGATE(store(f, &at, (char *)s + f->offset, error));
    }
    return MOEBIT_OK;
}

static moebit_status expect_known_fields(const moebit_family *family, moebit_error *error)
{
    for (int i = 0; i < family->count; i++) {
        json_t *row = family->rows[i];
        for (void *at = json_object_iter(row); at; at = json_object_iter_next(row, at)) {
            const char *name = json_object_iter_key(at);
            bool known = moebit_is_alternative("like|lacks|settings", name);
            for (const field *f = fields; f < FIELDS_END; f++)
                known |= strcmp(name, f->name) == 0;
            if (!known)
                return invalid("the family %.60s: there is no field %.60s", family->type, name);
        }
    }
    return MOEBIT_OK;
}

moebit_status moebit_model_names(const moebit_family *family, moebit_block_names *names,
                                 moebit_error *error)
{
    settings s = {0};
    MOEBIT_PROPAGATE(expect_known_fields(family, error));
    MOEBIT_PROPAGATE(read_fields(family, NULL, &s, error));
    *names = s.model.names;
    return MOEBIT_OK;
}

/* Most methods always normalise, and have a fellow that never does. */
static void settle_method(moebit_route_args *route)
{
    static const moebit_routing_method unnormalized[][2] = {
        {MOEBIT_ROUTING_RENORMALIZE_NAIVE, MOEBIT_ROUTING_DEFAULT},
        {MOEBIT_ROUTING_RENORMALIZE, MOEBIT_ROUTING_DEFAULT},
        {MOEBIT_ROUTING_DEEPSEEK_V3, MOEBIT_ROUTING_GROUPED_TOPK},
        {MOEBIT_ROUTING_MINIMAX2, MOEBIT_ROUTING_GROUPED_TOPK},
        {MOEBIT_ROUTING_LOGIT_BIAS_SIGMOID_RENORM, MOEBIT_ROUTING_LOGIT_BIAS_SIGMOID},
    };
    if (route->method == MOEBIT_ROUTING_LLAMA4 && route->top_k > 1)
        route->method = MOEBIT_ROUTING_TOPK_SIGMOID;
    for (size_t i = 0; i < sizeof unnormalized / sizeof *unnormalized; i++) {
        if (route->renormalize || route->method != unnormalized[i][0])
            continue;
        route->method = unnormalized[i][1];
        if (route->method == MOEBIT_ROUTING_GROUPED_TOPK)
            route->scoring = MOEBIT_SCORING_SIGMOID;
        else
            route->renormalize = true; /* the default, since these methods do not read it */
    }
}

static moebit_status settle_routing(const moebit_family *family, moebit_model *model,
                                    moebit_error *error)
{
    moebit_route_args *route = &model->route;
    if (!json_is_string(moebit_family_get(family, "routing_method")))
        return invalid("the family %.60s has no routing_method", family->type);
    const char *keys = json_string_value(json_array_get(moebit_family_get(family, "top_k"), 0));
    if (route->top_k == 0)
        return invalid("config.json: there is no %.100s", keys ? keys : "top_k");
    settle_method(route);
    route->group_keys = route->n_group > 1 ? route->group_keys : 0;
    const struct {
        const char *name;
        bool used;
        unsigned argument;
    } uses[] = {
        {"n_group", route->n_group > 1, MOEBIT_METHOD_GROUPS},
        {"routing_bias", model->names.vectors[MOEBIT_VECTOR_ROUTING_BIAS], MOEBIT_METHOD_BIAS},
        {"routed_scaling_factor", route->routed_scaling_factor != 1, MOEBIT_METHOD_FACTOR},
        {"scoring", route->scoring != MOEBIT_SCORING_SOFTMAX, MOEBIT_METHOD_SCORING},
        {"group_keys", route->group_keys != 0, MOEBIT_METHOD_SCORING},
    };
    for (size_t i = 0; i < sizeof uses / sizeof *uses; i++)
        if (uses[i].used && !moebit_method_reads(route->method, uses[i].argument))
            return unsupported("the family %.60s: the routing method %s has no %s", family->type,
                               moebit_choice_name("routing_method", (int)route->method),
                               uses[i].name);
    return MOEBIT_OK;
}

static moebit_status settle_activation(const settings *s, const char *name,
                                       moebit_nonlinearity *activation, moebit_error *error)
{
    const char *ours = name ? name : "";
    for (size_t i = 0; i < sizeof activations / sizeof *activations; i++)
        if (name && moebit_same_word(name, activations[i][0]))
            ours = activations[i][s->gated ? 1 : 2];
    int kind = moebit_choice_value("activation", ours);
    if (kind < 0 || moebit_is_gated((moebit_activation)kind) != s->gated)
        return unsupported("config.json: hidden_act is \"%.60s\", which moebit does not have %s",
                           name ? name : "", s->gated ? "with a gate" : "without a gate");
    bool limited = isfinite(activation->swiglu_limit);
    activation->kind = kind == MOEBIT_ACTIVATION_SILU && limited && s->clamps_after
                           ? MOEBIT_ACTIVATION_SWIGLU_STEP
                           : (moebit_activation)kind;
    if (limited && !moebit_activation_has(activation->kind, MOEBIT_READS_LIMIT))
        return unsupported("config.json: hidden_act is \"%.60s\", which moebit does not have with "
                           "a swiglu_limit",
                           name);
    if ((activation->swiglu_alpha != 1 || activation->swiglu_beta != 0) &&
        !moebit_activation_has(activation->kind, MOEBIT_READS_ALPHA_BETA))
        return unsupported("the activation %.60s has no swiglu_alpha or swiglu_beta", name);
    if ((activation->situ_beta > 0) != moebit_activation_has(activation->kind, MOEBIT_READS_CAPS))
        return invalid("config.json: the activation is %.60s, but there is %s situ_beta", name,
                       activation->situ_beta > 0 ? "a" : "no");
    return MOEBIT_OK;
}

moebit_status moebit_model_read(moebit_family *family, const moebit_config *config,
                                moebit_model *model, moebit_error *error)
{
    const moebit_nonlinearity plain = {.swiglu_alpha = 1, .swiglu_limit = INFINITY};
    settings s = {.model = {.type = family->type,
                            .activation = plain,
                            .shared_activation = plain,
                            .eps = 1e-6f,
                            .latent_norm_eps = 1e-6f},
                  .gated = true};
    moebit_route_defaults(&s.model.route, sizeof s.model.route);
    MOEBIT_PROPAGATE(moebit_family_settle(family, config, error));
    MOEBIT_PROPAGATE(expect_known_fields(family, error));
    MOEBIT_PROPAGATE(read_fields(family, config, &s, error));
    *model = s.model;
    MOEBIT_PROPAGATE(settle_routing(family, model, error));
    model->shared_activation = model->activation;
    if (moebit_family_get(family, "shared_swiglu_limit"))
        model->shared_activation.swiglu_limit = s.model.shared_activation.swiglu_limit;
    MOEBIT_PROPAGATE(settle_activation(&s, s.activation, &model->activation, error));
    return settle_activation(&s, s.shared_activation ? s.shared_activation : s.activation,
                             &model->shared_activation, error);
}
