#include "cli/bench_exchange.h"
#include "cli/bench_report.h"
#include "io/text.h"

#include <stdlib.h>
#include <string.h>

#define MAX_ROWS 64
#define MAX_TOKENS (1 << 20)
#define ACT_FORMAT_KEY "act_format="

typedef struct request {
    bench_options options;
    int64_t tokens[MAX_ROWS];
    int rows;
    bool sweeps;
} request;

static moebit_status read_operation(const cli_args *args, bench_options *options,
                                    moebit_error *error)
{
    int operation = BENCH_MOE;
    MOEBIT_PROPAGATE(moebit_parse_word("--op", cli_text(args, "op", "moe"), cli_bench_operations,
                                       &operation, error));
    options->operation = (bench_operation)operation;
    if (operation != BENCH_EXCHANGE && (cli_has(args, "ranks") || cli_has(args, "transport")))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "--ranks and --transport need --op exchange");
    return MOEBIT_OK;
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
    } else if (wanted->sweeps) {
        wanted->rows = 3;
        memcpy(wanted->tokens, (int64_t[]){1, 16, gpu ? 1024 : 512}, 3 * sizeof(int64_t));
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
    MOEBIT_PROPAGATE(cli_integers(args, "tokens", 1, MAX_TOKENS, wanted->tokens,
                                  wanted->sweeps ? BENCH_MAX_COUNTS : MAX_ROWS, &wanted->rows,
                                  error));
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
    const char *shape =
        cli_text(args, "shape", bench_multiplies(options) ? "qwen3-30b" : "deepseek-ep8");
    MOEBIT_PROPAGATE(moebit_shape_parse(shape, &options->shape, error));
    MOEBIT_PROPAGATE(read_formats(args, context, options, error));
    MOEBIT_PROPAGATE(cli_integer(args, "rounds", 1, 100, &rounds, error));
    options->rounds = (int32_t)rounds;
    options->outliers = cli_has(args, "outliers");
    options->skewed = cli_has(args, "skewed");
    options->baselines = !cli_has(args, "no-baselines");
    options->blas_kernel = cli_text(args, "blas-kernel", NULL);
    options->notice = notice;
    options->features = BENCH_PLAIN_FEATURES;
    return read_tokens(args, wanted, error);
}

static moebit_status measure_rows(const cli_args *args, const moebit_context *context,
                                  const request *wanted, bench_session *session, bool *identical,
                                  moebit_error *error)
{
    for (int i = 0; i < wanted->rows; i++) {
        bench_row row;
        MOEBIT_PROPAGATE(bench_measure(session, wanted->tokens[i], &row));
        MOEBIT_PROPAGATE(
            cli_report_bench_row(args, context, &wanted->options, &row, i == 0, error));
        if (row.wrong_token >= 0) {
            cli_note("token %lld of %lld differs from the %s backend's", (long long)row.wrong_token,
                     (long long)row.tokens, row.checked_against);
            *identical = false;
        }
    }
    return MOEBIT_OK;
}

static moebit_status read_sweep(const cli_args *args, request *wanted, moebit_error *error)
{
    static const char *const single[] = {"op",  "format",       "numerics",
                                         "set", "no-baselines", "blas-kernel"};
    wanted->sweeps = cli_has(args, "all") || cli_has(args, "rows");
    for (size_t i = 0; i < sizeof single / sizeof *single; i++)
        if (wanted->sweeps && cli_has(args, single[i]))
            return moebit_error_set(error, MOEBIT_INVALID, "--%s does not go with --all or --rows",
                                    single[i]);
    wanted->options.unchecked = wanted->sweeps && !cli_has(args, "check");
    return MOEBIT_OK;
}

static moebit_status run_sweep(const cli_args *args, moebit_context *context, const request *wanted,
                               bool *identical, moebit_error *error)
{
    bench_sweep sweep = {cli_text(args, "rows", NULL), wanted->tokens, wanted->rows, NULL, 0};
    moebit_status status = bench_run_sweep(context, &wanted->options, &sweep, error);
    if (status == MOEBIT_OK)
        status = cli_report_sweep(args, context, &sweep, error);
    for (int i = 0; i < sweep.layer_count; i++)
        *identical &= !sweep.layers[i].differs;
    free(sweep.layers);
    return status;
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
    cli_ranks ranks = {0};
    bench_session *session = NULL;
    request wanted = {0};
    bool identical = true;
    moebit_status status = read_operation(args, &wanted.options, &error);
    const bool exchanges = wanted.options.operation == BENCH_EXCHANGE;
    if (status == MOEBIT_OK)
        status = read_sweep(args, &wanted, &error);
    const bool single = !exchanges && !wanted.sweeps;
    if (status == MOEBIT_OK)
        status = cli_open_ranks(args, exchanges, &ranks, &error);
    moebit_context *context = ranks.context;
    if (status == MOEBIT_OK)
        status = read_request(args, context, &wanted, &error);
    if (status == MOEBIT_OK && exchanges)
        status = cli_bench_exchange(args, &ranks, &wanted.options, wanted.tokens, wanted.rows,
                                    &identical, &error);
    if (status == MOEBIT_OK && wanted.sweeps)
        status = run_sweep(args, context, &wanted, &identical, &error);
    if (status == MOEBIT_OK && single)
        status = bench_open(context, &wanted.options, &session, &error);
    if (status == MOEBIT_OK && single)
        status = measure_rows(args, context, &wanted, session, &identical, &error);
    bench_close(session);
    status = cli_close_ranks(&ranks, status, &error);
    return status == MOEBIT_OK && !identical ? CLI_CHECK_FAILED : cli_finish(status, &error);
}

static const cli_flag flags[] = {
    {"shape", "NAME",
     "or HIDDEN,INTERMEDIATE,EXPERTS,TOP_K (default qwen3-30b; deepseek-ep8 without a GEMM)"},
    {"tokens", "N,N,...", "a row for each count"},
    {"all", NULL, "time every format pair, preset and common option, and list the slowest first"},
    {"rows", "GLOB,...",
     "the same for these only, as in 'mxfp4/*/exact,nvfp4/nvfp4/hopper/gate=*'"},
    {"check", NULL, "with --all or --rows: compare each row's bits too"},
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
