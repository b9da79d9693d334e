#include "bench/sweep.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_OPTIONS 64

typedef struct layer_option {
    char suffix[48];
    bench_features features;
} layer_option;

typedef struct sweeper {
    moebit_context *context;
    bench_sweep *sweep;
    moebit_error *error;
    layer_option list[MAX_OPTIONS]; /* the first is none */
    int listed;

    bench_options options;
    bench_session *session; /* has the weights of options.shape.format */
    bool prepared;          /* for options.act_format and .features */

    char pattern[128]; /* one that is being looked for */
    bool found;
} sweeper;

static bench_features *add_option(sweeper *run, const char *key, const char *value)
{
    layer_option *option = &run->list[run->listed++];
    snprintf(option->suffix, sizeof option->suffix, "%s%s", key, value);
    option->features = BENCH_PLAIN_FEATURES;
    return &option->features;
}

/* Those that need the same weights are neighbours. */
static void list_options(sweeper *run)
{
    const bench_features plain = *add_option(run, "", "");
    add_option(run, "/gate=", "bf16")->gate = MOEBIT_DTYPE_BF16;
    add_option(run, "/gate=", "fp32")->gate = MOEBIT_DTYPE_F32;
    add_option(run, "/x=", "fp16")->tokens = MOEBIT_DTYPE_F16;
    const char *name = NULL;
    for (int i = 0; (name = moebit_choices("routing_method")[i]); i++)
        if (i != (int)plain.method)
            add_option(run, "/router=", name)->method = (moebit_routing_method)i;
    for (int i = 0; (name = moebit_choices("activation")[i]); i++)
        if (i != (int)plain.activation)
            add_option(run, "/activation=", name)->activation = (moebit_activation)i;
    add_option(run, "/bias", "")->bias = true;
    add_option(run, "/shared_expert", "")->shared_expert = true;
    add_option(run, "/per_token_scale", "")->per_token_scale = true;
}

/* Copies the first of the patterns, and returns the rest. */
static const char *take_pattern(const char *patterns, char *pattern, size_t size)
{
    const size_t length = strcspn(patterns, ",");
    snprintf(pattern, size, "%.*s", (int)length, patterns);
    return patterns + length + strspn(patterns + length, ",");
}

static bool matches(const char *patterns, const char *name)
{
    while (*patterns) {
        char pattern[128];
        patterns = take_pattern(patterns, pattern, sizeof pattern);
        if (fnmatch(pattern, name, FNM_PATHNAME) == 0)
            return true;
    }
    return false;
}

/* Numerics and routing are arguments of a call; the rest is fixed when weights are prepared. */
static bool same_weights(const bench_options *a, const bench_options *b)
{
    return a->act_format == b->act_format && a->features.activation == b->features.activation &&
           a->features.bias == b->features.bias &&
           a->features.shared_expert == b->features.shared_expert &&
           a->features.per_token_scale == b->features.per_token_scale;
}

static void close_session(sweeper *run)
{
    bench_close(run->session);
    run->session = NULL;
}

static moebit_status prepare(sweeper *run, const bench_options *options)
{
    if (options->shape.format != run->options.shape.format)
        close_session(run);
    const bool ready = run->prepared && same_weights(options, &run->options);
    run->options = *options;
    if (run->session)
        return ready ? MOEBIT_OK : bench_prepare(run->session);
    const moebit_status status = bench_open(run->context, &run->options, &run->session, run->error);
    if (status != MOEBIT_OK)
        close_session(run);
    return status;
}

static moebit_status time_rows(sweeper *run, bench_layer *layer)
{
    const bench_sweep *sweep = run->sweep;
    const bench_layer *plain = sweep->layer_count > 0 ? sweep->layers : layer;
    MOEBIT_PROPAGATE(prepare(run, &layer->options));
    for (int i = 0; i < sweep->counts; i++) {
        MOEBIT_PROPAGATE(bench_measure(run->session, sweep->tokens[i], &layer->rows[i]));
        layer->ratios[i] = layer->rows[i].us / plain->rows[i].us;
        layer->worst = fmax(layer->worst, layer->ratios[i]);
        layer->differs |= layer->rows[i].wrong_token >= 0;
    }
    return MOEBIT_OK;
}

static moebit_status time_layer(sweeper *run, bench_layer *layer)
{
    bench_sweep *sweep = run->sweep;
    const moebit_status status = time_rows(run, layer);
    run->prepared = status == MOEBIT_OK;
    char text[sizeof layer->name + sizeof *run->error + 32];
    if ((status == MOEBIT_INVALID || status == MOEBIT_UNSUPPORTED) && sweep->layer_count > 0) {
        snprintf(text, sizeof text, "%s is left out: %s", layer->name, run->error->message);
        layer->options.notice(text);
        return MOEBIT_OK;
    }
    MOEBIT_PROPAGATE(status);
    snprintf(text, sizeof text, "%s%s, us:", layer->name, layer->differs ? " DIFFERS" : "");
    for (int i = 0; i < sweep->counts; i++)
        snprintf(text + strlen(text), 32, " %.1f", layer->rows[i].us);
    layer->options.notice(text);

    bench_layer *layers = realloc(sweep->layers, ((size_t)sweep->layer_count + 1) * sizeof *layers);
    if (!layers)
        return moebit_error_memory(run->error);
    layers[sweep->layer_count++] = *layer;
    sweep->layers = layers;
    return MOEBIT_OK;
}

