/* moebit import: one layer of a checkpoint as a moe case. */
#include "cli/cli.h"

#include "io/checkpoint_import.h"
#include "moebit/case.h"
#include "validate/elements.h"
#include "validate/random.h"
#include "validate/shapes.h"
#include "validate/text.h"

#include <inttypes.h>

#define GENERATED_TOKENS 16
#define LEAST_CALIBRATION_TOKENS 256 /* generated, so that the scales do not hang on a few */

typedef struct import {
    const cli_args *args;
    moebit_context *context;
    moebit_checkpoint *checkpoint;
    moebit_layer layer;
    moebit_import_options options;
    moebit_file *activations;
    moebit_file *output;
    int64_t tokens; /* to keep; -1 for the default */
} import;

static const cli_flag flags[] = {
    {"output", "OUT", "the case to write"},
    {"layer", "N", "the layer (default: the first with experts)"},
    {"prefix", "TEXT", "what precedes \"layers.\" in its names, if two models have that layer"},
    {"format", "F", "nvfp4 (default), mxfp4, mxfp8, fp8_tensor, fp8_block or bf16"},
    {"recipe", "NAME", "the weights' quantizer (default: modelopt, rceil, vllm or deepgemm)"},
    {"activations", "FILE", "safetensors with the layer's input; scales fit all its tokens"},
    {"tokens", "N", "tokens in the case (default: all given, or 16 generated)"},
    {"seed", "N", "for generated tokens (default 0)"},
    {0},
};

static moebit_status read_format(const moebit_file *file, const char *key, moebit_format *format,
                                 moebit_error *error)
{
    const char *text = moebit_file_get(file, key);
    int value = (int)*format;
    if (text)
        MOEBIT_PROPAGATE(moebit_parse_word(key, text, moebit_choices("format"), &value, error));
    *format = (moebit_format)value;
    return MOEBIT_OK;
}

/* Some keys of --set decide which tensors the case needs, so they are read first. */
static moebit_status read_options(import *job, moebit_error *error)
{
    moebit_import_options *options = &job->options;
    int format = MOEBIT_FORMAT_NVFP4, recipe = 0;
    MOEBIT_PROPAGATE(cli_choice(job->args, "format", "format", &format, error));
    MOEBIT_PROPAGATE(cli_choice(job->args, "recipe", "recipe", &recipe, error));
    MOEBIT_PROPAGATE(cli_integer(job->args, "tokens", 0, MOEBIT_MAX_EXTENT, &job->tokens, error));
    options->format = (moebit_format)format;
    options->recipe = (moebit_recipe)recipe;

    MOEBIT_PROPAGATE(moebit_case_create("moe", NULL, &job->output, error));
    MOEBIT_PROPAGATE(cli_override(job->args, job->context, job->output, error));
    MOEBIT_PROPAGATE(read_format(job->output, "format", &options->format, error));
    options->act_format = moebit_usual_act_format(options->format);
    MOEBIT_PROPAGATE(read_format(job->output, "act_format", &options->act_format, error));
    const char *per_token = moebit_file_get(job->output, "per_token_scale");
    return per_token
               ? moebit_parse_flag("per_token_scale", per_token, &options->per_token_scale, error)
               : MOEBIT_OK;
}

static moebit_status read_layer(import *job, int64_t index, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_checkpoint_open(job->args->operands[0], &job->checkpoint, error));
    return moebit_layer_read(job->checkpoint, index, cli_text(job->args, "prefix", NULL),
                             &job->layer, error);
}

static moebit_status read_activations(import *job, const char *path, moebit_error *error)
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
    if (!moebit_is_float(x->dtype) || moebit_tensor_cols(x) != job->layer.hidden)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "%.100s is %s with rows of %" PRId64
                                "; the layer takes BF16, F16 or F32 with rows of %" PRId64,
                                entry->name, entry->type, moebit_tensor_cols(x), job->layer.hidden);
    if (job->tokens > moebit_tensor_rows(x))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "has %" PRId64 " tokens, fewer than --tokens (%" PRId64 ")",
                                moebit_tensor_rows(x), job->tokens);
    job->tokens = job->tokens < 0 ? moebit_tensor_rows(x) : job->tokens;
    return MOEBIT_OK;
}

