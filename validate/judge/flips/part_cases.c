/* The plain layers that a case is made of, each as a case of its own. */
#include "validate/judge/flips/parts.h"

#include "validate/ops/moe/moe.h"

#include <stdio.h>
#include <string.h>

moebit_file *moebit_case_of_part(moebit_judge_state *judge, const moebit_file *whole,
                                 const char *prefix)
{
    const bool latent = strcmp(prefix, "latent") == 0;
    const moebit_field *fields = latent ? moebit_latent_fields : moebit_shared_fields;
    moebit_file *alone = NULL;
    moebit_settings stated = {0}, own = {0};
    MOEBIT_JUDGE_CALL(judge, moebit_case_create("moe", NULL, &alone, judge->error));
    MOEBIT_JUDGE_CALL(judge, moebit_settings_read(whole, &stated, judge->error));
    MOEBIT_JUDGE_CALL(judge, moebit_settings_read(alone, &own, judge->error));
    if (moebit_judge_ok(judge)) {
        const moebit_layer_arguments *layer = stated.arguments;
        moebit_weights_args *weights = &((moebit_layer_arguments *)own.arguments)->weights;
        *weights = latent ? layer->latent : layer->shared;
        if (latent)
            weights->activation = MOEBIT_ACTIVATION_IDENTITY;
        moebit_inherit_keys(whole, fields, &layer->weights, weights);
        judge->status = moebit_settings_write(&own, alone, judge->error);
    }
    moebit_put_key(judge, alone, "top_k", NULL);
    moebit_settings_release(&stated);
    moebit_settings_release(&own);
    for (const moebit_field *field = fields; field->name; field++)
        if (!moebit_is_key(field))
            moebit_put_tensor(judge, alone, field->name + strlen(prefix) + 1,
                              moebit_tensor_named(judge, whole, field->name));
    return alone;
}

static void drop(moebit_judge_state *judge, moebit_file *file, const char *name)
{
    moebit_put_key(judge, file, name, NULL);
    moebit_put_tensor(judge, file, name, (moebit_tensor){0});
}

static void drop_all(moebit_judge_state *judge, moebit_file *file, const char *const *names)
{
    for (; *names; names++)
        drop(judge, file, *names);
}

moebit_file *moebit_case_without_additions(const moebit_stage_result *result)
{
    moebit_judge_state *judge = result->judge;
    moebit_file *file = moebit_alias(judge, result->inputs);
    for (const moebit_field *field = moebit_shared_fields; field->name; field++)
        drop(judge, file, field->name);
    if (moebit_count_key(result->inputs, "num_shared_experts") == 0)
        drop_all(judge, file,
                 (const char *[]){"shared_gate_weight", "shared_weights", "shared_input", NULL});
    drop_all(judge, file,
             (const char *[]){"shared_output", "residual", "residual_rounding", "norm_weight",
                              "norm_variant", "gain_center", "weight_before_norm",
                              "finalize_variant", NULL});
    return file;
}

/* The latent tokens, which are what a layer with BF16 activations gives as its quantized ones. */
static moebit_tensor projected(const moebit_stage_result *result, const moebit_file *inputs,
                               const moebit_numerics *numerics)
{
    moebit_judge_state *judge = result->judge;
    moebit_file *plain = moebit_alias(judge, inputs), *results = NULL;
    moebit_file *latent = moebit_case_of_part(judge, inputs, "latent");
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&results, judge->error));
    for (const char *const *key = (const char *[]){"act_format", "per_token_scale", NULL};
         *key && moebit_judge_ok(judge); key++) {
        char name[32];
        snprintf(name, sizeof name, "latent_%s", *key);
        moebit_put_key(judge, plain, name, moebit_file_get(latent, *key));
    }
    moebit_put_numerics(judge, plain, numerics);
    drop_all(judge, plain,
             (const char *[]){"per_token_scale", "recipe", "requantize_recipe", NULL});
    moebit_put_key(judge, plain, "act_format", "bf16");
    moebit_put_key(judge, plain, "last_stage", "quantize");
    moebit_recomputation run = {judge, .reweighted = true};
    moebit_tensor tokens = {0};
    if (moebit_recompute_step(&run, plain, results)) {
        moebit_tensor found = moebit_tensor_named(judge, results, "out.x");
        tokens = moebit_new_tensor(judge, &judge->pool, found);
        if (tokens.data)
            memcpy(tokens.data, found.data, moebit_count_bytes(&found));
    }
    moebit_file_close(results);
    moebit_file_close(latent);
    moebit_file_close(plain);
    return tokens;
}

moebit_file *moebit_case_of_routed_sum(const moebit_stage_result *result,
                                       const moebit_numerics *numerics)
{
    moebit_judge_state *judge = result->judge;
    moebit_file *file = moebit_case_without_additions(result);
    if (!moebit_judge_ok(judge) || !moebit_file_find(file, "latent_w2"))
        return file;
    if (result->first <= MOEBIT_STEP_QUANTIZE)
        moebit_put_tensor(judge, file, "x", projected(result, file, numerics));
    for (const moebit_field *field = moebit_latent_fields; field->name; field++)
        drop(judge, file, field->name);
    drop_all(judge, file,
             (const char *[]){"latent_in_norm_weight", "latent_out_norm_weight", "latent_norm_eps",
                              NULL});
    return file;
}

moebit_file *moebit_case_of_shared(const moebit_stage_result *result, moebit_numerics *numerics)
{
    moebit_judge_state *judge = result->judge;
    moebit_file *file = moebit_case_of_part(judge, result->inputs, "shared");
    const char *tokens = moebit_file_find(result->inputs, "shared_input") ? "shared_input" : "x";
    moebit_put_tensor(judge, file, "x", moebit_tensor_named(judge, result->inputs, tokens));
    moebit_tensor ids = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, result->tokens, 1);
    moebit_tensor ones = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, result->tokens, 1);
    ones = moebit_new_tensor(judge, &judge->pool, ones);
    for (int64_t token = 0; ones.data && token < result->tokens; token++)
        ((float *)ones.data)[token] = 1;
    moebit_put_tensor(judge, file, "topk_ids", moebit_new_tensor(judge, &judge->pool, ids));
    moebit_put_tensor(judge, file, "topk_weights", ones);
    if (!moebit_judge_ok(judge))
        return file;
    const moebit_format format = moebit_choice_key(file, "act_format", "format", 0);
    numerics->combine = MOEBIT_COMBINE_ORDERED;
    numerics->router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_SUM;
    if (!moebit_recipe_applies(numerics->recipe, format))
        numerics->recipe = 0;
    if (!moebit_recipe_applies(numerics->requantize_recipe, format))
        numerics->requantize_recipe = 0;
    return file;
}