static bench_layer layer_of(bench_options options, int format, int act_format, int preset,
                            const layer_option *option)
{
    options.shape.format = (moebit_format)format;
    options.act_format = (moebit_format)act_format;
    moebit_numerics_defaults(&options.numerics, sizeof options.numerics);
    options.numerics.preset = (moebit_preset)preset;
    options.features = option->features;
    options.brief = options.baselines = true;
    bench_layer layer = {.options = options};
    snprintf(layer.name, sizeof layer.name, "%s/%s/%s%s", moebit_choice_name("format", format),
             moebit_choice_name("format", act_format), moebit_choice_name("preset", preset),
             option->suffix);
    return layer;
}

static bool is_wanted(const sweeper *run, const bench_layer *layer, bool has_option)
{
    const char *plain = run->sweep->layers[0].name;
    if (run->sweep->patterns)
        return matches(run->sweep->patterns, layer->name);
    if (has_option)
        return strncmp(layer->name, plain, strlen(plain)) == 0 && layer->name[strlen(plain)] == '/';
    return layer->options.act_format == moebit_usual_act_format(layer->options.shape.format) ||
           matches("*/*/exact,*/*/hopper,*/*/blackwell", layer->name);
}

typedef moebit_status visitor(sweeper *run, bench_layer *layer, bool has_option);

static moebit_status visit_pair(sweeper *run, int format, int act_format, visitor *visit)
{
    for (int option = 0; option < run->listed; option++)
        for (int preset = 0; moebit_choices("preset")[preset]; preset++) {
            bench_layer layer =
                layer_of(run->options, format, act_format, preset, &run->list[option]);
            MOEBIT_PROPAGATE(visit(run, &layer, option > 0));
        }
    return MOEBIT_OK;
}

static moebit_status visit_layers(sweeper *run, visitor *visit)
{
    for (int format = 0; format < MOEBIT_FORMAT_COUNT; format++)
        for (int act_format = 0; act_format < MOEBIT_FORMAT_COUNT; act_format++)
            if (moebit_layer_use_of((moebit_format)format) & MOEBIT_USE_WEIGHTS &&
                moebit_layer_use_of((moebit_format)act_format) & MOEBIT_USE_TOKENS)
                MOEBIT_PROPAGATE(visit_pair(run, format, act_format, visit));
    return MOEBIT_OK;
}

static moebit_status look_for_pattern(sweeper *run, bench_layer *layer, bool has_option)
{
    (void)has_option;
    run->found = run->found || fnmatch(run->pattern, layer->name, FNM_PATHNAME) == 0;
    return MOEBIT_OK;
}

static moebit_status check_patterns(sweeper *run)
{
    for (const char *rest = run->sweep->patterns; rest && *rest;) {
        rest = take_pattern(rest, run->pattern, sizeof run->pattern);
        run->found = *run->pattern == 0; /* before a leading comma */
        MOEBIT_PROPAGATE(visit_layers(run, look_for_pattern));
        if (!run->found)
            return moebit_error_set(
                run->error, MOEBIT_INVALID,
                "no row matches \"%s\"; a row is WEIGHTS/TOKENS/PRESET, then perhaps "
                "/gate=bf16, /gate=fp32, /x=fp16, /router=NAME, /activation=NAME, /bias, "
                "/shared_expert or /per_token_scale",
                run->pattern);
    }
    return MOEBIT_OK;
}

static moebit_status time_if_wanted(sweeper *run, bench_layer *layer, bool has_option)
{
    const bool plain = strcmp(layer->name, run->sweep->layers[0].name) == 0;
    return !plain && is_wanted(run, layer, has_option) ? time_layer(run, layer) : MOEBIT_OK;
}

static moebit_status time_all(sweeper *run)
{
    MOEBIT_PROPAGATE(check_patterns(run));
    bench_layer plain = layer_of(run->options, MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4,
                                 (int)moebit_context_native_preset(run->context), run->list);
    MOEBIT_PROPAGATE(time_layer(run, &plain));
    MOEBIT_PROPAGATE(visit_layers(run, time_if_wanted));
    if (run->sweep->layer_count == 1 && !is_wanted(run, &plain, false))
        return moebit_error_set(run->error, MOEBIT_INVALID,
                                "every row that was asked for is left out");
    return MOEBIT_OK;
}

static int worst_first(const void *a, const void *b)
{
    const double x = ((const bench_layer *)a)->worst, y = ((const bench_layer *)b)->worst;
    return (x < y) - (x > y);
}

moebit_status bench_run_sweep(moebit_context *context, const bench_options *options,
                              bench_sweep *sweep, moebit_error *error)
{
    sweeper run = {.context = context, .sweep = sweep, .error = error, .options = *options};
    list_options(&run);
    const moebit_status status = time_all(&run);
    close_session(&run);
    if (sweep->layers)
        qsort(sweep->layers, (size_t)sweep->layer_count, sizeof *sweep->layers, worst_first);
    return status;
}
