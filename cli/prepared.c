/* moebit check --checkpoint: the stage before the kernel. */
#include "cli/checkpoint.h"

#include "validate/case/registry.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static bool has_results(const moebit_file *file)
{
    for (const moebit_entry *entry = NULL; (entry = moebit_file_next(file, entry));)
        if (moebit_is_output_name(entry->name))
            return true;
    return false;
}

static bool is_listed(const json_t *ids, const char *id)
{
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (strcmp(json_string_value(json_array_get(ids, i)), id) == 0)
            return true;
    return false;
}

static json_t *as_json(const char *path, moebit_verdict verdict, const char *detail,
                       const moebit_defects *defects)
{
    json_t *ids = json_array(), *items = json_array();
    bool complete = true;
    for (int64_t i = 0; i < defects->count && complete; i++) {
        const moebit_defect *defect = defects->items[i];
        complete = json_array_append_new(items, cli_defect_json(defect)) == 0 &&
                   (!*defect->id || is_listed(ids, defect->id) ||
                    json_array_append_new(ids, json_string(defect->id)) == 0);
    }
    json_t *all = json_pack("{s:o, s:s, s:s?, s:o, s:s, s:n, s:[], s:[], s:o}", "file",
                            cli_json_text(path), "verdict", moebit_verdict_name(verdict), "stage",
                            defects->count ? "prepare" : NULL, "causes", ids, "detail", detail,
                            "numerics", "hypotheses", "stages", "defects", items);
    if (!complete)
        json_decref(all);
    return complete ? all : NULL;
}

static moebit_status report(const cli_args *args, const char *path, const moebit_defects *defects,
                            bool settled, moebit_verdict verdict, moebit_error *error)
{
    char detail[128];
    snprintf(detail, sizeof detail, "the weights and scales of %" PRId64 " experts %s",
             defects->examined,
             defects->count ? "are not all the checkpoint's" : "are the checkpoint's");
    if (!settled) {
        cli_note("%s: %s", path, detail);
        return MOEBIT_OK;
    }
    if (args->json)
        return cli_print_json(as_json(path, verdict, detail, defects), error);
    cli_print("%-10s %s  %s", moebit_verdict_name(verdict), path, detail);
    cli_print_defects(defects, "  ");
    return MOEBIT_OK;
}

static moebit_status compare(const cli_args *args, moebit_checkpoint **checkpoint,
                             const moebit_file *file, moebit_defects **defects, moebit_error *error)
{
    const char *folder = cli_text(args, "checkpoint", NULL);
    moebit_checkpoint_options options;
    MOEBIT_PROPAGATE(cli_checkpoint_options(args, &options, error));
    if (!*checkpoint)
        MOEBIT_PROPAGATE(cli_open_checkpoint(args, folder, checkpoint, error));
    /* Whichever backend judges the results, this is work for the host. */
    cli_args host = *args;
    if (host.config.backend == MOEBIT_BACKEND_CUDA)
        moebit_context_defaults(&host.config, sizeof host.config);
    moebit_context *context = NULL;
    MOEBIT_PROPAGATE(cli_open_context(&host, &context, error));
    moebit_status status =
        moebit_checkpoint_compare(context, *checkpoint, file, &options, defects, error);
    moebit_context_destroy(context);
    return status;
}

moebit_status cli_check_prepared(const cli_args *args, moebit_checkpoint **checkpoint,
                                 const char *path, const moebit_file *file, bool *settled,
                                 moebit_verdict *verdict, moebit_error *error)
{
    *settled = false;
    if (!cli_has(args, "checkpoint"))
        return cli_has(args, "layer") || cli_has(args, "prefix") || cli_has(args, "channels") ||
                       cli_has(args, "family")
                   ? moebit_error_set(
                         error, MOEBIT_INVALID,
                         "--family, --layer, --prefix and --channels need --checkpoint")
                   : MOEBIT_OK;
    moebit_defects *defects = NULL;
    MOEBIT_PROPAGATE(compare(args, checkpoint, file, &defects, error));
    *settled = defects->count > 0 || !has_results(file);
    *verdict = defects->count > 0 ? MOEBIT_VERDICT_WRONG : MOEBIT_VERDICT_CONSISTENT;
    moebit_status status = report(args, path, defects, *settled, *verdict, error);
    moebit_defects_destroy(defects);
    return status;
}
