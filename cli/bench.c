#include "cli/bench_exchange.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_ROWS 64
#define MAX_TOKENS (1 << 20)
#define ACT_FORMAT_KEY "act_format="

static const char *const operations[] = {
    [BENCH_MOE] = "moe",
    [BENCH_QUANTIZE] = "quantize",
    [BENCH_NORM_QUANTIZE] = "norm_quantize",
    [BENCH_FINALIZE_NORM] = "finalize_norm",
    [BENCH_DOT] = "dot",
    [BENCH_EXCHANGE] = "exchange",
};

typedef struct request {
    bench_options options;
    int64_t tokens[MAX_ROWS];
    int rows;
} request;

static bool multiplies(const bench_options *options)
{
    return options->operation == BENCH_MOE || options->operation == BENCH_DOT;
}

static moebit_status read_operation(const cli_args *args, bench_options *options,
                                    moebit_error *error)
{
    const char *name = cli_text(args, "op", "moe");
    for (size_t i = 0; i < sizeof operations / sizeof *operations; i++) {
        if (strcmp(name, operations[i]) == 0) {
            options->operation = (bench_operation)i;
            return MOEBIT_OK;
        }
    }
    return moebit_error_set(error, MOEBIT_INVALID,
                            "unknown --op \"%.60s\": use moe, quantize, norm_quantize, "
                            "finalize_norm, dot or exchange",
                            name);
}

/* --set takes act_format here, beside the numerics. */
static moebit_status read_settings(const cli_args *args, const moebit_context *context,
                                   bench_options *options, moebit_error *error)
{
    cli_args rest = *args;
    rest.flags = calloc((size_t)args->flag_count + 1, sizeof *rest.flags);
    if (!rest.flags)
        return moebit_error_memory(error);
    const size_t length = strlen(ACT_FORMAT_KEY);
    for (int i = 0; i < args->flag_count; i++) {
        const cli_given *flag = &args->flags[i];
        const bool ours =
            strcmp(flag->name, "set") == 0 && strncmp(flag->value, ACT_FORMAT_KEY, length) == 0;
        rest.flags[i] = ours ? (cli_given){"set act_format", flag->value + length} : *flag;
    }
    int format = (int)options->act_format;
    moebit_status status = cli_choice(&rest, "set act_format", "format", &format, error);
    if (status == MOEBIT_OK)
        status = cli_numerics(&rest, context, &options->numerics, error);
    options->act_format = (moebit_format)format;
    free(rest.flags);
    return status;
}

static moebit_status read_formats(const cli_args *args, const moebit_context *context,
                                  bench_options *options, moebit_error *error)
{
    int format = (int)options->shape.format;
    MOEBIT_PROPAGATE(cli_choice(args, "format", "format", &format, error));
    options->shape.format = options->act_format = (moebit_format)format;
    if (options->operation == BENCH_MOE || options->operation == BENCH_EXCHANGE)
        options->act_format = moebit_usual_act_format(options->shape.format);
    MOEBIT_PROPAGATE(read_settings(args, context, options, error));
    if (format == MOEBIT_FORMAT_NONE || options->act_format == MOEBIT_FORMAT_NONE)
        return moebit_error_set(error, MOEBIT_INVALID, "the format \"none\" cannot be timed");
    return MOEBIT_OK;
}

static moebit_status read_tokens(const cli_args *args, request *wanted, moebit_error *error)
{
    static const int64_t gpu_layer[] = {1, 16, 128, 1024, 8192}, cpu_layer[] = {1, 16, 128, 2048};
    const bool gpu = args->config.backend == MOEBIT_BACKEND_CUDA;
    wanted->rows = 1;
    if (args->config.backend == MOEBIT_BACKEND_REF) {
        wanted->tokens[0] = 1;
    } else if (wanted->options.operation == BENCH_EXCHANGE) {
        wanted->rows = 3;
        memcpy(wanted->tokens, cpu_layer, (size_t)wanted->rows * sizeof *cpu_layer);
    } else if (wanted->options.operation == BENCH_MOE) {
        const size_t bytes = gpu ? sizeof gpu_layer : sizeof cpu_layer;
        memcpy(wanted->tokens, gpu ? gpu_layer : cpu_layer, bytes);
        wanted->rows = (int)(bytes / sizeof(int64_t));
    } else {
        wanted->tokens[0] = wanted->options.operation == BENCH_DOT ? 512 : 8192;
    }
    MOEBIT_PROPAGATE(cli_integers(args, "tokens", 1, MAX_TOKENS, wanted->tokens, MAX_ROWS,
                                  &wanted->rows, error));
    for (int i = 0; i < wanted->rows; i++)
        if (wanted->tokens[i] > wanted->options.most_tokens)
            wanted->options.most_tokens = wanted->tokens[i];
    return MOEBIT_OK;
}

