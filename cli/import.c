/* moebit import: one layer of a checkpoint as a moe case. */
#include "cli/checkpoint.h"

#include "moebit/case_inputs.h"
#include "validate/case/elements.h"
#include "validate/checkpoint/import.h"
#include "validate/generate/random.h"
#include "validate/ops/moe/moe.h"

#include <inttypes.h>
#include <string.h>

#define GENERATED_TOKENS 16
#define LEAST_CALIBRATION_TOKENS 256 /* generated, so that the scales do not hang on a few */

typedef struct import_job {
    const cli_args *args;
    moebit_context *context;
    moebit_checkpoint *checkpoint;
    moebit_checkpoint_layer layer;
    moebit_checkpoint_options options;
    moebit_file *activations;
    moebit_file *output;
    moebit_tensor token_ids; /* for a layer that routes by a hash table */
    int64_t tokens;          /* to keep; -1 for the default */
} import_job;

static const cli_flag flags[] = {
    {"output", "OUT", "the case to write"},
    {"layer", "N", "the layer (default: the first with experts)"},
    {"prefix", "TEXT", "what precedes \"layers.\" in its names, if two models have that layer"},
    CLI_FAMILY_FLAG,
    {"experts", "FIRST,COUNT", "only these routed experts; the shared one goes with expert 0"},
    {"channels", "FIRST,COUNT", "only this part of the intermediate size"},
    {"routed-only", NULL, "leave the shared expert out"},
    {"shared-only", NULL, "a layer of the shared expert alone"},
    {"widest-input-scales", NULL,
     "keep the widest input scales of all experts, not each one's own"},
    {"format", "F",
     "nvfp4, mxfp4, mxfp8, fp8_tensor, fp8_token, fp8_block, int4 or bf16 (default: as stored)"},
    {"recipe", "NAME", "the weights' quantizer (default: modelopt, rceil, vllm or deepgemm)"},
    {"activations", "FILE", "safetensors with the layer's input; new scales fit all its tokens"},
    {"tokens", "N", "tokens in the case (default: all given, or 16 generated)"},
    {"seed", "N", "for generated tokens (default 0)"},
    {0},
};

/* Some keys of --set decide which tensors the case needs, so they are read first. */
static moebit_status read_keys(import_job *job, moebit_file *keys, moebit_error *error)
{
    moebit_checkpoint_options *options = &job->options;
    moebit_settings settings;
    MOEBIT_PROPAGATE(cli_override(job->args, job->context, keys, error));
    moebit_status status = moebit_settings_read(keys, &settings, error);
    if (status == MOEBIT_OK) {
        const moebit_weights_args *set = &((moebit_layer_arguments *)settings.arguments)->weights;
        options->format = moebit_file_get(keys, "format") ? set->format : options->format;
        options->act_format = moebit_file_get(keys, "act_format") ? set->act_format : 0;
        options->per_token_scale = set->per_token_scale;
    }
    moebit_settings_release(&settings);
    return status;
}

static moebit_status read_options(import_job *job, moebit_error *error)
{
    moebit_checkpoint_options *options = &job->options;
    int format = 0, recipe = 0;
    MOEBIT_PROPAGATE(cli_checkpoint_options(job->args, options, error));
    MOEBIT_PROPAGATE(cli_choice(job->args, "format", "format", &format, error));
    MOEBIT_PROPAGATE(cli_choice(job->args, "recipe", "recipe", &recipe, error));
    MOEBIT_PROPAGATE(cli_integer(job->args, "tokens", 0, MOEBIT_MAX_EXTENT, &job->tokens, error));
    options->format = (moebit_format)format;
    options->recipe = (moebit_recipe)recipe;
    options->routed_only = cli_has(job->args, "routed-only");
    options->shared_only = cli_has(job->args, "shared-only");
    options->widest_input_scales = cli_has(job->args, "widest-input-scales");

    moebit_file *keys = NULL;
    MOEBIT_PROPAGATE(moebit_case_create("moe", NULL, &keys, error));
    moebit_status status = read_keys(job, keys, error);
    moebit_file_close(keys);
    return status;
}

static moebit_status read_layer(import_job *job, moebit_error *error)
{
    job->layer.size = sizeof job->layer;
    return moebit_checkpoint_describe(job->checkpoint, &job->options, &job->layer, error);
}

static moebit_status read_token_ids(import_job *job, moebit_error *error)
{
    moebit_tensor *ids = &job->token_ids;
    int64_t tokens = moebit_tensor_rows(&job->options.calibration);
    MOEBIT_PROPAGATE(moebit_file_view(job->activations, "token_ids", ids, error));
    if ((ids->dtype != MOEBIT_DTYPE_I32 && ids->dtype != MOEBIT_DTYPE_I64) ||
        moebit_count_elements(ids) != tokens)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "needs a tensor token_ids of %" PRId64
                                " integers, since layer %" PRId64 " routes by a hash table",
                                tokens, job->layer.layer);
    for (int64_t t = 0; t < tokens; t++) {
        double id = moebit_element_value(ids, t);
        if (id < 0 || id >= (double)job->layer.hash_table_rows)
            return moebit_error_set(error, MOEBIT_INVALID,
                                    "token_ids holds %.0f, but the hash table has %" PRId64 " rows",
                                    id, job->layer.hash_table_rows);
    }
    return MOEBIT_OK;
}

