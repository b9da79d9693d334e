#include "cli/bench_report.h"

#include <stdio.h>
#include <string.h>

const char *const cli_bench_operations[] = {
    [BENCH_MOE] = "moe",
    [BENCH_QUANTIZE] = "quantize",
    [BENCH_NORM_QUANTIZE] = "norm_quantize",
    [BENCH_FINALIZE_NORM] = "finalize_norm",
    [BENCH_DOT] = "dot",
    [BENCH_EXCHANGE] = "exchange",
    NULL,
};

static json_t *measured(double value)
{
    return value > 0 ? json_real(value) : json_null();
}

static json_t *row_json(const moebit_context *context, const bench_options *options,
                        const bench_row *row)
{
    const moebit_context_config *settings = moebit_context_settings(context);
    json_t *baselines =
        row->baseline ? json_pack("{sf}", row->baseline, row->baseline_us) : json_object();
    return json_pack("{so sI ss ss sf so so ss ss ss so so so so so}", "shape",
                     cli_json_text(options->shape.name), "tokens", (json_int_t)row->tokens,
                     "backend", moebit_choice_name("backend", (int)settings->backend), "numerics",
                     moebit_choice_name("preset", (int)options->numerics.preset), "us", row->us,
                     "floor_us", measured(row->floor_us), "baselines", baselines, "op",
                     cli_bench_operations[options->operation], "format",
                     moebit_choice_name("format", (int)options->shape.format), "act_format",
                     moebit_choice_name("format", (int)options->act_format), "device",
                     cli_json_text(moebit_context_describe(context)), "blas_kernel",
                     cli_json_text(row->blas_kernel), "bandwidth_gb_s",
                     measured(row->bytes_per_us / 1e3), "cublas_tflop_s",
                     measured(row->multiply_adds_per_us * 2e-6), "identical",
                     row->checked_against ? json_boolean(row->wrong_token < 0) : json_null());
}

static void print_heading(const moebit_context *context, const bench_options *options,
                          const bench_row *row)
{
    cli_print("%s, %s, %s x %s, %s numerics%s%s", cli_bench_operations[options->operation],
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
              bench_multiplies(options) ? "G MAC/s" : "G elem/s", "floor us", "x floor", "at GB/s",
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

moebit_status cli_report_bench_row(const cli_args *args, const moebit_context *context,
                                   const bench_options *options, const bench_row *row, bool first,
                                   moebit_error *error)
{
    if (args->json)
        return cli_print_json(row_json(context, options, row), error);
    if (first)
        print_heading(context, options, row);
    print_row(row);
    return MOEBIT_OK;
}

static moebit_status print_layer_json(const moebit_context *context, const bench_layer *layer,
                                      int counts, moebit_error *error)
{
    for (int i = 0; i < counts; i++) {
        json_t *row = row_json(context, &layer->options, &layer->rows[i]);
        json_t *more = json_pack("{ss sf}", "row", layer->name, "ratio", layer->ratios[i]);
        if (json_object_update_new(row, more) != 0) {
            json_decref(row);
            row = NULL;
        }
        MOEBIT_PROPAGATE(cli_print_json(row, error));
    }
    return MOEBIT_OK;
}

moebit_status cli_report_sweep(const cli_args *args, const moebit_context *context,
                               const bench_sweep *sweep, moebit_error *error)
{
    if (args->json) {
        for (int i = 0; i < sweep->layer_count; i++)
            MOEBIT_PROPAGATE(print_layer_json(context, &sweep->layers[i], sweep->counts, error));
        return MOEBIT_OK;
    }
    char cells[64 * BENCH_MAX_COUNTS] = "";
    for (int j = 0; j < sweep->counts; j++)
        snprintf(cells + strlen(cells), 64, " |%5lld tokens, us x plain x floor",
                 (long long)sweep->tokens[j]);
    cli_print("%s", moebit_context_describe(context));
    cli_print("x plain is over nvfp4/nvfp4/%s, and x floor over the time to read the weights",
              moebit_choice_name("preset", (int)moebit_context_native_preset(context)));
    cli_print("%-52s%s", "weights/tokens/preset/option", cells);
    int equal = 0;
    for (int i = 0; i < sweep->layer_count; i++) {
        const bench_layer *layer = &sweep->layers[i];
        equal += !layer->differs;
        *cells = 0;
        for (int j = 0; j < sweep->counts; j++) {
            const bench_row *row = &layer->rows[j];
            snprintf(cells + strlen(cells), 64, " |%16.1f %7.2f %7.1f", row->us, layer->ratios[j],
                     row->us / row->floor_us);
        }
        cli_print("%-52s%s%s", layer->name, cells, layer->differs ? "  BITS DIFFER" : "");
    }
    const char *against = sweep->layers[0].rows[0].checked_against;
    if (against)
        cli_print("%d of %d rows equal %s on a sample of their tokens", equal, sweep->layer_count,
                  against);
    return MOEBIT_OK;
}
