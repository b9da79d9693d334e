#include "cli/check_report.h"

#include "io/text.h"

#include <math.h>
#include <string.h>

#define SHOWN_CAUSES 3

static json_t *number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

static json_t *as_json(const char *path, const moebit_judgement *judgement)
{
    json_t *ids = json_array(), *hypotheses = json_array(), *stages = json_array();
    for (int i = 0; i < judgement->cause_count; i++) {
        const moebit_cause *cause = judgement->causes[i];
        ids = cli_json_with(ids, json_string(cause->id));
        hypotheses = cli_json_with(
            hypotheses,
            json_pack("{s:s, s:s, s:s, s:o, s:b, s:b}", "id", cause->id, "stage", cause->stage,
                      "description", cause->description, "distance", number(cause->distance),
                      "reproduces", cause->reproduces, "circumstantial", cause->circumstantial));
    }
    for (int i = 0; i < judgement->finding_count; i++) {
        const moebit_finding *at = judgement->findings[i];
        stages = cli_json_with(
            stages,
            json_pack("{s:s, s:s, s:s, s:s, s:I, s:I, s:o, s:o, s:o, s:s}", "result", at->result,
                      "source", at->source, "verdict", moebit_verdict_name(at->verdict), "numerics",
                      at->numerics, "rows", (json_int_t)at->rows, "wrong_rows",
                      (json_int_t)at->wrong_rows, "median", number(at->median), "worst",
                      number(at->worst), "slope", number(at->slope), "detail", at->detail));
    }
    return json_pack("{s:o, s:s, s:s?, s:o, s:s, s:s, s:o, s:o}", "file", cli_json_text(path),
                     "verdict", moebit_verdict_name(judgement->verdict), "stage", judgement->stage,
                     "causes", ids, "detail", judgement->detail, "numerics", judgement->numerics,
                     "hypotheses", hypotheses, "stages", stages);
}

static void print_evidence(const moebit_judgement *judgement)
{
    for (int i = 0; judgement->finding_count > 1 && i < judgement->finding_count; i++) {
        const moebit_finding *at = judgement->findings[i];
        cli_print("  stage    %-12s %-10s from %s", at->result, moebit_verdict_name(at->verdict),
                  at->source);
    }
    for (int i = 0; i < judgement->cause_count && i < SHOWN_CAUSES; i++) {
        const moebit_cause *cause = judgement->causes[i];
        if (cause->circumstantial)
            cli_print("  cause    %s in %s: %s (a guess from which tokens are wrong)", cause->id,
                      cause->stage, cause->description);
        else
            cli_print("  cause    %s in %s: %s (%s; distance left %.2g)", cause->id, cause->stage,
                      cause->description, cause->reproduces ? "reproduces it" : "explains a part",
                      cause->distance);
    }
    if (judgement->verdict == MOEBIT_VERDICT_WRONG && judgement->cause_count == 0 &&
        judgement->finding_count > 0)
        cli_print("  cause    none in the catalogue");
}

static void print_advice(const moebit_judgement *judgement, const char *op)
{
    bool layer = moebit_same_word(op, "moe");
    bool explained = judgement->cause_count > 0 && judgement->causes[0]->reproduces;
    bool other_experts = judgement->cause_count > 0 && strcmp(judgement->causes[0]->id, "P3") == 0;
    bool output_alone =
        judgement->finding_count == 1 && strcmp(judgement->findings[0]->result, "y") == 0;
    if (judgement->verdict == MOEBIT_VERDICT_UNDECIDED && (layer || moebit_same_word(op, "dot")))
        cli_print("  next     inputs from `moebit gen %s --strict` would decide",
                  layer ? "moe" : "dot");
    else if (layer && output_alone && other_experts)
        cli_print(
            "  next     store out.topk_ids: a router that picks other experts looks the same");
    else if (layer && output_alone && !explained)
        cli_print("  next     store out.gemm1, out.h or other intermediates to find the stage");
}

moebit_status cli_print_judgement(const cli_args *args, const char *path, const char *op,
                                  const moebit_judgement *judgement, moebit_error *error)
{
    if (args->json)
        return cli_print_json(as_json(path, judgement), error);
    const char *verdict = moebit_verdict_name(judgement->verdict);
    if (*judgement->detail)
        cli_print("%-10s %s  %s", verdict, path, judgement->detail);
    else
        cli_print("%-10s %s  under %s", verdict, path, judgement->numerics);
    if (judgement->verdict >= MOEBIT_VERDICT_UNDECIDED) {
        print_evidence(judgement);
        print_advice(judgement, op);
    }
    return MOEBIT_OK;
}