static moebit_status read_activations(import_job *job, const char *path, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_file_open(path, &job->activations, error));
    const moebit_entry *entry = moebit_file_find(job->activations, "x");
    const moebit_entry *first = moebit_file_next(job->activations, NULL);
    if (!entry && (!first || moebit_file_next(job->activations, first)))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "needs a tensor named x, or only one tensor");
    entry = entry ? entry : first;
    moebit_tensor *x = &job->options.calibration;
    MOEBIT_PROPAGATE(moebit_file_view(job->activations, entry->name, x, error));
    if (!moebit_is_float(x->dtype) || moebit_tensor_cols(x) != job->layer.stored_hidden_size)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "%.100s is %s with rows of %" PRId64
                                "; the layer takes BF16, F16 or F32 with rows of %" PRId64,
                                entry->name, entry->type, moebit_tensor_cols(x),
                                job->layer.stored_hidden_size);
    if (job->tokens > moebit_tensor_rows(x))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "has %" PRId64 " tokens, fewer than --tokens (%" PRId64 ")",
                                moebit_tensor_rows(x), job->tokens);
    job->tokens = job->tokens < 0 ? moebit_tensor_rows(x) : job->tokens;
    return job->layer.hash_table_rows ? read_token_ids(job, error) : MOEBIT_OK;
}

/* Standard normal, like the output of a norm. */
static moebit_status generate_activations(import_job *job, moebit_error *error)
{
    uint64_t seed = 0;
    MOEBIT_PROPAGATE(cli_seed(job->args, &seed, error));
    job->tokens = job->tokens < 0 ? GENERATED_TOKENS : job->tokens;
    int64_t count = job->tokens > LEAST_CALIBRATION_TOKENS ? job->tokens : LEAST_CALIBRATION_TOKENS;
    moebit_tensor wide =
        moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, count, job->layer.stored_hidden_size);
    moebit_tensor *x = &job->options.calibration;
    *x = moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, count, job->layer.stored_hidden_size);
    MOEBIT_PROPAGATE(moebit_file_create(&job->activations, error));
    MOEBIT_PROPAGATE(moebit_file_add(job->activations, "wide", &wide, error));
    MOEBIT_PROPAGATE(moebit_file_add(job->activations, "x", x, error));
    moebit_random random = moebit_random_seeded(seed, 0);
    for (int64_t i = 0; i < count * job->layer.stored_hidden_size; i++)
        ((float *)wide.data)[i] = moebit_random_normal(&random);
    job->token_ids = moebit_tensor_1d(NULL, MOEBIT_DTYPE_I64, count);
    MOEBIT_PROPAGATE(moebit_file_add(job->activations, "token_ids", &job->token_ids, error));
    for (int64_t t = 0; t < count && job->layer.hash_table_rows; t++)
        ((int64_t *)job->token_ids.data)[t] =
            moebit_random_between(&random, 0, job->layer.hash_table_rows - 1);
    return moebit_convert(job->context, wide, *x, error);
}

static moebit_status pad_activations(import_job *job, moebit_error *error)
{
    moebit_tensor *x = &job->options.calibration;
    if (job->layer.hidden_size == job->layer.stored_hidden_size)
        return MOEBIT_OK;
    moebit_tensor padded =
        moebit_tensor_2d(NULL, x->dtype, moebit_tensor_rows(x), job->layer.hidden_size);
    MOEBIT_PROPAGATE(moebit_file_add(job->activations, "padded tokens", &padded, error));
    size_t size = moebit_dtype_size(x->dtype), bytes = (size_t)job->layer.stored_hidden_size * size;
    for (size_t row = 0; row < (size_t)padded.shape[0]; row++)
        memcpy((char *)padded.data + row * (size_t)job->layer.hidden_size * size,
               (char *)x->data + row * bytes, bytes);
    *x = padded;
    return MOEBIT_OK;
}

