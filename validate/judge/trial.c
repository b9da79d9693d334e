/* Computing a claim step by step, with a model's changes between the steps. */
#include "validate/judge/trial.h"

#include "validate/job.h"

#include <string.h>

moebit_tensor moebit_edit(moebit_trial *trial, const char *name)
{
    moebit_tensor old = moebit_tensor_named(trial->inquiry, trial->inputs, name);
    moebit_tensor copy = moebit_new_tensor(trial->inquiry, &trial->pool, old);
    if (copy.data && old.data)
        memcpy(copy.data, old.data, moebit_count_bytes(&old));
    moebit_put_tensor(trial->inquiry, trial->inputs, name, copy);
    return copy;
}

static moebit_tensor widen_in(moebit_trial *trial, moebit_file *file, const char *name)
{
    moebit_tensor copy = moebit_widened(trial->inquiry, &trial->pool,
                                        moebit_tensor_named(trial->inquiry, file, name));
    moebit_put_tensor(trial->inquiry, file, name, copy);
    return copy;
}

moebit_tensor moebit_edit_wide(moebit_trial *trial, const char *name)
{
    return widen_in(trial, trial->inputs, name);
}

moebit_tensor moebit_edit_result(moebit_trial *trial, const char *name)
{
    return widen_in(trial, trial->results, name);
}

bool moebit_trial_run(moebit_trial *trial, const moebit_file *inputs, moebit_file *results)
{
    moebit_inquiry *inquiry = trial->inquiry;
    if (!moebit_inquiry_ok(inquiry))
        return false;
    moebit_job_options options = {.used_experts_only = trial->reweighted,
                                  .prepared = trial->reweighted ? NULL : &inquiry->prepared,
                                  .all_outputs = !inquiry->layer};
    moebit_status status =
        moebit_job_run(inquiry->context, inputs, &options, results, inquiry->error);
    if (status != MOEBIT_INVALID && status != MOEBIT_UNSUPPORTED)
        inquiry->status = status;
    return status == MOEBIT_OK;
}

/* The layer's routing is run as a `route` case, or copied if it is given. */
static bool route_layer(moebit_trial *trial)
{
    moebit_inquiry *inquiry = trial->inquiry;
    moebit_file *inputs = trial->inputs;
    if (moebit_file_find(inputs, "topk_ids")) {
        for (const char *const *name = moebit_step_results(MOEBIT_STEP_ROUTE); *name; name++)
            moebit_put_tensor(inquiry, trial->results, *name,
                              moebit_edit_wide(trial, moebit_bare_name(*name)));
        return moebit_inquiry_ok(inquiry);
    }
    moebit_put_key(inquiry, inputs, "op", "route");
    moebit_put_key(inquiry, inputs, MOEBIT_OUT_DTYPE_KEY, NULL);
    moebit_put_key(inquiry, inputs, "index_dtype", NULL);
    moebit_put_key(inquiry, inputs, "num_shared_experts", NULL);
    if (moebit_flag_key(inputs, "apply_routed_scale_to_output", false))
        moebit_put_key(inquiry, inputs, "routed_scaling_factor", NULL);
    if (moebit_file_find(inputs, "logits") || moebit_file_find(inputs, "gate_input"))
        moebit_put_tensor(inquiry, inputs, "x", moebit_tensor_named(inquiry, inputs, "gate_input"));
    if (!moebit_trial_run(trial, inputs, trial->results))
        return false;
    /* Later steps read these, and replace the results of the same name. */
    for (const char *const *name = moebit_step_results(MOEBIT_STEP_ROUTE); *name; name++)
        moebit_edit_result(trial, *name);
    return moebit_inquiry_ok(inquiry);
}

/* Tokens out of focus get no expert, and so cost nothing. */
static void drop_unfocused(moebit_trial *trial)
{
    moebit_tensor ids = moebit_tensor_named(trial->inquiry, trial->results, "out.topk_ids");
    int64_t top_k = moebit_tensor_cols(&ids);
    for (int64_t i = 0; ids.data && i < moebit_count_elements(&ids); i++)
        if (!trial->claim->focus[i / top_k])
            ((int32_t *)ids.data)[i] = -1;
}

/* Ranks cannot stop between the steps, and prepare their weights each time. So models, and the
 * search in a large layer, run on one rank, which differs by the roundings of the partial sums. */
static bool run_on_ranks(moebit_trial *trial)
{
    const moebit_claim *claim = trial->claim;
    moebit_inquiry *inquiry = trial->inquiry;
    if (!inquiry->split || trial->hypothesis.model || claim->focused ||
        trial->step != MOEBIT_STEP_FINALIZE || claim->first > MOEBIT_STEP_GEMM1)
        return false;
    moebit_put_ranks(inquiry, trial->inputs, inquiry->split);
    trial->reweighted = true;
    bool done = moebit_trial_run(trial, trial->inputs, trial->results);
    moebit_put_ranks(inquiry, trial->inputs, NULL);
    trial->reweighted = false;
    return done;
}

