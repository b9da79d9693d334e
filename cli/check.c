#include "cli/cli.h"

#include "moebit/case.h"
#include "validate/registry.h"
#include "validate/text.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct tally {
    const cli_args *args;
    moebit_context *context;
    int verdicts[MOEBIT_VERDICT_WRONG + 1];
    int failures[CLI_UNDECIDED + 1]; /* files that could not be judged, by exit status */
    int files;
} tally;

/* The directories being walked, so that a link back into one of them is not followed. */
typedef struct trail {
    const struct trail *parent;
    struct stat about;
} trail;

static moebit_status print_report(const tally *all, const char *path, const moebit_report *report,
                                  moebit_error *error)
{
    const char *verdict = moebit_verdict_name(report->verdict);
    if (all->args->json)
        return cli_print_json(json_pack("{s:o, s:s, s:s?, s:[], s:s}", "file", cli_json_text(path),
                                        "verdict", verdict, "stage", report->stage, "causes",
                                        "detail", report->detail),
                              error);
    cli_print("%-10s %s%s%s", verdict, path, *report->detail ? "  " : "", report->detail);
    return MOEBIT_OK;
}

static moebit_status judge(tally *all, const char *path, moebit_file *file, moebit_error *error)
{
    moebit_report report;
    moebit_report_defaults(&report, sizeof report);
    cli_warn_of_misspellings(file, path);
    MOEBIT_PROPAGATE(cli_override(all->args, all->context, file, error));
    MOEBIT_PROPAGATE(moebit_case_check(all->context, file, &report, error));
    MOEBIT_PROPAGATE(print_report(all, path, &report, error));
    all->verdicts[report.verdict]++;
    return MOEBIT_OK;
}

static void count(tally *all, const char *path, moebit_status status, moebit_error *error)
{
    all->failures[cli_finish(cli_about(path, status, error), error)]++;
    all->files++;
}

static void check_file(tally *all, const char *path, bool named)
{
    moebit_error error;
    moebit_file *file = NULL;
    moebit_status status = moebit_file_open(path, &file, &error);
    if (status == MOEBIT_OK && !named && !moebit_is_case(file))
        cli_note("%s: skipped, since it is not a case", path);
    else
        count(all, path, status == MOEBIT_OK ? judge(all, path, file, &error) : status, &error);
    moebit_file_close(file);
}

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static void check_path(tally *all, const char *path, const trail *parent);

static void check_directory(tally *all, const char *path, const trail *here)
{
    moebit_error error;
    struct dirent **entries = NULL;
    int total = scandir(path, &entries, is_visible, alphasort);
    if (total < 0)
        count(all, path,
              moebit_error_set(&error, MOEBIT_IO_ERROR, "cannot list: %s", strerror(errno)),
              &error);
    const char *separator = path[strlen(path) - 1] == '/' ? "" : "/";
    for (int i = 0; i < total; i++) {
        char *child = NULL;
        if (asprintf(&child, "%s%s%s", path, separator, entries[i]->d_name) < 0) {
            count(all, path, moebit_error_memory(&error), &error);
        } else {
            check_path(all, child, here);
            free(child);
        }
        free(entries[i]);
    }
    free((void *)entries);
}

static void check_path(tally *all, const char *path, const trail *parent)
{
    trail here = {.parent = parent};
    if (stat(path, &here.about) != 0 || !S_ISDIR(here.about.st_mode)) {
        const char *extension = strrchr(path, '.');
        if (!parent || (extension && moebit_same_word(extension, ".safetensors")))
            check_file(all, path, !parent);
        return;
    }
    for (const trail *at = parent; at; at = at->parent)
        if (at->about.st_dev == here.about.st_dev && at->about.st_ino == here.about.st_ino)
            return;
    int before = all->files;
    check_directory(all, path, &here);
    moebit_error error;
    if (!parent && all->files == before)
        count(all, path, moebit_error_set(&error, MOEBIT_INVALID, "this directory holds no case"),
              &error);
}

static cli_exit summarize(const tally *all)
{
    const int *verdicts = all->verdicts;
    if (all->files > 1)
        cli_note("%d identical, %d consistent, %d wrong, %d not judged",
                 verdicts[MOEBIT_VERDICT_IDENTICAL], verdicts[MOEBIT_VERDICT_CONSISTENT],
                 verdicts[MOEBIT_VERDICT_WRONG], all->files - all->failures[CLI_FINE]);
    if (all->failures[CLI_BAD_INPUT])
        return CLI_BAD_INPUT;
    if (verdicts[MOEBIT_VERDICT_WRONG])
        return CLI_CHECK_FAILED;
    if (all->failures[CLI_UNSUPPORTED])
        return CLI_UNSUPPORTED;
    return verdicts[MOEBIT_VERDICT_UNDECIDED] ? CLI_UNDECIDED : CLI_FINE;
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
    tally all = {.args = args};
    moebit_status status = cli_open_context(args, &all.context, &error);
    if (status != MOEBIT_OK)
        return cli_finish(status, &error);
    for (int i = 0; i < args->operand_count; i++)
        check_path(&all, args->operands[i], NULL);
    moebit_context_destroy(all.context);
    return summarize(&all);
}

const cli_command cli_check_command = {
    .name = "check",
    .synopsis = "CASE|DIR...",
    .summary = "judge the out.* tensors, by the file's `compare` rule if it has one",
    .min_operands = 1,
    .max_operands = INT_MAX,
    .run = run,
};
