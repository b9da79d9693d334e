/* Findings as lines of text and as JSON. */
#include "probe/probe.h"

#include "io/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

static const char *const outcome_names[] = {"agrees", "differs", "skipped", "failed"};

static const struct {
    const char *key, *letter;
} parameter_names[] = {{"products", "G"},
                       {"term_products", "T"},
                       {"grid_bits", "F"},
                       {"result_bits", "P"},
                       {"least_exponent", "Z"}};

static const char *rule_name(moebit_reading reading)
{
    if (reading == MOEBIT_READ_AS_FP16)
        return "lowered";
    return reading == MOEBIT_READ_GROUPED ? "groups" : "products";
}

static const char *model_name(int model)
{
    return moebit_choice_name("accumulate", model);
}

static bool was_fitted(const probe_item *item, const probe_finding *finding)
{
    return item->kind == PROBE_INSTRUCTION && finding->recording;
}

static void append(char line[PROBE_LINE_BYTES], const char *format, ...) MOEBIT_FORMAT_STRING(2);
static void append(char line[PROBE_LINE_BYTES], const char *format, ...)
{
    size_t used = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + used, PROBE_LINE_BYTES - used, format, arguments);
    va_end(arguments);
}

static void append_models(char line[PROBE_LINE_BYTES], unsigned models)
{
    char list[128] = "";
    for (int model = 0; models >> model; model++)
        if (models & PROBE_MODEL_BIT(model))
            moebit_list_append(list, sizeof list, model_name(model));
    append(line, "%s", models ? list : "no model");
}

static void append_fit(char line[PROBE_LINE_BYTES], const probe_fit *fit)
{
    append(line, "; %s%s", fit->misses ? "no parameters fit, nearest: " : "",
           rule_name(fit->reading));
    for (int i = 0; i < PROBE_PARAMETER_COUNT; i++)
        if (fit->pinned[i])
            append(line, " %s=%d", parameter_names[i].letter, fit->values[i]);
    if (fit->misses)
        append(line, " with %" PRId64 " misses", fit->misses);
}

void probe_describe_setup(const probe_setup *setup, char line[PROBE_LINE_BYTES])
{
    snprintf(line, PROBE_LINE_BYTES, "moebit %s, seed %" PRIu64 ": %s", moebit_version(),
             setup->seed, setup->device->description);
}

void probe_describe_finding(const probe_item *item, const probe_finding *finding,
                            char line[PROBE_LINE_BYTES])
{
    snprintf(line, PROBE_LINE_BYTES, "%-8s %-25s ", outcome_names[finding->outcome], item->name);
    if (was_fitted(item, finding)) {
        append_models(line, finding->models);
        append_fit(line, &finding->fit);
    } else if (finding->recording) {
        append(line, "%" PRId64 " of %" PRId64 " results are the same",
               finding->samples - finding->differing, finding->samples);
    }
    append(line, "%s%s", finding->recording && *finding->detail ? "; " : "", finding->detail);
}

void probe_describe_tally(const probe_setup *setup, const probe_tally *tally,
                          char line[PROBE_LINE_BYTES])
{
    const int *counts = tally->outcomes;
    snprintf(line, PROBE_LINE_BYTES, "%d agree, %d differ, %d skipped, %d failed.",
             counts[PROBE_AGREES], counts[PROBE_DIFFERS], counts[PROBE_SKIPPED],
             counts[PROBE_FAILED]);
    if (!tally->instructions)
        return;
    append(line, " The tensor cores follow ");
    append_models(line, tally->models);
    append(line, "; moebit expects %s.",
           model_name((int)probe_expected_model(setup->device->capability)));
    if (tally->fp4_term_products)
        append(line, " Without c, the FP4 adder cuts sums of %d products.",
               tally->fp4_term_products);
}

static json_t *models_json(unsigned models)
{
    json_t *names = json_array();
    for (int model = 0; models >> model; model++) {
        if (models & PROBE_MODEL_BIT(model) &&
            json_array_append_new(names, json_string(model_name(model))) != 0) {
            json_decref(names);
            return NULL;
        }
    }
    return names;
}

static json_t *fit_json(const probe_fit *fit)
{
    json_t *object =
        json_pack("{s:s, s:I}", "rule", rule_name(fit->reading), "misses", (json_int_t)fit->misses);
    for (int i = 0; i < PROBE_PARAMETER_COUNT; i++) {
        json_t *value = fit->pinned[i] ? json_integer(fit->values[i]) : json_null();
        if (json_object_set_new(object, parameter_names[i].key, value) != 0) {
            json_decref(object);
            return NULL;
        }
    }
    return object;
}

json_t *probe_finding_json(const probe_item *item, const probe_finding *finding)
{
    bool fitted = was_fitted(item, finding);
    return json_pack("{s:s, s:s, s:b, s:I, s:I, s:o, s:o, s:s}", "probe", item->name, "outcome",
                     outcome_names[finding->outcome], "twin", item->twin, "samples",
                     (json_int_t)finding->samples, "differing", (json_int_t)finding->differing,
                     "accumulate", fitted ? models_json(finding->models) : json_null(),
                     "parameters", fitted ? fit_json(&finding->fit) : json_null(), "detail",
                     finding->detail);
}

json_t *probe_tally_json(const probe_setup *setup, const probe_tally *tally)
{
    const int *counts = tally->outcomes;
    return json_pack("{s:s, s:s, s:I, s:o, s:s, s:i, s:i, s:i, s:i}", "version", moebit_version(),
                     "device", setup->device->description, "seed", (json_int_t)setup->seed,
                     "accumulate", tally->instructions ? models_json(tally->models) : json_null(),
                     "expected", model_name((int)probe_expected_model(setup->device->capability)),
                     "agreed", counts[PROBE_AGREES], "differed", counts[PROBE_DIFFERS], "skipped",
                     counts[PROBE_SKIPPED], "failed", counts[PROBE_FAILED]);
}
