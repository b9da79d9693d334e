/* The order of an import's steps. */
#include "validate/checkpoint/import.h"

#include "io/c_environment.h"
#include "moebit/case.h"
#include "validate/case/elements.h"
#include "validate/case/staging.h"

#include <inttypes.h>

/* A run on no tokens finds what is wrong with the routing values before the long work starts. */
static moebit_status check_routing(const moebit_layer_import *all, moebit_error *error)
{
    const moebit_import *job = &all->routed;
    moebit_route_args route = all->route;
    int64_t slots = (int64_t)route.top_k + job->layer.shared;
    route.num_shared_experts = job->layer.shared;
    route.x = moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, 0, all->about.hidden_size);
    if (job->layer.hash_table)
        route.token_ids = moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, 0);
    route.topk_ids = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, 0, slots);
    route.topk_weights = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, 0, slots);
    return moebit_context_status(job->context, moebit_route(job->context, &route), error);
}

static moebit_status check_tokens(const moebit_layer_import *all, moebit_error *error)
{
    const moebit_import *job = all->routed.needs_calibration ? &all->routed : &all->shared;
    const moebit_tensor *tokens = &job->options.calibration;
    if (!job->needs_calibration)
        return MOEBIT_OK;
    if (!moebit_present(tokens) || tokens->rank < 1 || tokens->rank > MOEBIT_MAX_AXES ||
        moebit_tensor_rows(tokens) < 1)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "the checkpoint has no scales for %s activations, and there is no "
                                "token to calibrate on",
                                moebit_choice_name("format", (int)job->input.format));
    if (!moebit_is_float(tokens->dtype) || moebit_tensor_cols(tokens) != all->about.hidden_size)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "the calibration tokens must be floats in rows of %" PRId64,
                                all->about.hidden_size);
    return MOEBIT_OK;
}

static moebit_status add_set(const moebit_layer_import *all, moebit_import *job,
                             moebit_error *error)
{
    if (!job->format)
        return MOEBIT_OK;
    job->context = all->routed.context;
    job->file = all->routed.file;
    if (job->copies_input_scales)
        MOEBIT_PROPAGATE(moebit_import_input_scales(job, error));
    MOEBIT_PROPAGATE(moebit_import_experts(job, error));
    return job->needs_calibration ? moebit_import_calibrate(all, job, error) : MOEBIT_OK;
}

/* The case's routed_scale halves the routed sum, and this the shared expert. */
static moebit_status halve_shared(moebit_import *job, moebit_error *error)
{
    moebit_tensor *scale = &job->weights.w2_global_scale;
    if (!moebit_present(scale)) {
        *scale = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, 1);
        MOEBIT_PROPAGATE(moebit_import_add(job, "w2", "_global_scale", scale, error));
        *(float *)scale->data = 1;
    }
    *(float *)scale->data *= job->encodes ? 2 : 0.5f;
    return MOEBIT_OK;
}

static moebit_status make_case(moebit_layer_import *all, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_expect_host(all->routed.context, error));
    MOEBIT_PROPAGATE(check_tokens(all, error));
    MOEBIT_PROPAGATE(moebit_case_create("moe", NULL, &all->routed.file, error));
    MOEBIT_PROPAGATE(moebit_import_router(all, error));
    MOEBIT_PROPAGATE(check_routing(all, error));
    MOEBIT_PROPAGATE(moebit_import_keys(all, error));
    MOEBIT_PROPAGATE(add_set(all, &all->latent, error));
    MOEBIT_PROPAGATE(add_set(all, &all->shared, error));
    if (all->shared.format && all->routed.layer.model.averages)
        MOEBIT_PROPAGATE(halve_shared(&all->shared, error));
    return add_set(all, &all->routed, error);
}

moebit_status moebit_checkpoint_import(moebit_context *context, moebit_checkpoint *checkpoint,
                                       const moebit_checkpoint_options *options, moebit_file **file,
                                       moebit_error *error)
{
    moebit_c_environment saved = moebit_c_environment_enter();
    moebit_layer_import all;
    moebit_status status = moebit_import_plan(checkpoint, options, &all, error);
    all.routed.context = context;
    if (status == MOEBIT_OK)
        status = make_case(&all, error);
    moebit_layer_free(&all.routed.layer);
    if (status != MOEBIT_OK)
        moebit_file_close(all.routed.file);
    *file = status == MOEBIT_OK ? all.routed.file : NULL;
    moebit_c_environment_leave(&saved);
    return status;
}
