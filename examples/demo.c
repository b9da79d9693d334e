/* Runs an NVFP4 layer of real size on every backend that this machine has, shows that the bits
 * agree, and then diagnoses a faulty output. Usage: demo [SHAPE [TOKENS]], with a shape as `moebit
 * gen` takes it. */
#include <moebit/judge.h>
#include <moebit/moebit.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const moebit_preset presets[] = {MOEBIT_PRESET_EXACT, MOEBIT_PRESET_HOPPER};
#define PRESETS 2

typedef struct demo {
    moebit_weights_args weights;
    moebit_tensor x, logits;
    int32_t top_k;
    size_t y_bytes;
    uint8_t *y, *reference[PRESETS];
    bool differs;
} demo;

static double milliseconds(void)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec * 1e-6;
}

/* FNV-1a, only to have something short to print. */
static uint64_t fingerprint(const uint8_t *bytes, size_t count)
{
    uint64_t hash = 0xcbf29ce484222325u;
    for (size_t i = 0; i < count; i++)
        hash = (hash ^ bytes[i]) * 0x100000001b3u;
    return hash;
}

/* Moves a tensor to the backend's memory. */
static bool upload(moebit_context *context, moebit_tensor host, moebit_tensor *tensor)
{
    size_t bytes = (size_t)(host.shape[0] * host.shape[1]) * moebit_dtype_size(host.dtype);
    *tensor = host;
    return moebit_alloc(context, bytes, &tensor->data) == MOEBIT_OK &&
           moebit_copy(context, tensor->data, host.data, bytes) == MOEBIT_OK;
}

static bool run_preset(demo *d, moebit_context *context, moebit_moe_args args, int preset)
{
    moebit_numerics numerics;
    moebit_numerics_defaults(&numerics, sizeof numerics);
    numerics.preset = presets[preset];
    args.numerics = &numerics;
    const moebit_context_config *settings = moebit_context_settings(context);
    bool is_reference = settings->backend == MOEBIT_BACKEND_REF;
    double least = 1e30, spent = 0;
    for (int round = 0; round < 10 && spent < 500; round++) {
        double start = milliseconds();
        if (moebit_moe(context, &args) != MOEBIT_OK || moebit_synchronize(context) != MOEBIT_OK)
            return false;
        double elapsed = milliseconds() - start;
        least = elapsed < least ? elapsed : least;
        spent += elapsed;
    }
    uint8_t *y = is_reference ? d->reference[preset] : d->y;
    if (moebit_copy(context, y, args.y.data, d->y_bytes) != MOEBIT_OK)
        return false;
    bool same = memcmp(y, d->reference[preset], d->y_bytes) == 0;
    d->differs |= !same;
    printf("%-8s %-8s %12.3f  %016" PRIx64 "  %s\n",
           moebit_choice_name("backend", (int)settings->backend),
           moebit_choice_name("preset", (int)numerics.preset), least, fingerprint(y, d->y_bytes),
           is_reference ? "the reference"
           : same       ? "identical"
                        : "DIFFERENT");
    fflush(stdout);
    return true;
}

static bool run_layer(demo *d, moebit_context *context)
{
    moebit_weights *weights = NULL;
    moebit_route_args route;
    moebit_route_defaults(&route, sizeof route);
    route.top_k = d->top_k;
    moebit_moe_args args;
    moebit_moe_defaults(&args, sizeof args);
    args.route = &route;
    bool fine = moebit_weights_create(context, &d->weights, &weights) == MOEBIT_OK &&
                upload(context, d->logits, &route.logits) && upload(context, d->x, &args.x) &&
                upload(context, d->x, &args.y);
    args.weights = weights;
    for (int preset = 0; fine && preset < PRESETS; preset++)
        fine = run_preset(d, context, args, preset);
    if (!fine)
        fprintf(stderr, "demo: %s\n", moebit_last_error(context));
    moebit_free(context, route.logits.data);
    moebit_free(context, args.x.data);
    moebit_free(context, args.y.data);
    moebit_weights_destroy(context, weights);
    return fine;
}

static bool run_backend(demo *d, moebit_backend backend)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = backend;
    moebit_context *context = NULL;
    moebit_error error;
    moebit_status status = moebit_context_create(&config, &context, &error);
    if (status != MOEBIT_OK) {
        printf("%-8s not run: %s\n", moebit_choice_name("backend", (int)backend), error.message);
        return status == MOEBIT_UNSUPPORTED;
    }
    bool fine = run_layer(d, context);
    moebit_context_destroy(context);
    return fine;
}

static moebit_status make_inputs(demo *d, const moebit_generate_options *options,
                                 moebit_file **file, moebit_error *error)
{
    moebit_weights_args *w = &d->weights;
    moebit_weights_defaults(w, sizeof *w);
    const struct {
        const char *name;
        moebit_tensor *tensor;
    } inputs[] = {
        {"x", &d->x},
        {"logits", &d->logits},
        {"w13", &w->w13},
        {"w13_scale", &w->w13_scale},
        {"w13_global_scale", &w->w13_global_scale},
        {"w13_input_scale", &w->w13_input_scale},
        {"w2", &w->w2},
        {"w2_scale", &w->w2_scale},
        {"w2_global_scale", &w->w2_global_scale},
        {"w2_input_scale", &w->w2_input_scale},
    };
    moebit_status status = moebit_case_create("moe", NULL, file, error);
    if (status == MOEBIT_OK)
        status = moebit_case_set(*file, "format", "nvfp4", error);
    if (status == MOEBIT_OK)
        status = moebit_case_generate(*file, options, error);
    for (size_t i = 0; status == MOEBIT_OK && i < sizeof inputs / sizeof inputs[0]; i++)
        status = moebit_file_view(*file, inputs[i].name, inputs[i].tensor, error);
    if (status == MOEBIT_OK)
        d->top_k = (int32_t)strtol(moebit_file_get(*file, "top_k"), NULL, 10);
    return status;
}