static moebit_status report(const import_job *job, moebit_error *error)
{
    const moebit_checkpoint_layer *layer = &job->layer;
    const char *path = cli_text(job->args, "output", "");
    const char *stored = moebit_choice_name("format", (int)layer->stored_format);
    const char *format = moebit_choice_name("format", (int)layer->format);
    const char *act_format = moebit_choice_name("format", (int)layer->act_format);
    const char *shared = moebit_choice_name("format", (int)layer->shared_format);
    if (layer->hidden_size != layer->stored_hidden_size ||
        layer->intermediate_size != layer->stored_intermediate_size)
        cli_note("%s: hidden %" PRId64 " and intermediate %" PRId64
                 " are padded with zeros to whole blocks",
                 path, layer->stored_hidden_size, layer->stored_intermediate_size);
    if (job->args->json)
        return cli_print_json(
            json_pack("{so so so sI sI sI si si si si sI ss ss ss sb sI sI ss}", "file",
                      cli_json_text(path), "block", cli_json_text(layer->block), "model_type",
                      cli_json_text(layer->model_type), "layer", (json_int_t)layer->layer,
                      "hidden_size", (json_int_t)layer->hidden_size, "intermediate_size",
                      (json_int_t)layer->intermediate_size, "num_experts", layer->num_experts,
                      "num_local_experts", layer->num_local_experts, "num_shared_experts",
                      layer->num_shared_experts, "top_k", layer->top_k, "tokens",
                      (json_int_t)job->tokens, "stored_format", stored, "format", format,
                      "act_format", act_format, "calibrated", layer->needs_calibration,
                      "latent_size", (json_int_t)layer->latent_size, "shared_intermediate_size",
                      (json_int_t)layer->shared_intermediate_size, "shared_format", shared),
            error);
    cli_note("%s: %s* of %s, %" PRId32 " experts and %" PRId32 " shared, hidden %" PRId64
             ", intermediate %" PRId64 ", %s weights stored as %s, %s activations%s, %" PRId64
             " %s tokens",
             path, layer->block, layer->model_type, layer->num_local_experts,
             layer->num_shared_experts, layer->hidden_size, layer->intermediate_size, format,
             stored, act_format, layer->needs_calibration ? " calibrated here" : "", job->tokens,
             cli_has(job->args, "activations") ? "given" : "generated");
    if (layer->shared_intermediate_size)
        cli_note("%s: a shared expert apart, intermediate %" PRId64 ", %s weights", path,
                 layer->shared_intermediate_size, shared);
    if (layer->latent_size)
        cli_note("%s: the routed experts read a projection of size %" PRId64, path,
                 layer->latent_size);
    return MOEBIT_OK;
}

static moebit_status make_case(import_job *job, moebit_error *error)
{
    const cli_args *args = job->args;
    const char *given = cli_text(args, "activations", NULL);
    const char *const inputs[] = {args->operands[0], given, cli_text(args, "family", NULL)};
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++)
        MOEBIT_PROPAGATE(cli_protect(cli_text(args, "output", NULL), inputs[i], error));
    MOEBIT_PROPAGATE(cli_only_if(args, !cli_has(args, "activations"),
                                 (const char *[]){"seed", NULL}, "to generated tokens", error));
    MOEBIT_PROPAGATE(cli_open_context(args, &job->context, error));
    MOEBIT_PROPAGATE(moebit_expect_host(job->context, error));
    MOEBIT_PROPAGATE(read_options(job, error));
    MOEBIT_PROPAGATE(cli_open_checkpoint(args, args->operands[0], &job->checkpoint, error));
    MOEBIT_PROPAGATE(cli_about(args->operands[0], read_layer(job, error), error));
    MOEBIT_PROPAGATE(given ? cli_about(given, read_activations(job, given, error), error)
                           : generate_activations(job, error));
    MOEBIT_PROPAGATE(pad_activations(job, error));

    MOEBIT_PROPAGATE(moebit_checkpoint_import(job->context, job->checkpoint, &job->options,
                                              &job->output, error));
    const moebit_tensor *all = &job->options.calibration;
    moebit_tensor x = moebit_tensor_2d(all->data, all->dtype, job->tokens, job->layer.hidden_size);
    MOEBIT_PROPAGATE(moebit_file_borrow(job->output, "x", &x, error));
    moebit_tensor ids = moebit_tensor_1d(job->token_ids.data, job->token_ids.dtype, job->tokens);
    if (job->layer.hash_table_rows)
        MOEBIT_PROPAGATE(moebit_file_borrow(job->output, "token_ids", &ids, error));
    MOEBIT_PROPAGATE(cli_override(args, job->context, job->output, error));
    MOEBIT_PROPAGATE(moebit_case_check_inputs(job->output, error));
    MOEBIT_PROPAGATE(cli_save(args, job->output, error));
    return report(job, error);
}

static cli_exit run(const cli_args *args)
{
    import_job job = {.args = args, .tokens = -1};
    moebit_error error;
    moebit_status status = make_case(&job, &error);
    moebit_file_close(job.output);
    moebit_file_close(job.activations);
    moebit_checkpoint_close(job.checkpoint);
    moebit_context_destroy(job.context);
    return cli_finish(status, &error);
}

const cli_command cli_import_command = {
    "import", "DIR -o OUT", "make a moe case from one layer of a checkpoint", 1, 1, flags, run,
};
