/* What each operation does not read: the core's rules, and those that only a case can break. */
#include "validate/ops/unread.h"

#include "common/options/overrides.h"
#include "validate/ops/moe/moe.h"

bool moebit_is_four_over_six(int recipe)
{
    return moebit_nvfp4_is_4over6((moebit_recipe)recipe);
}

static void *member_of(const moebit_settings *settings, const moebit_field *field)
{
    return (char *)settings->arguments + field->offset;
}

static size_t bytes_of(const moebit_field *field)
{
    return field->type == MOEBIT_FIELD_INPUT  ? sizeof(moebit_tensor)
           : field->type == MOEBIT_FIELD_FLAG ? sizeof(bool)
                                              : sizeof(int32_t);
}

/* Given routes hold their final weights, so none of the router's arguments is read. */
static void unread_beside_routes(const moebit_layer_arguments *layer, moebit_unread *found)
{
    const char *why = "beside routes that are given, whose weights are final; leave it out";
    moebit_route_args plain;
    moebit_route_defaults(&plain, sizeof plain);
    plain.top_k = layer->route.top_k;
    plain.num_shared_experts = layer->route.num_shared_experts;
    if (layer->call.apply_routed_scale_to_output)
        plain.routed_scaling_factor = layer->route.routed_scaling_factor;
    for (const moebit_field *field = moebit_router_fields; field->name; field++) {
        const char *member = (const char *)&layer->route + field->offset;
        if (field->type == MOEBIT_FIELD_INPUT)
            moebit_unread_tensor(found, (const moebit_tensor *)member, field->name, why);
        else if (moebit_is_key(field))
            moebit_unread_key(found,
                              memcmp(member, (char *)&plain + field->offset, bytes_of(field)) != 0,
                              field->name, why);
    }
}

moebit_stage moebit_first_stage(const moebit_file *file, const moebit_moe_args *call)
{
    const bool quantized = moebit_present(&call->x_scale) ||
                           (moebit_present(&call->x) && !moebit_is_float(call->x.dtype));
    return quantized && !moebit_file_get(file, "first_stage") ? MOEBIT_STAGE_GEMM1
                                                              : call->first_stage;
}

static void unread_by_stages(const moebit_file *file, const moebit_moe_args *call,
                             moebit_unread *found)
{
    const moebit_stage first = moebit_first_stage(file, call);
    const struct {
        const char *name;
        const moebit_tensor *tensor;
        moebit_stage reader;
    } inputs[] = {
        {"x_scale", &call->x_scale, MOEBIT_STAGE_GEMM1},
        {"x_token_scale", &call->x_token_scale, MOEBIT_STAGE_GEMM1},
        {"gemm1", &call->gemm1, MOEBIT_STAGE_ACTIVATION},
        {"activation", &call->activation, MOEBIT_STAGE_REQUANTIZE},
        {"h", &call->h, MOEBIT_STAGE_GEMM2},
        {"h_scale", &call->h_scale, MOEBIT_STAGE_GEMM2},
        {"h_token_scale", &call->h_token_scale, MOEBIT_STAGE_GEMM2},
        {"gemm2", &call->gemm2, MOEBIT_STAGE_FINALIZE},
    };
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) {
        if (first == inputs[i].reader || !moebit_present(inputs[i].tensor))
            continue;
        char why[128];
        snprintf(why, sizeof why, "unless first_stage is %s; a result is named out.%s",
                 moebit_choice_name("stage", (int)inputs[i].reader), inputs[i].name);
        moebit_unread_tensor(found, inputs[i].tensor, inputs[i].name, why);
    }
}

static moebit_combine combine_in_force(const moebit_settings *settings)
{
    return (moebit_combine)moebit_numerics_in_force(&settings->numerics, "combine");
}

/* The shared expert's or the projections' weights as the layer will take them. */
static moebit_weights_args part_in_force(const moebit_file *file,
                                         const moebit_layer_arguments *layer, bool shared)
{
    moebit_weights_args part = shared ? layer->shared : layer->latent;
    moebit_inherit_keys(file, shared ? moebit_shared_fields : moebit_latent_fields, &layer->weights,
                        &part);
    return part;
}

