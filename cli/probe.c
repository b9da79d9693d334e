#include "cli/cli.h"

#include "io/output.h"
#include "io/text.h"
#include "probe/probe.h"

#include <limits.h>
#include <stdio.h>
#include <strings.h>

#define DEFAULT_FOLDER "moebit-probe"

typedef struct survey {
    const cli_args *args;
    const char *folder;
    probe_device device;
    probe_setup setup;
    probe_tally tally;
    char report[(PROBE_MAX_ITEMS + 2) * (PROBE_LINE_BYTES + 1)];
    size_t report_bytes;
} survey;

static bool begins_with(const char *name, const char *prefix)
{
    return strncasecmp(name, prefix, strlen(prefix)) == 0;
}

static bool is_selected(const cli_args *args, const probe_item *item)
{
    for (const cli_given *flag = args->flags; flag < args->flags + args->flag_count; flag++)
        if (strcmp(flag->name, "only") == 0 && begins_with(item->name, flag->value))
            return true;
    return !cli_has(args, "only");
}

static moebit_status check_selection(const cli_args *args, const probe_item *items, int count,
                                     moebit_error *error)
{
    for (const cli_given *flag = args->flags; flag < args->flags + args->flag_count; flag++) {
        char names[900] = "";
        bool known = strcmp(flag->name, "only") != 0;
        for (int i = 0; i < count; i++) {
            known |= begins_with(items[i].name, flag->value);
            moebit_list_append(names, sizeof names, items[i].name);
        }
        if (!known)
            return moebit_error_set(error, MOEBIT_INVALID,
                                    "--only (\"%.60s\") begins none of this GPU's probes: %s",
                                    flag->value, names);
    }
    return MOEBIT_OK;
}

static moebit_status path_in(const survey *run, const char *name, const char *suffix,
                             char path[PATH_MAX], moebit_error *error)
{
    if (snprintf(path, PATH_MAX, "%s/%s%s", run->folder, name, suffix) >= PATH_MAX)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "%.200s: the path is too long",
                                run->folder);
    return MOEBIT_OK;
}

/* The report is saved after every line, so that it outlives a probe that hangs. */
static moebit_status report(survey *run, const char *line, moebit_error *error)
{
    char path[PATH_MAX];
    if (!run->args->json)
        cli_print("%s", line);
    run->report_bytes += (size_t)snprintf(run->report + run->report_bytes,
                                          sizeof run->report - run->report_bytes, "%s\n", line);
    moebit_span text = {run->report, run->report_bytes};
    MOEBIT_PROPAGATE(path_in(run, "report", ".txt", path, error));
    return cli_about(path, moebit_write_whole(path, &text, 1, error), error);
}

static moebit_status publish(survey *run, const probe_item *item, const probe_finding *finding,
                             moebit_error *error)
{
    char path[PATH_MAX], line[PROBE_LINE_BYTES];
    MOEBIT_PROPAGATE(path_in(run, item->name, ".safetensors", path, error));
    if (finding->recording)
        MOEBIT_PROPAGATE(cli_about(path, moebit_file_save(finding->recording, path, error), error));
    else
        (void)remove(path); /* an earlier run's would pass for this one's */
    probe_describe_finding(item, finding, line);
    MOEBIT_PROPAGATE(report(run, line, error));
    if (!run->args->json)
        return MOEBIT_OK;
    json_t *object = probe_finding_json(item, finding);
    if (json_object_set_new(object, "file", cli_json_text(finding->recording ? path : NULL)) != 0) {
        json_decref(object);
        object = NULL;
    }
    return cli_print_json(object, error);
}

static moebit_status run_probe(survey *run, const probe_item *item, moebit_error *error)
{
    probe_finding finding;
    moebit_status status = probe_run(&run->setup, item, &finding, &run->tally, error);
    if (status == MOEBIT_OK)
        status = publish(run, item, &finding, error);
    moebit_file_close(finding.recording);
    return status;
}

static moebit_status open_contexts(survey *run, moebit_error *error)
{
    cli_args own = *run->args;
    MOEBIT_PROPAGATE(probe_open_gpu(&run->device, error));
    run->setup.device = &run->device;
    if (own.config.backend == MOEBIT_BACKEND_CUDA) /* it would be held against itself */
        own.config.backend = MOEBIT_BACKEND_CPU;
    return cli_open_context(&own, &run->setup.host, error);
}

static moebit_status run_all(survey *run, moebit_error *error)
{
    const cli_args *args = run->args;
    MOEBIT_PROPAGATE(cli_seed(args, &run->setup.seed, error));
    MOEBIT_PROPAGATE(open_contexts(run, error));

    probe_item items[PROBE_MAX_ITEMS];
    char line[PROBE_LINE_BYTES];
    int count = probe_list(run->device.capability, cli_has(args, "twins"), items);
    MOEBIT_PROPAGATE(check_selection(args, items, count, error));
    MOEBIT_PROPAGATE(cli_make_folder(run->folder, error));
    probe_describe_setup(&run->setup, line);
    MOEBIT_PROPAGATE(report(run, line, error));
    for (int i = 0; i < count; i++)
        if (is_selected(args, &items[i]))
            MOEBIT_PROPAGATE(run_probe(run, &items[i], error));
    probe_describe_tally(&run->setup, &run->tally, line);
    MOEBIT_PROPAGATE(report(run, line, error));
    cli_note("the recordings and report.txt are in %s", run->folder);
    return args->json ? cli_print_json(probe_tally_json(&run->setup, &run->tally), error)
                      : MOEBIT_OK;
}

static cli_exit judge(const probe_tally *tally)
{
    if (tally->outcomes[PROBE_DIFFERS])
        return CLI_CHECK_FAILED;
    return tally->outcomes[PROBE_FAILED] || !tally->outcomes[PROBE_AGREES] ? CLI_UNSUPPORTED
                                                                           : CLI_FINE;
}

static cli_exit run_command(const cli_args *args)
{
    moebit_error error;
    survey run = {.args = args, .folder = cli_text(args, "output", DEFAULT_FOLDER)};
    moebit_status status = run_all(&run, &error);
    moebit_context_destroy(run.setup.host);
    probe_close_gpu(&run.device);
    return status == MOEBIT_OK ? judge(&run.tally) : cli_finish(status, &error);
}

const cli_command cli_probe_command = {
    .name = "probe",
    .synopsis = "[-o DIR]",
    .summary = "measure this GPU's arithmetic, and hold it against the models",
    .flags =
        (const cli_flag[]){
            {"output", "DIR", "for the recordings and the report (default " DEFAULT_FOLDER ")"},
            {"only", "PREFIX", "only the probes whose names begin so; may be repeated"},
            {"twins", NULL, "also probe the software twins of Blackwell's instructions"},
            {"seed", "N", "default 0"},
            {0}},
    .run = run_command,
};
