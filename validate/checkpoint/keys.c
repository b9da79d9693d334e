/* The keys of an imported case. Only those are written that the layer reads. */
#include "validate/checkpoint/import.h"

#include "common/options/activations.h"
#include "common/options/routing_methods.h"
#include "io/text.h"

#include <math.h>
#include <stdio.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef struct key {
    const char *name;
    const char *enumeration; /* NULL for a number */
    float value;
    bool applies;
} key;

static moebit_status write_keys(moebit_file *file, const char *prefix, const key *keys,
                                size_t count, moebit_error *error)
{
    for (const key *k = keys; k < keys + count; k++) {
        char name[64], number[MOEBIT_FLOAT_TEXT_SIZE];
        snprintf(name, sizeof name, "%s%s", prefix, k->name);
        if (k->applies)
            MOEBIT_PROPAGATE(moebit_file_set(file, name,
                                             k->enumeration
                                                 ? moebit_choice_name(k->enumeration, (int)k->value)
                                                 : moebit_float_text(k->value, number),
                                             error));
    }
    return MOEBIT_OK;
}

static void describe_weights(moebit_import *job)
{
    moebit_weights_args *weights = &job->weights;
    const moebit_nonlinearity *activation = &job->layer.model.activation;
    moebit_weights_defaults(weights, sizeof *weights);
    weights->format = job->format;
    weights->act_format = job->input.format;
    weights->per_token_scale = job->options.per_token_scale;
    weights->scale_terms =
        job->encodes ? MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS : MOEBIT_SCALE_TERMS_CHECKPOINT;
    weights->num_shared_experts = job->layer.shared;
    weights->activation = activation->kind;
    weights->swiglu_alpha.value = activation->swiglu_alpha;
    weights->swiglu_beta.value = activation->swiglu_beta;
    weights->swiglu_limit.value = activation->swiglu_limit;
    weights->situ_beta.value = activation->situ_beta;
    weights->situ_linear_beta.value = activation->situ_linear_beta;
}

static moebit_status write_routed_keys(const moebit_import *job, moebit_error *error)
{
    const moebit_weights_args *w = &job->weights;
    bool oai = moebit_activation_has(w->activation, MOEBIT_READS_ALPHA_BETA);
    const key keys[] = {
        {"format", "format", w->format, true},
        {"act_format", "format", w->act_format, true},
        {"scale_terms", "scale_terms", w->scale_terms, job->encodes},
        {"per_token_scale", NULL, 1, w->per_token_scale},
        {"activation", "activation", w->activation, true},
        {"swiglu_alpha", NULL, w->swiglu_alpha.value, oai},
        {"swiglu_beta", NULL, w->swiglu_beta.value, oai},
        {"swiglu_limit", NULL, w->swiglu_limit.value, isfinite(w->swiglu_limit.value)},
        {"situ_beta", NULL, w->situ_beta.value, w->situ_beta.value > 0},
        {"situ_linear_beta", NULL, w->situ_linear_beta.value, w->situ_linear_beta.value > 0},
    };
    return write_keys(job->file, "", keys, COUNT(keys), error);
}

/* Another set states only what does not follow from the routed experts' keys, so that a later
 * change of `act_format` reaches it. */
static moebit_status write_other_keys(moebit_import *job, const moebit_import *routed,
                                      bool activates, moebit_error *error)
{
    if (!job->format)
        return MOEBIT_OK;
    describe_weights(job);
    const moebit_weights_args *w = &job->weights, *r = &routed->weights;
    moebit_format follows = r->act_format == MOEBIT_FORMAT_BF16 || r->format == w->format
                                ? r->act_format
                                : moebit_usual_act_format(w->format);
    const key keys[] = {
        {"format", "format", w->format, true},
        {"act_format", "format", w->act_format, w->act_format != follows},
        {"scale_terms", "scale_terms", w->scale_terms, w->scale_terms != r->scale_terms},
        {"per_token_scale", NULL, w->per_token_scale,
         w->per_token_scale != (r->per_token_scale && w->act_format == r->act_format)},
        {"activation", "activation", w->activation, activates && w->activation != r->activation},
        {"swiglu_limit", NULL, w->swiglu_limit.value,
         activates && w->swiglu_limit.value !=
                          (w->activation == r->activation ? r->swiglu_limit.value : INFINITY)},
    };
    return write_keys(routed->file, job->prefix, keys, COUNT(keys), error);
}