static void unread_by_parts(const moebit_file *file, const moebit_layer_arguments *layer,
                            moebit_unread *found)
{
    static const char *const names[][2] = {{"latent_w13_input_scale", "latent_w2_input_scale"},
                                           {"shared_w13_input_scale", "shared_w2_input_scale"}};
    const char *why = "since the activations of these weights have no static scale; leave it out";
    for (int shared = 0; shared < 2; shared++) {
        const moebit_weights_args part = part_in_force(file, layer, shared);
        if (moebit_has_input_scales(part.act_format, part.per_token_scale))
            continue;
        moebit_unread_tensor(found, &part.w13_input_scale, names[shared][0], why);
        moebit_unread_tensor(found, &part.w2_input_scale, names[shared][1], why);
    }
}

static bool has_given_routes(const moebit_layer_arguments *layer)
{
    return (moebit_present(&layer->call.topk_ids) || moebit_present(&layer->call.topk_packed)) &&
           !moebit_layer_routes(layer);
}

static void unread_by_layer(const moebit_file *file, const moebit_settings *settings,
                            moebit_unread *found)
{
    const moebit_layer_arguments *layer = settings->arguments;
    const moebit_moe_args *call = &layer->call;
    moebit_weights_args weights = layer->weights;
    if (weights.layout == MOEBIT_WEIGHT_LAYOUT_GATE_UP)
        weights.layout = layer->w13_layout;
    moebit_prefer_per_expert(&weights);
    moebit_unread_by_weights(&weights, found);
    unread_by_parts(file, layer, found);
    moebit_unread_key(found,
                      layer->scale_layout != MOEBIT_SCALE_LAYOUT_LINEAR &&
                          moebit_format_describe(weights.format)->block == 0,
                      "scale_layout", "on weights without block scales");
    if (has_given_routes(layer))
        unread_beside_routes(layer, found);
    else
        moebit_unread_by_router(&layer->route, call->apply_routed_scale_to_output, found);
    if (!moebit_present(&layer->route.gate_weight))
        moebit_unread_tensor(found, &layer->route.x, "gate_input", "without gate_weight");
    unread_by_stages(file, call, found);
    moebit_unread_by_finalizer(&layer->finalize, combine_in_force(settings), found);
}

/* The struct cannot tell a default from a statement, but a file can. */
static void contradicted_by_router(const moebit_file *file, const moebit_route_args *route,
                                   moebit_unread *found)
{
    const moebit_method_traits traits = moebit_method_traits_of(route->method);
    const bool unnormalized = traits.weight_rule == MOEBIT_WEIGHT_SCORE ||
                              traits.weight_rule == MOEBIT_WEIGHT_SIGMOID ||
                              traits.weight_rule == MOEBIT_WEIGHT_SCALED;
    const bool sigmoid = traits.score == MOEBIT_SCORE_SIGMOID ||
                         traits.score == MOEBIT_SCORE_LATE_SIGMOID ||
                         traits.weight_rule == MOEBIT_WEIGHT_SIGMOID;
    const moebit_optional_argument rows[] = {
        {"renormalize", MOEBIT_METHOD_RENORMALIZE,
         unnormalized && moebit_file_get(file, "renormalize"), NULL},
        {"scoring", MOEBIT_METHOD_SCORING, sigmoid && moebit_file_get(file, "scoring"), NULL},
        {0},
    };
    moebit_unread_by_choice(found, "routing_method", (int)route->method, moebit_method_value_reads,
                            rows);
}

/* A separate shared expert inherits the key, and so reads it. */
static void overridden_by_tensor(const moebit_file *file, const moebit_settings *settings,
                                 moebit_unread *found)
{
    if (moebit_file_find(file, "shared_w13"))
        return;
    for (int i = 0; i < settings->fields.count; i++) {
        const moebit_field *field = &settings->fields.at[i];
        moebit_unread_key(found,
                          field->type == MOEBIT_FIELD_REAL && moebit_file_get(file, field->name) &&
                              moebit_file_find(file, field->name) &&
                              moebit_find_tensor(&settings->fields, field->name),
                          field->name, "as a key beside the tensor of that name; give one of them");
    }
}

static moebit_expert_traits traits_of(moebit_weights_args weights, bool present)
{
    return (moebit_expert_traits){present ? weights.format : MOEBIT_FORMAT_NONE,
                                  weights.act_format,
                                  weights.activation,
                                  moebit_has_token_scales(&weights),
                                  moebit_present(&weights.w13_bias),
                                  moebit_present(&weights.w2_bias)};
}