static bool changes(const moebit_trial *trial, moebit_step step)
{
    const moebit_fault_model *model = trial->hypothesis.model;
    return model && step >= trial->claim->first && (model->steps & MOEBIT_BIT(step));
}

/* Runs from where `carried` starts up to the trial's step. Counts the model's changes. */
static bool advance(moebit_trial *trial, const moebit_file *carried, int *changed)
{
    moebit_inquiry *inquiry = trial->inquiry;
    const moebit_fault_model *model = changes(trial, trial->step) ? trial->hypothesis.model : NULL;
    moebit_file_close(trial->inputs);
    trial->inputs = moebit_alias(inquiry, carried);
    trial->reweighted = false;
    bool routes = inquiry->layer && trial->step == MOEBIT_STEP_ROUTE;
    if (inquiry->layer && !routes)
        moebit_put_key(inquiry, trial->inputs, "last_stage", moebit_step_name(trial->step));
    if (!moebit_inquiry_ok(inquiry))
        return false;
    if (model && model->before)
        *changed += model->before(trial);
    /* The last chance to change something has passed. */
    if (model && !*changed && !model->after && model->steps >> trial->step == 1)
        return false;
    if (!moebit_inquiry_ok(inquiry) ||
        !(routes ? route_layer(trial)
                 : run_on_ranks(trial) || moebit_trial_run(trial, trial->inputs, trial->results)))
        return false;
    if (model && model->after)
        *changed += model->after(trial);
    return moebit_inquiry_ok(inquiry) && (!model || *changed || model->steps >> trial->step != 1);
}

bool moebit_try(const moebit_claim *claim, const moebit_hypothesis *hypothesis, moebit_trial *trial)
{
    moebit_inquiry *inquiry = claim->inquiry;
    *trial = (moebit_trial){inquiry, claim, .hypothesis = *hypothesis};
    trial->excused = moebit_pool_take(inquiry, &trial->pool, claim->tokens, sizeof(bool));
    MOEBIT_INQUIRE(inquiry, moebit_file_create(&trial->results, inquiry->error));
    moebit_file *carried = moebit_alias(inquiry, claim->inputs);
    moebit_put_numerics(inquiry, carried, &hypothesis->numerics);

    int changed = 0;
    bool done = true;
    for (moebit_step step = inquiry->layer ? MOEBIT_STEP_ROUTE : claim->last;
         done && step <= claim->last; step++) {
        bool pauses = changes(trial, step) || changes(trial, step + 1) || step == claim->last;
        bool skipped = inquiry->layer && moebit_inquiry_ok(inquiry) &&
                       (int)step <= moebit_choice_key(carried, "first_stage", "stage", 0);
        if (step != MOEBIT_STEP_ROUTE && (skipped || !pauses))
            continue;
        trial->step = step;
        done = advance(trial, carried, &changed);
        if (done && step == MOEBIT_STEP_ROUTE && step < claim->last && claim->focused)
            drop_unfocused(trial);
        if (done && step < claim->last)
            moebit_feed(inquiry, carried, trial->results, step);
    }
    if (done && (changed || !hypothesis->model))
        trial->values = moebit_claim_values(claim, trial->results, &trial->pool);
    moebit_file_close(trial->inputs);
    moebit_file_close(carried);
    trial->inputs = NULL;
    if (inquiry->options.progress)
        inquiry->options.progress(inquiry->options.user, inquiry->task, ++inquiry->computations);
    if (claim->theirs.data &&
        moebit_count_elements(&trial->values) != moebit_count_elements(&claim->theirs))
        trial->values = (moebit_tensor){0};
    return trial->values.data && moebit_inquiry_ok(inquiry);
}

void moebit_trial_release(moebit_trial *trial)
{
    moebit_file_close(trial->results);
    moebit_pool_release(&trial->pool);
}

moebit_tensor moebit_routed_ids(const moebit_claim *claim, const moebit_numerics *numerics,
                                moebit_pool *pool)
{
    moebit_inquiry *inquiry = claim->inquiry;
    moebit_claim routing = {inquiry, claim->inputs, claim->stored, "out.topk_ids",
                            .tokens = claim->tokens};
    moebit_trial trial;
    moebit_tensor ids = {0};
    if (moebit_try(&routing, &(moebit_hypothesis){.numerics = *numerics}, &trial))
        ids = moebit_widened(inquiry, pool,
                             moebit_tensor_named(inquiry, trial.results, routing.name));
    moebit_trial_release(&trial);
    return ids;
}
