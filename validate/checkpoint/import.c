/* The order of an import's steps, and the keys of its case. */
#include "validate/checkpoint/import.h"

#include "common/options/routing_methods.h"
#include "io/c_environment.h"
#include "io/text.h"
#include "moebit/case.h"
#include "validate/case/elements.h"
#include "validate/case/staging.h"

#include <inttypes.h>
#include <math.h>

typedef struct key {
    const char *name;
    const char *enumeration; /* NULL for a number */
    float value;
    bool applies;
} key;

static moebit_status write_keys(const moebit_import *job, moebit_error *error)
{
    const moebit_stored_layer *layer = &job->layer;
    const moebit_model *model = &layer->model;
    const moebit_route_args *route = &job->route;
    const unsigned reads = moebit_method_traits_of(route->method).reads;
    bool oai = model->activation == MOEBIT_ACTIVATION_SWIGLU_OAI;
    const key keys[] = {
        {"format", "format", job->about.format, true},
        {"act_format", "format", job->about.act_format, true},
        {"scale_terms", "scale_terms", job->weights.scale_terms, job->encodes},
        {"per_token_scale", NULL, 1, job->options.per_token_scale},
        {"activation", "activation", model->activation, true},
        {"swiglu_alpha", NULL, model->swiglu_alpha, oai},
        {"swiglu_beta", NULL, model->swiglu_beta, oai},
        {"swiglu_limit", NULL, model->swiglu_limit, isfinite(model->swiglu_limit)},
        {"num_experts", NULL, (float)layer->routed, true},
        {"local_expert_offset", NULL, (float)layer->first_local, layer->first_local > 0},
        {"num_shared_experts", NULL, (float)layer->shared, layer->shared > 0},
        {"router_weight_on_input", "router_weight_on_input", model->router_weight_on_input,
         model->router_weight_on_input != MOEBIT_WEIGHT_ON_INPUT_NONE},
        {"routing_method", "routing_method", route->method, true},
        {"top_k", NULL, (float)route->top_k, true},
        {"logits_dtype", "precision", route->logits_dtype, true},
        {"n_group", NULL, (float)route->n_group, reads & MOEBIT_METHOD_GROUPS},
        {"topk_group", NULL, (float)route->topk_group, reads & MOEBIT_METHOD_GROUPS},
        {"routed_scaling_factor", NULL, route->routed_scaling_factor, reads & MOEBIT_METHOD_FACTOR},
        {"scoring", "scoring", route->scoring, reads & MOEBIT_METHOD_SCORING},
        {"renormalize", NULL, route->renormalize, reads & MOEBIT_METHOD_RENORMALIZE},
    };
    for (const key *k = keys; k < keys + sizeof keys / sizeof *keys; k++) {
        char number[MOEBIT_FLOAT_TEXT_SIZE];
        if (k->applies)
            MOEBIT_PROPAGATE(moebit_file_set(job->file, k->name,
                                             k->enumeration
                                                 ? moebit_choice_name(k->enumeration, (int)k->value)
                                                 : moebit_float_text(k->value, number),
                                             error));
    }
    return MOEBIT_OK;
}

/* A run on no tokens finds what is wrong with the routing values before the long work starts. */
static moebit_status check_routing(const moebit_import *job, moebit_error *error)
{
    moebit_route_args route = job->route;
    int64_t slots = (int64_t)route.top_k + job->layer.shared;
    route.num_shared_experts = job->layer.shared;
    route.x = moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, 0, job->about.hidden_size);
    route.topk_ids = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, 0, slots);
    route.topk_weights = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, 0, slots);
    return moebit_context_status(job->context, moebit_route(job->context, &route), error);
}

static moebit_status check_tokens(const moebit_import *job, moebit_error *error)
{
    const moebit_tensor *tokens = &job->options.calibration;
    if (!job->about.needs_calibration)
        return MOEBIT_OK;
    if (!moebit_present(tokens) || tokens->rank < 1 || tokens->rank > MOEBIT_MAX_AXES ||
        moebit_tensor_rows(tokens) < 1)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "the checkpoint has no scales for %s activations, and there is no "
                                "token to calibrate on",
                                moebit_choice_name("format", (int)job->about.act_format));
    if (!moebit_is_float(tokens->dtype) || moebit_tensor_cols(tokens) != job->about.hidden_size)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "the calibration tokens must be floats in rows of %" PRId64,
                                job->about.hidden_size);
    return MOEBIT_OK;
}

static void describe_weights(moebit_import *job)
{
    moebit_weights_args *weights = &job->weights;
    const moebit_model *model = &job->layer.model;
    moebit_weights_defaults(weights, sizeof *weights);
    weights->format = job->about.format;
    weights->act_format = job->about.act_format;
    weights->scale_terms =
        job->encodes ? MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS : MOEBIT_SCALE_TERMS_CHECKPOINT;
    weights->num_shared_experts = job->layer.shared;
    weights->activation = model->activation;
    weights->swiglu_alpha.value = model->swiglu_alpha;
    weights->swiglu_beta.value = model->swiglu_beta;
    weights->swiglu_limit.value = model->swiglu_limit;
}

static moebit_status make_case(moebit_import *job, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_expect_host(job->context, error));
    MOEBIT_PROPAGATE(check_tokens(job, error));
    MOEBIT_PROPAGATE(moebit_case_create("moe", NULL, &job->file, error));
    MOEBIT_PROPAGATE(moebit_import_router(job, error));
    MOEBIT_PROPAGATE(check_routing(job, error));
    describe_weights(job);
    MOEBIT_PROPAGATE(write_keys(job, error));
    if (job->copies_input_scales)
        MOEBIT_PROPAGATE(moebit_import_input_scales(job, error));
    MOEBIT_PROPAGATE(moebit_import_experts(job, error));
    return job->about.needs_calibration ? moebit_import_calibrate(job, error) : MOEBIT_OK;
}

moebit_status moebit_checkpoint_import(moebit_context *context, moebit_checkpoint *checkpoint,
                                       const moebit_checkpoint_options *options, moebit_file **file,
                                       moebit_error *error)
{
    moebit_c_environment saved = moebit_c_environment_enter();
    moebit_import job;
    moebit_status status = moebit_import_plan(checkpoint, options, &job, error);
    job.context = context;
    if (status == MOEBIT_OK)
        status = make_case(&job, error);
    moebit_layer_free(&job.layer);
    if (status != MOEBIT_OK)
        moebit_file_close(job.file);
    *file = status == MOEBIT_OK ? job.file : NULL;
    moebit_c_environment_leave(&saved);
    return status;
}