static moebit_option_mask options_of_layer(const moebit_file *file, const moebit_numerics *numerics,
                                           const moebit_layer_arguments *layer)
{
    moebit_weights_args latent = part_in_force(file, layer, false);
    latent.activation = MOEBIT_ACTIVATION_IDENTITY;
    const moebit_layer_traits traits = {
        &layer->call,
        has_given_routes(layer) ? NULL : &layer->route,
        &layer->finalize,
        traits_of(layer->weights, true),
        traits_of(part_in_force(file, layer, true), moebit_present(&layer->shared.w13)),
        traits_of(latent, moebit_present(&latent.w13)),
        layer->route.num_shared_experts > 0};
    return moebit_options_of_layer(numerics, &traits);
}

static moebit_option_mask options_read(const moebit_file *file, const moebit_settings *settings)
{
    const moebit_operation *operation = settings->operation;
    const void *args = settings->arguments;
    moebit_numerics numerics = settings->numerics;
    moebit_complete_numerics(&numerics);
    if (operation == &moebit_moe_operation)
        return options_of_layer(file, &numerics, args);
    if (operation == &moebit_route_operation)
        return moebit_options_of_router(&numerics, args);
    if (operation == &moebit_finalize_operation)
        return moebit_options_of_finalizer(&numerics, args);
    if (operation == &moebit_quantize_operation)
        return moebit_options_of_quantizer(&numerics, ((const moebit_quantize_args *)args)->format);
    if (operation == &moebit_norm_operation)
        return moebit_options_of_norm(true) |
               moebit_options_of_quantizer(&numerics, ((const moebit_norm_args *)args)->format);
    if (operation == &moebit_dot_operation)
        return moebit_options_of_dot(&numerics, ((const moebit_dot_args *)args)->a_format,
                                     ((const moebit_dot_args *)args)->b_format);
    return 0;
}

static void unread_numerics(const moebit_file *file, const moebit_settings *settings,
                            moebit_unread *found)
{
    moebit_unread_override(&settings->numerics, options_read(file, settings), found);
}

/* The arguments of route and finalize begin with the core's struct. */
static void find_unread(const moebit_file *file, const moebit_settings *settings,
                        moebit_unread *found)
{
    const moebit_operation *operation = settings->operation;
    const moebit_route_args *route = NULL;
    if (operation == &moebit_moe_operation) {
        unread_by_layer(file, settings, found);
        route = &((const moebit_layer_arguments *)settings->arguments)->route;
    } else if (operation == &moebit_route_operation) {
        route = settings->arguments;
        moebit_unread_by_router(route, false, found);
        if (moebit_present(&route->logits) && !moebit_present(&route->gate_weight))
            moebit_unread_tensor(found, &route->x, "x", "without gate_weight");
    } else if (operation == &moebit_quantize_operation) {
        moebit_unread_by_quantizer(settings->arguments, found);
    } else if (operation == &moebit_norm_operation) {
        moebit_unread_by_norm(settings->arguments, found);
    } else if (operation == &moebit_finalize_operation) {
        moebit_unread_by_finalizer(settings->arguments, combine_in_force(settings), found);
    }
    /* The rest is not for the core to refuse, so a run of the judge's own may keep it. */
    if (!settings->as_stated)
        return;
    if (route)
        contradicted_by_router(file, route, found);
    overridden_by_tensor(file, settings, found);
    unread_numerics(file, settings, found);
}

bool moebit_take_unread(const moebit_file *file, moebit_settings *settings, moebit_unread *found)
{
    *found = (moebit_unread){0};
    find_unread(file, settings, found);
    if (!found->name)
        return false;
    const moebit_field *field = found->tensor ? moebit_find_tensor(&settings->fields, found->name)
                                              : moebit_find_key(&settings->fields, found->name);
    if (!field)
        return moebit_numerics_set(&settings->numerics, found->name, 0) == MOEBIT_OK;
    memcpy(member_of(settings, field), (char *)settings->defaults + field->offset, bytes_of(field));
    return true;
}

void moebit_drop_unread(moebit_runner *runner)
{
    moebit_unread found;
    while (moebit_take_unread(runner->file, &runner->settings, &found))
        continue;
}