static void notice(const char *text)
{
    cli_note("%s", text);
}

static moebit_status read_request(const cli_args *args, const moebit_context *context,
                                  request *wanted, moebit_error *error)
{
    bench_options *options = &wanted->options;
    int64_t rounds = 0;
    MOEBIT_PROPAGATE(read_operation(args, options, error));
    const char *shape = cli_text(args, "shape", multiplies(options) ? "qwen3-30b" : "deepseek-ep8");
    MOEBIT_PROPAGATE(moebit_shape_parse(shape, &options->shape, error));
    MOEBIT_PROPAGATE(read_formats(args, context, options, error));
    MOEBIT_PROPAGATE(cli_integer(args, "rounds", 1, 100, &rounds, error));
    options->rounds = (int32_t)rounds;
    options->outliers = cli_has(args, "outliers");
    options->skewed = cli_has(args, "skewed");
    options->baselines = !cli_has(args, "no-baselines");
    options->blas_kernel = cli_text(args, "blas-kernel", NULL);
    options->notice = notice;
    return read_tokens(args, wanted, error);
}

static json_t *measured(double value)
{
    return value > 0 ? json_real(value) : json_null();
}

static moebit_status print_json(const moebit_context *context, const bench_options *options,
                                const bench_row *row, moebit_error *error)
{
    const moebit_context_config *settings = moebit_context_settings(context);
    json_t *baselines =
        row->baseline ? json_pack("{sf}", row->baseline, row->baseline_us) : json_object();
    return cli_print_json(
        json_pack("{so sI ss ss sf so so ss ss ss so so so so sb}", "shape",
                  cli_json_text(options->shape.name), "tokens", (json_int_t)row->tokens, "backend",
                  moebit_choice_name("backend", (int)settings->backend), "numerics",
                  moebit_choice_name("preset", (int)options->numerics.preset), "us", row->us,
                  "floor_us", measured(row->floor_us), "baselines", baselines, "op",
                  operations[options->operation], "format",
                  moebit_choice_name("format", (int)options->shape.format), "act_format",
                  moebit_choice_name("format", (int)options->act_format), "device",
                  cli_json_text(moebit_context_describe(context)), "blas_kernel",
                  cli_json_text(row->blas_kernel), "bandwidth_gb_s",
                  measured(row->bytes_per_us / 1e3), "cublas_tflop_s",
                  measured(row->multiply_adds_per_us * 2e-6), "identical", row->wrong_token < 0),
        error);
}

static void print_heading(const moebit_context *context, const bench_options *options,
                          const bench_row *row)
{
    cli_print("%s, %s, %s x %s, %s numerics%s%s", operations[options->operation],
              options->shape.name, moebit_choice_name("format", (int)options->act_format),
              moebit_choice_name("format", (int)options->shape.format),
              moebit_choice_name("preset", (int)options->numerics.preset),
              options->outliers ? ", outliers" : "", options->skewed ? ", skewed" : "");
    cli_print("%s", moebit_context_describe(context));
    if (row->blas_kernel)
        cli_print("OpenBLAS kernel: %s", row->blas_kernel);
    if (row->multiply_adds_per_us > 0)
        cli_print("cuBLAS rate: %.0f TFLOP/s", row->multiply_adds_per_us * 2e-6);
    cli_print("%7s %11s %10s %10s %8s %8s %11s %8s  bits", "tokens", "us",
              multiplies(options) ? "G MAC/s" : "G elem/s", "floor us", "x floor", "at GB/s",
              row->baseline ? row->baseline : "baseline", "speed-up");
}