/* Standard normal, like the output of a norm. */
static moebit_status generate_activations(import *job, moebit_error *error)
{
    int64_t seed = 0;
    MOEBIT_PROPAGATE(cli_integer(job->args, "seed", 0, INT64_MAX, &seed, error));
    job->tokens = job->tokens < 0 ? GENERATED_TOKENS : job->tokens;
    int64_t count = job->tokens > LEAST_CALIBRATION_TOKENS ? job->tokens : LEAST_CALIBRATION_TOKENS;
    moebit_tensor wide = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, count, job->layer.hidden);
    moebit_tensor *x = &job->options.calibration;
    *x = moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, count, job->layer.hidden);
    MOEBIT_PROPAGATE(moebit_file_create(&job->activations, error));
    MOEBIT_PROPAGATE(moebit_file_add(job->activations, "wide", &wide, error));
    MOEBIT_PROPAGATE(moebit_file_add(job->activations, "x", x, error));
    moebit_random random = moebit_random_seeded((uint64_t)seed, 0);
    for (int64_t i = 0; i < count * job->layer.hidden; i++)
        ((float *)wide.data)[i] = moebit_random_normal(&random);
    return moebit_convert(job->context, wide, *x, error);
}

static moebit_status report(const import *job, moebit_error *error)
{
    const moebit_layer *layer = &job->layer;
    const char *path = cli_text(job->args, "output", "");
    if (job->args->json)
        return cli_print_json(
            json_pack("{so so ss sI sI si si si sI}", "file", cli_json_text(path), "block",
                      cli_json_text(layer->block), "model_type", layer->model.type, "hidden",
                      (json_int_t)layer->hidden, "intermediate", (json_int_t)layer->intermediate,
                      "experts", layer->routed, "shared_experts", layer->shared, "top_k",
                      layer->model.route.top_k, "tokens", (json_int_t)job->tokens),
            error);
    cli_note("%s: %s* of %s, %" PRId32 " experts and %" PRId32 " shared, hidden %" PRId64
             ", intermediate %" PRId64 ", %" PRId64 " %s tokens",
             path, layer->block, layer->model.type, layer->routed, layer->shared, layer->hidden,
             layer->intermediate, job->tokens,
             cli_has(job->args, "activations") ? "given" : "generated");
    return MOEBIT_OK;
}

static moebit_status make_case(import *job, moebit_error *error)
{
    const cli_args *args = job->args;
    int64_t index = MOEBIT_FIRST_MOE_LAYER;
    MOEBIT_PROPAGATE(cli_integer(args, "layer", 0, INT32_MAX, &index, error));
    MOEBIT_PROPAGATE(cli_open_context(args, &job->context, error));
    MOEBIT_PROPAGATE(read_options(job, error));
    MOEBIT_PROPAGATE(cli_about(args->operands[0], read_layer(job, index, error), error));
    const char *given = cli_text(args, "activations", NULL);
    MOEBIT_PROPAGATE(given ? cli_about(given, read_activations(job, given, error), error)
                           : generate_activations(job, error));

    MOEBIT_PROPAGATE(
        moebit_layer_import(job->context, &job->layer, &job->options, job->output, error));
    const moebit_tensor *all = &job->options.calibration;
    moebit_tensor x = moebit_tensor_2d(all->data, all->dtype, job->tokens, job->layer.hidden);
    MOEBIT_PROPAGATE(moebit_file_borrow(job->output, "x", &x, error));
    MOEBIT_PROPAGATE(cli_override(args, job->context, job->output, error));
    MOEBIT_PROPAGATE(cli_save(args, job->output, error));
    return report(job, error);
}

static cli_exit run(const cli_args *args)
{
import job = {.args = args, .tokens = - 1 };
    moebit_error error;
    moebit_status status = make_case(&job, &error);
    moebit_file_close(job.output);
    moebit_file_close(job.activations);
    moebit_layer_free(&job.layer);
    moebit_checkpoint_close(job.checkpoint);
    moebit_context_destroy(job.context);
    return cli_finish(status, &error);
}

const cli_command cli_import_command = {
    "import", "DIR -o OUT", "make a moe case from one layer of a checkpoint", 1, 1, flags, run,
};
