/* Computing a stage result step by step, with a model's changes between the steps. */
#include "validate/judge/recompute.h"

#include "validate/case/runner.h"

#include <math.h>
#include <string.h>

moebit_tensor moebit_edit(moebit_recomputation *run, const char *name)
{
    moebit_tensor old = moebit_tensor_named(run->judge, run->inputs, name);
    moebit_tensor copy = moebit_new_tensor(run->judge, &run->pool, old);
    if (copy.data && old.data)
        memcpy(copy.data, old.data, moebit_count_bytes(&old));
    moebit_put_tensor(run->judge, run->inputs, name, copy);
    return copy;
}

static moebit_tensor widen_in(moebit_recomputation *run, moebit_file *file, const char *name)
{
    moebit_tensor copy =
        moebit_widened(run->judge, &run->pool, moebit_tensor_named(run->judge, file, name));
    moebit_put_tensor(run->judge, file, name, copy);
    return copy;
}

moebit_tensor moebit_edit_wide(moebit_recomputation *run, const char *name)
{
    return widen_in(run, run->inputs, name);
}

moebit_tensor moebit_edit_result(moebit_recomputation *run, const char *name)
{
    return widen_in(run, run->results, name);
}

bool moebit_recompute_step(moebit_recomputation *run, const moebit_file *inputs,
                           moebit_file *results)
{
    moebit_judge_state *judge = run->judge;
    if (!moebit_judge_ok(judge))
        return false;
    run->prepared_anew |= run->reweighted;
    moebit_runner_options options = {.used_experts_only = run->reweighted,
                                     .prepared = run->reweighted ? NULL : &judge->prepared,
                                     .prepared_parts = judge->prepared_parts,
                                     .all_outputs = !judge->layer};
    moebit_status status =
        moebit_runner_execute(judge->context, inputs, &options, results, judge->error);
    if (status != MOEBIT_INVALID && status != MOEBIT_UNSUPPORTED)
        judge->status = status;
    return status == MOEBIT_OK;
}

/* The layer's routing is run as a `route` case, or copied if it is given. */
static bool route_layer(moebit_recomputation *run)
{
    moebit_judge_state *judge = run->judge;
    moebit_file *inputs = run->inputs;
    if (moebit_file_find(inputs, "topk_ids")) {
        for (const char *const *name = moebit_step_results(MOEBIT_STEP_ROUTE); *name; name++)
            moebit_put_tensor(judge, run->results, *name,
                              moebit_edit_wide(run, moebit_bare_name(*name)));
        return moebit_judge_ok(judge);
    }
    moebit_put_key(judge, inputs, "op", "route");
    moebit_put_key(judge, inputs, MOEBIT_OUT_DTYPE_KEY, NULL);
    moebit_put_key(judge, inputs, "index_dtype", NULL);
    moebit_put_key(judge, inputs, "num_shared_experts", NULL);
    if (moebit_flag_key(inputs, "apply_routed_scale_to_output", false))
        moebit_put_key(judge, inputs, "routed_scaling_factor", NULL);
    if (moebit_file_find(inputs, "logits") || moebit_file_find(inputs, "gate_input"))
        moebit_put_tensor(judge, inputs, "x", moebit_tensor_named(judge, inputs, "gate_input"));
    if (!moebit_recompute_step(run, inputs, run->results))
        return false;
    /* Later steps read these, and replace the results of the same name. */
    for (const char *const *name = moebit_step_results(MOEBIT_STEP_ROUTE); *name; name++)
        moebit_edit_result(run, *name);
    return moebit_judge_ok(judge);
}

/* Tokens out of focus get no expert, and so cost nothing. */
static void drop_unfocused(moebit_recomputation *run)
{
    moebit_tensor ids = moebit_tensor_named(run->judge, run->results, "out.topk_ids");
    int64_t top_k = moebit_tensor_cols(&ids);
    const float *weights = moebit_tensor_named(run->judge, run->results, "out.topk_weights").data;
    int32_t *id = ids.data;
    for (int64_t first = 0; id && weights && first < moebit_count_elements(&ids); first += top_k) {
        int64_t heaviest = first;
        for (int64_t at = first; at < first + top_k; at++)
            heaviest = fabsf(weights[at]) > fabsf(weights[heaviest]) ? at : heaviest;
        for (int64_t at = first; at < first + top_k; at++)
            if (!run->result->focus[first / top_k] ||
                (run->result->heaviest_only && at != heaviest))
                id[at] = -1;
    }
}

/* Ranks cannot stop between the steps, and prepare their weights each time. So models, and the
 * search in a large layer, run on one rank, which differs by the roundings of the partial sums. */