static void print_row(const bench_row *row)
{
    char floor[64], baseline[64];
    if (row->floor_us > 0)
        snprintf(floor, sizeof floor, "%10.1f %8.2f %8.1f", row->floor_us, row->us / row->floor_us,
                 row->bytes_per_us / 1e3);
    else
        snprintf(floor, sizeof floor, "%10s %8s %8s", "-", "-", "-");
    if (row->baseline)
        snprintf(baseline, sizeof baseline, "%11.1f %8.2f", row->baseline_us,
                 row->baseline_us / row->us);
    else
        snprintf(baseline, sizeof baseline, "%11s %8s", "-", "-");
    const double work = row->multiply_adds > 0 ? row->multiply_adds : row->elements;
    cli_print("%7lld %11.1f %10.2f %s %s  %s %s on %lld", (long long)row->tokens, row->us,
              work / row->us / 1e3, floor, baseline, row->wrong_token < 0 ? "equal" : "DIFFER from",
              row->checked_against, (long long)row->checked_tokens);
}

static moebit_status measure_rows(const cli_args *args, const moebit_context *context,
                                  const request *wanted, bench_session *session, bool *identical,
                                  moebit_error *error)
{
    for (int i = 0; i < wanted->rows; i++) {
        bench_row row;
        MOEBIT_PROPAGATE(bench_measure(session, wanted->tokens[i], &row));
        if (args->json) {
            MOEBIT_PROPAGATE(print_json(context, &wanted->options, &row, error));
        } else {
            if (i == 0)
                print_heading(context, &wanted->options, &row);
            print_row(&row);
        }
        fflush(stdout);
        if (row.wrong_token >= 0) {
            cli_note("token %lld of %lld differs from the %s backend's", (long long)row.wrong_token,
                     (long long)row.tokens, row.checked_against);
            *identical = false;
        }
    }
    return MOEBIT_OK;
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
    cli_ranks ranks = {0};
    bench_session *session = NULL;
    request wanted = {0};
    bool identical = true;
    const bool exchanges = strcmp(cli_text(args, "op", ""), operations[BENCH_EXCHANGE]) == 0;
    moebit_status status =
        !exchanges && (cli_has(args, "ranks") || cli_has(args, "transport"))
            ? moebit_error_set(&error, MOEBIT_INVALID, "--ranks and --transport need --op exchange")
            : cli_open_ranks(args, exchanges, &ranks, &error);
    moebit_context *context = ranks.context;
    if (status == MOEBIT_OK)
        status = read_request(args, context, &wanted, &error);
    if (status == MOEBIT_OK && exchanges)
        status = cli_bench_exchange(args, &ranks, &wanted.options, wanted.tokens, wanted.rows,
                                    &identical, &error);
    if (status == MOEBIT_OK && !exchanges)
        status = bench_open(context, &wanted.options, &session, &error);
    if (status == MOEBIT_OK && !exchanges)
        status = measure_rows(args, context, &wanted, session, &identical, &error);
    bench_close(session);
    status = cli_close_ranks(&ranks, status, &error);
    return status == MOEBIT_OK && !identical ? CLI_CHECK_FAILED : cli_finish(status, &error);
}

static const cli_flag flags[] = {
    {"shape", "NAME", "the layer's sizes (default qwen3-30b; deepseek-ep8 without a GEMM)"},
    {"tokens", "N,N,...", "a row for each count"},
    {"op", "NAME", "moe (default), quantize, norm_quantize, finalize_norm, dot or exchange"},
    {"format", "F", "of the weights or a quantizer's output; see also --set act_format=F"},
    {"outliers", NULL, "make one channel in 256 fifty times as large"},
    {"skewed", NULL, "send every token to expert 0 and favour the low ids"},
    {"rounds", "N", "timings of each row (default: what fits a short time)"},
    {"no-baselines", NULL, "skip the floor and the baseline"},
    {"blas-kernel", "NAME", "OpenBLAS's kernel, such as Haswell (default the processor's best)"},
    CLI_RANK_FLAGS,
    {0},
};

const cli_command cli_bench_command = {
    "bench", "", "time the layer and check its bits", 0, 0, flags, run,
};