static bool compare_backends(demo *d, const char *shape)
{
    d->y_bytes = (size_t)(d->x.shape[0] * d->x.shape[1]) * moebit_dtype_size(d->x.dtype);
    d->y = malloc((1 + PRESETS) * d->y_bytes + 1);
    if (!d->y) {
        fprintf(stderr, "demo: out of memory\n");
        return false;
    }
    for (int preset = 0; preset < PRESETS; preset++)
        d->reference[preset] = d->y + (size_t)(1 + preset) * d->y_bytes;
    printf("%s in NVFP4: hidden size %" PRId64 ", %" PRId64 " experts, top %" PRId32 ", %" PRId64
           " tokens\n\n%-8s %-8s %12s  %s\n",
           shape, d->x.shape[1], d->logits.shape[1], d->top_k, d->x.shape[0], "backend", "numerics",
           "time in ms", "hash of the output");
    bool fine = run_backend(d, MOEBIT_BACKEND_REF) && run_backend(d, MOEBIT_BACKEND_CPU) &&
                run_backend(d, MOEBIT_BACKEND_CUDA);
    if (fine)
        puts(d->differs ? "\nThe backends differ, which is a bug."
                        : "\nEvery backend that ran gave the same bits.");
    free(d->y);
    return fine && !d->differs;
}

/* Gives up a larger global scale than the gate, as checkpoints may, and adds the output of a kernel
 * that takes the gate's for both. */
static moebit_status add_faulty_output(moebit_context *context, moebit_file *file,
                                       moebit_file **results, moebit_error *error)
{
    moebit_tensor scales, y;
    moebit_status status = moebit_file_view(file, "w13_global_scale", &scales, error);
    if (status != MOEBIT_OK)
        return status;
    size_t count = 2 * (size_t)scales.shape[0];
    float *right = malloc(count * sizeof *right);
    if (!right) {
        snprintf(error->message, sizeof error->message, "out of memory");
        return MOEBIT_OUT_OF_MEMORY;
    }
    memcpy(right, scales.data, count * sizeof *right);
    moebit_run_options options;
    moebit_run_defaults(&options, sizeof options);
    options.results_only = true;
    for (int faulty = 1; faulty >= 0 && status == MOEBIT_OK; faulty--) {
        status = moebit_file_add(file, "w13_global_scale", &scales, error);
        for (size_t i = 0; status == MOEBIT_OK && i < count; i++)
            ((float *)scales.data)[i] = right[i - i % 2] * (faulty || i % 2 == 0 ? 1 : 1.25f);
        if (status == MOEBIT_OK && faulty)
            status = moebit_case_run(context, file, &options, results, error);
    }
    free(right);
    if (status == MOEBIT_OK)
        status = moebit_file_view(*results, "out.y", &y, error);
    return status == MOEBIT_OK ? moebit_file_borrow(file, "out.y", &y, error) : status;
}

static bool diagnose(moebit_file *file)
{
    puts("\nNow a kernel with a fault. The judge sees only the inputs and its output.\n");
    moebit_error error;
    moebit_context *context = NULL;
    moebit_file *results = NULL;
    moebit_judgement *judgement = NULL;
    bool fine = moebit_context_create(NULL, &context, &error) == MOEBIT_OK &&
                add_faulty_output(context, file, &results, &error) == MOEBIT_OK &&
                moebit_judge(context, file, NULL, &judgement, &error) == MOEBIT_OK;
    if (fine) {
        printf("%-8s %s\n", moebit_verdict_name(judgement->verdict), judgement->detail);
        fine = judgement->cause_count > 0;
    } else {
        fprintf(stderr, "demo: %s\n", error.message);
    }
    if (fine)
        printf("%-8s %s in %s: %s\n", "cause", judgement->causes[0]->id,
               judgement->causes[0]->stage, judgement->causes[0]->description);
    moebit_judgement_destroy(judgement);
    moebit_file_remove(file, "out.y");
    moebit_file_close(results);
    moebit_context_destroy(context);
    return fine;
}

int main(int argc, char **argv)
{
    moebit_generate_options options;
    moebit_generate_defaults(&options, sizeof options);
    options.shape = argc > 1 ? argv[1] : "qwen3-30b";
    options.tokens = argc > 2 ? strtoll(argv[2], NULL, 10) : 16;
    options.data = MOEBIT_DATA_OUTLIERS;

    demo d = {0};
    moebit_file *file = NULL;
    moebit_error error;
    bool fine = make_inputs(&d, &options, &file, &error) == MOEBIT_OK;
    if (!fine)
        fprintf(stderr, "demo: %s\n", error.message);
    fine = fine && compare_backends(&d, options.shape) && diagnose(file);
    moebit_file_close(file);
    return !fine;
}