static bool run_on_ranks(moebit_recomputation *run)
{
    const moebit_stage_result *result = run->result;
    moebit_judge_state *judge = run->judge;
    if (!judge->split || run->hypothesis.model || result->focused ||
        run->step != MOEBIT_STEP_FINALIZE || result->first > MOEBIT_STEP_GEMM1)
        return false;
    moebit_put_ranks(judge, run->inputs, judge->split);
    run->reweighted = true;
    bool done = moebit_recompute_step(run, run->inputs, run->results);
    moebit_put_ranks(judge, run->inputs, NULL);
    run->reweighted = false;
    return done;
}

static bool changes(const moebit_recomputation *run, moebit_judge_step step)
{
    const moebit_fault_model *model = run->hypothesis.model;
    return model && step >= run->result->first && (model->steps & MOEBIT_BIT(step));
}

/* Runs from where `carried` starts up to the recomputation's step. Counts the model's changes. */
static bool advance(moebit_recomputation *run, const moebit_file *carried, int *changed)
{
    moebit_judge_state *judge = run->judge;
    const moebit_fault_model *model = changes(run, run->step) ? run->hypothesis.model : NULL;
    moebit_file_close(run->inputs);
    run->inputs = moebit_alias(judge, carried);
    run->reweighted = false;
    bool routes = judge->layer && run->step == MOEBIT_STEP_ROUTE;
    if (judge->layer && !routes)
        moebit_put_key(judge, run->inputs, "last_stage", moebit_step_name(run->step));
    if (!moebit_judge_ok(judge))
        return false;
    if (model && model->before)
        *changed += model->before(run);
    /* The last chance to change something has passed. */
    if (model && !*changed && !model->after && model->steps >> run->step == 1)
        return false;
    if (!moebit_judge_ok(judge) ||
        !(routes ? route_layer(run)
                 : run_on_ranks(run) || moebit_recompute_step(run, run->inputs, run->results)))
        return false;
    if (model && model->after)
        *changed += model->after(run);
    return moebit_judge_ok(judge) && (!model || *changed || model->steps >> run->step != 1);
}

bool moebit_recompute(const moebit_stage_result *result, const moebit_hypothesis *hypothesis,
                      moebit_recomputation *run)
{
    moebit_judge_state *judge = result->judge;
    *run = (moebit_recomputation){judge, result, .hypothesis = *hypothesis};
    run->unpredicted = moebit_pool_take(judge, &run->pool, result->tokens, sizeof(bool));
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&run->results, judge->error));
    moebit_file *carried = moebit_alias(judge, result->inputs);
    moebit_put_numerics(judge, carried, &hypothesis->numerics);

    int changed = 0;
    bool done = true;
    for (moebit_judge_step step = judge->layer ? MOEBIT_STEP_ROUTE : result->last;
         done && step <= result->last; step++) {
        bool pauses = changes(run, step) || changes(run, step + 1) || step == result->last;
        bool skipped = judge->layer && moebit_judge_ok(judge) &&
                       (int)step <= moebit_choice_key(carried, "first_stage", "stage", 0);
        if (step != MOEBIT_STEP_ROUTE && (skipped || !pauses))
            continue;
        run->step = step;
        done = advance(run, carried, &changed);
        if (done && step == MOEBIT_STEP_ROUTE && step < result->last && result->focused)
            drop_unfocused(run);
        if (done && step < result->last)
            moebit_feed(judge, carried, run->results, step);
    }
    if (done && (changed || !hypothesis->model))
        run->values = moebit_result_values(result, run->results, &run->pool);
    moebit_file_close(run->inputs);
    moebit_file_close(carried);
    run->inputs = NULL;
    moebit_count_computation(judge);
    if (result->actual.data &&
        moebit_count_elements(&run->values) != moebit_count_elements(&result->actual))
        run->values = (moebit_tensor){0};
    return run->values.data && moebit_judge_ok(judge);
}

void moebit_recomputation_release(moebit_recomputation *run)
{
    moebit_file_close(run->results);
    moebit_pool_release(&run->pool);
}

moebit_tensor moebit_routed_ids(const moebit_stage_result *result, const moebit_numerics *numerics,
                                moebit_pool *pool)
{
    moebit_judge_state *judge = result->judge;
    moebit_stage_result routing = {judge, result->inputs, result->file, "out.topk_ids",
                                   .tokens = result->tokens};
    moebit_recomputation run;
    moebit_tensor ids = {0};
    if (moebit_recompute(&routing, &(moebit_hypothesis){.numerics = *numerics}, &run))
        ids = moebit_widened(judge, pool, moebit_tensor_named(judge, run.results, routing.name));
    moebit_recomputation_release(&run);
    return ids;
}