static moebit_status write_layer_keys(const moebit_layer_import *all, moebit_error *error)
{
    const moebit_stored_layer *layer = &all->routed.layer;
    const moebit_model *model = &layer->model;
    const moebit_route_args *route = &all->route;
    const unsigned reads = moebit_method_traits_of(route->method).reads;
    const bool grouped = (reads & MOEBIT_METHOD_GROUPS) && !layer->hash_table;
    const bool norms = moebit_layer_norms_rows(layer);
    const moebit_recipe recipe = all->routed.input.recipe;
    const bool powers = all->routed.input.scale_type || all->shared.input.scale_type ||
                        all->latent.input.scale_type;
    const key keys[] = {
        {"recipe", "recipe", recipe, recipe != 0},
        {"scale_type", "scale_type", MOEBIT_SCALE_TYPE_UE8M0, powers},
        {"num_experts", NULL, (float)layer->routed, true},
        {"local_expert_offset", NULL, (float)layer->first_local, layer->first_local > 0},
        {"num_shared_experts", NULL, (float)layer->shared, layer->shared > 0},
        {"router_weight_on_input", "router_weight_on_input", model->router_weight_on_input,
         model->router_weight_on_input != MOEBIT_WEIGHT_ON_INPUT_NONE},
        {"routing_method", "routing_method", route->method, true},
        {"top_k", NULL, (float)route->top_k, true},
        {"logits_dtype", "precision", route->logits_dtype, true},
        {"n_group", NULL, (float)route->n_group, grouped},
        {"topk_group", NULL, (float)route->topk_group, grouped},
        {"group_keys", NULL, (float)route->group_keys, route->group_keys != 0},
        {"routed_scaling_factor", NULL, route->routed_scaling_factor, reads & MOEBIT_METHOD_FACTOR},
        {"scoring", "scoring", route->scoring, reads & MOEBIT_METHOD_SCORING},
        {"renormalize", NULL, route->renormalize, reads & MOEBIT_METHOD_RENORMALIZE},
        {"logit_scale", NULL, route->logit_scale, route->logit_scale != 1},
        {"logit_softcap", NULL, route->logit_softcap, route->logit_softcap > 0},
        {"gate_norm_eps", NULL, route->gate_norm_eps, layer->vectors[MOEBIT_VECTOR_GATE_NORM]},
        {"apply_routed_scale_to_output", NULL, 1, model->apply_routed_scale_to_output},
        {"routed_scale", NULL, 0.5f, model->averages},
        {"finalize_variant", "finalize_variant", MOEBIT_FINALIZE_EXPERT_NORM, norms},
        {"eps", NULL, model->eps, norms},
        {"gain_center", NULL, model->gain_center, norms && model->gain_center != 0},
        {"weight_before_norm", NULL, 1, norms && model->weight_before_norm},
        {"latent_norm_eps", NULL, model->latent_norm_eps,
         layer->vectors[MOEBIT_VECTOR_LATENT_IN_NORM] ||
             layer->vectors[MOEBIT_VECTOR_LATENT_OUT_NORM]},
    };
    return write_keys(all->routed.file, "", keys, COUNT(keys), error);
}

moebit_status moebit_import_keys(moebit_layer_import *all, moebit_error *error)
{
    describe_weights(&all->routed);
    MOEBIT_PROPAGATE(write_routed_keys(&all->routed, error));
    MOEBIT_PROPAGATE(write_other_keys(&all->shared, &all->routed, true, error));
    MOEBIT_PROPAGATE(write_other_keys(&all->latent, &all->routed, false, error));
    return write_layer_keys(all, error);
}
