#include "cli/bench_exchange.h"

#include "bench/exchange.h"
#include "validate/case/staging.h"

#include <stdio.h>

#define USUAL_RANKS 8

static double bytes_per_token(const bench_exchange_row *row)
{
    return (double)(row->dispatch_bytes + row->combine_bytes) / (double)row->tokens;
}

static moebit_status print_json(const moebit_context *context, const moebit_comm_config *config,
                                const bench_options *options, const bench_exchange_row *row,
                                moebit_error *error)
{
    const moebit_backend backend = moebit_context_settings(context)->backend;
    return cli_print_json(
        json_pack("{so sI ss ss sf sn s{} ss ss ss so si ss sf sf sI sI sf sb}", "shape",
                  cli_json_text(options->shape.name), "tokens", (json_int_t)row->tokens, "backend",
                  moebit_choice_name("backend", (int)backend), "numerics",
                  moebit_choice_name("preset", (int)options->numerics.preset), "us",
                  row->dispatch_us + row->combine_us, "floor_us", "baselines", "op", "exchange",
                  "format", moebit_choice_name("format", (int)options->shape.format), "act_format",
                  moebit_choice_name("format", (int)options->act_format), "device",
                  cli_json_text(moebit_context_describe(context)), "ranks", config->ranks,
                  "transport", moebit_choice_name("transport", (int)config->transport),
                  "dispatch_us", row->dispatch_us, "combine_us", row->combine_us, "dispatch_bytes",
                  (json_int_t)row->dispatch_bytes, "combine_bytes", (json_int_t)row->combine_bytes,
                  "bytes_per_token", bytes_per_token(row), "identical", row->identical),
        error);
}

static void print_heading(const moebit_context *context, const moebit_comm_config *config,
                          const bench_options *options)
{
    cli_print("exchange, %s, %s tokens, %d ranks, %s%s", options->shape.name,
              moebit_choice_name("format", (int)options->act_format), config->ranks,
              moebit_choice_name("transport", (int)config->transport),
              config->transport == MOEBIT_TRANSPORT_EMULATED ? " (times are of all ranks)" : "");
    cli_print("%s", moebit_context_describe(context));
    cli_print("%7s %12s %12s %12s %12s %12s  rows", "tokens", "dispatch us", "bytes out",
              "combine us", "bytes back", "bytes/token");
}

static void print_row(const bench_exchange_row *row)
{
    cli_print("%7lld %12.1f %12lld %12.1f %12lld %12.0f  %s", (long long)row->tokens,
              row->dispatch_us, (long long)row->dispatch_bytes, row->combine_us,
              (long long)row->combine_bytes, bytes_per_token(row),
              row->identical ? "equal" : "DIFFER");
}

moebit_status cli_bench_exchange(const cli_args *args, const cli_ranks *ranks,
                                 const bench_options *options, const int64_t *tokens, int rows,
                                 bool *identical, moebit_error *error)
{
    moebit_context *context = ranks->context;
    moebit_comm *comms[MOEBIT_MAX_COMM_RANKS] = {ranks->comm};
    const int32_t count = ranks->comm ? 1 : ranks->count ? ranks->count : USUAL_RANKS;
    if (options->skewed || options->outliers)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "--skewed and --outliers do not apply to --op exchange");
    if (!ranks->comm)
        MOEBIT_PROPAGATE(
            moebit_context_status(context, moebit_comm_emulate(context, count, comms), error));
    const moebit_comm_config *config = moebit_comm_settings(comms[0]);
    moebit_status status = MOEBIT_OK;
    for (int i = 0; i < rows && status == MOEBIT_OK; i++) {
        bench_exchange_row row = {.tokens = tokens[i]};
        status = bench_exchange(context, comms, count, options, &row, error);
        *identical &= row.identical;
        if (status != MOEBIT_OK || config->rank != 0)
            continue;
        if (!row.identical)
            cli_note("the rows of %lld tokens are not those that were sent", (long long)row.tokens);
        if (args->json) {
            status = print_json(context, config, options, &row, error);
        } else {
            if (i == 0)
                print_heading(context, config, options);
            print_row(&row);
        }
        fflush(stdout);
    }
    for (int32_t i = 0; i < count && !ranks->comm; i++)
        moebit_comm_destroy(comms[i]);
    return status;
}
