#include "cli/cli.h"

#include "cli/archive.h"
#include "cli/check_report.h"
#include "cli/checkpoint.h"
#include "io/safetensors.h"
#include "io/text.h"
#include "validate/case/case_keys.h"
#include "validate/case/inputs.h"
#include "validate/case/registry.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#define PROGRESS_SECONDS 4

typedef struct tally {
    const cli_args *args;
    moebit_context *context;
    moebit_checkpoint *checkpoint; /* of --checkpoint, once it is open */
    int verdicts[MOEBIT_VERDICT_WRONG + 1];
    int failures[CLI_UNDECIDED + 1]; /* files that could not be judged, by exit status */
    int files;
    bool failed_step;           /* of an archive */
    bool several;               /* cases, of which each may read only some of the overrides */
    uint64_t passed_over, read; /* a bit for each key of the numerics that --set gives */
    int declined;               /* beside those */
    const char *path;           /* of the case in hand */
    time_t last_heard;
    moebit_judgement **judgements; /* with their titles, for the page; notes have no findings */
    char **titles;
    size_t kept;
} tally;

/* The directories being walked, so that a link back into one of them is not followed. */
typedef struct trail {
    const struct trail *parent;
    struct stat about;
} trail;

/* A line now and then, once a case has taken long. */
static void show_progress(void *user, const char *task, int64_t computations)
{
    tally *all = user;
    if (difftime(time(NULL), all->last_heard) < PROGRESS_SECONDS)
        return;
    all->last_heard = time(NULL);
    cli_note("%s: %s (%" PRId64 " computations so far)", all->path, task, computations);
}

static void release(moebit_judgement *judgement)
{
    if (judgement->findings)
        moebit_judgement_destroy(judgement);
    else
        free(judgement);
}

/* Takes over the judgement, for the page. */
static moebit_status keep(tally *all, moebit_judgement *judgement, moebit_error *error)
{
    size_t bytes = (all->kept + 1) * sizeof(void *);
    moebit_judgement **judgements = (moebit_judgement **)realloc((void *)all->judgements, bytes);
    all->judgements = judgements ? judgements : all->judgements;
    char **titles = (char **)realloc((void *)all->titles, bytes);
    all->titles = titles ? titles : all->titles;
    char *title = judgements && titles ? strdup(all->path) : NULL;
    if (!title) {
        release(judgement);
        return moebit_error_memory(error);
    }
    all->titles[all->kept] = title;
    all->judgements[all->kept++] = judgement;
    return MOEBIT_OK;
}

/* A line on the page for a file that has no judgement. It was not judged if `numerics` is NULL. */
static moebit_status keep_note(tally *all, moebit_verdict verdict, const char *numerics,
                               const char *text, moebit_error *error)
{
    if (!cli_has(all->args, "html"))
        return MOEBIT_OK;
    size_t bytes = strlen(text) + 1;
    moebit_judgement *note = malloc(sizeof *note + bytes);
    if (!note)
        return moebit_error_memory(error);
    *note = (moebit_judgement){
        .verdict = verdict, .numerics = numerics, .detail = memcpy(note + 1, text, bytes)};
    return keep(all, note, error);
}

/* --set describes a kernel, so among several cases an override holds for those that read it. */
static moebit_status override(tally *all, moebit_file *file, moebit_error *error)
{
    moebit_file *before = NULL, *given = NULL;
    if (!all->several || !cli_has(all->args, "set"))
        return cli_override(all->args, all->context, file, error);
    moebit_status status = moebit_file_alias(file, &before, error);
    if (status == MOEBIT_OK)
        status = cli_override(all->args, all->context, file, error);
    if (status == MOEBIT_OK)
        status = moebit_file_alias(file, &given, error);
    if (status == MOEBIT_OK)
        status = moebit_remove_unread_overrides(file, before, error);
    const char *key = NULL;
    for (int i = 0; status == MOEBIT_OK && (key = moebit_numerics_key(i)); i++)
        if (moebit_file_get(given, key))
            *(moebit_file_get(file, key) ? &all->read : &all->passed_over) |= UINT64_C(1) << i;
    moebit_file_close(before);
    moebit_file_close(given);
    return status;
}

static moebit_status judge(tally *all, const char *path, moebit_file *file, moebit_error *error)
{
    moebit_judge_options options;
    moebit_judge_defaults(&options, sizeof options);
    options.exact = cli_has(all->args, "exact");
    options.progress = show_progress;
    options.user = all;
    all->path = path;
    all->last_heard = time(NULL);
    MOEBIT_PROPAGATE(override(all, file, error));
    bool settled = false;
    moebit_verdict verdict = MOEBIT_VERDICT_WRONG;
    MOEBIT_PROPAGATE(
        cli_check_prepared(all->args, &all->checkpoint, path, file, &settled, &verdict, error));
    if (settled) {
        all->verdicts[verdict]++;
        return keep_note(all, verdict, "", "Only its weights were compared with the checkpoint.",
                         error);
    }
    moebit_judgement *judgement = NULL;
    MOEBIT_PROPAGATE(moebit_judge(all->context, file, &options, &judgement, error));
    all->verdicts[judgement->verdict]++;
    moebit_status status =
        cli_print_judgement(all->args, path, moebit_file_get(file, "op"), judgement, error);
    if (status == MOEBIT_OK && cli_has(all->args, "html"))
        return keep(all, judgement, error);
    moebit_judgement_destroy(judgement);
    return status;
}

static void save_page(tally *all)
{
    moebit_error error;
    const char *path = cli_text(all->args, "html", NULL);
    if (all->kept > 0) {
        moebit_status status =
            moebit_judgement_save_html((const moebit_judgement *const *)all->judgements,
                                       (const char *const *)all->titles, all->kept, path, &error);
        if (status != MOEBIT_OK)
            all->failures[cli_finish(cli_about(path, status, &error), &error)]++;
    }
    for (size_t i = 0; i < all->kept; i++) {
        release(all->judgements[i]);
        free(all->titles[i]);
    }
    free((void *)all->judgements);
    free((void *)all->titles);
}

static void count(tally *all, const char *path, moebit_status status, moebit_error *error)
{
    moebit_error lost;
    all->path = path;
    if (status != MOEBIT_OK)
        (void)cli_finish(keep_note(all, MOEBIT_VERDICT_UNDECIDED, NULL, error->message, &lost),
                         &lost);
    if (status != MOEBIT_OK && all->args->json)
        (void)cli_print_json(json_pack("{s:o, s:n, s:o}", "file", cli_json_text(path), "verdict",
                                       "detail", cli_json_text(error->message)),
                             &lost);
    all->failures[cli_finish(cli_about(path, status, error), error)]++;
    all->files++;
}

static bool holds_results(const moebit_file *file)
{
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        if (moebit_is_output_name(at->name) || strcmp(at->name, "y") == 0)
            return true;
    return false;
}

/* Saving a case's tensors anew loses its metadata, and its results must not go unseen for that. */
static bool may_be_case(const moebit_file *file)
{
    return holds_results(file) || moebit_is_case(file) || moebit_file_get(file, CLI_ARCHIVE_KEY);
}

static void note_declined(tally *all, const char *path, const char *reason)
{
    moebit_error error;
    char detail[256];
    snprintf(detail, sizeof detail, "the kernel declines it: %.200s", reason);
    all->path = path;
    all->declined++;
    moebit_status status = keep_note(all, MOEBIT_VERDICT_UNDECIDED, NULL, detail, &error);
    if (status == MOEBIT_OK && all->args->json)
        status =
            cli_print_json(json_pack("{s:o, s:n, s:o, s:b}", "file", cli_json_text(path), "verdict",
                                     "detail", cli_json_text(detail), "declined", 1),
                           &error);
    else if (status == MOEBIT_OK)
        cli_print("%-10s %s: %s", "declined", path, reason);
    if (status != MOEBIT_OK)
        count(all, path, status, &error);
}

static bool has_case_name(const char *path)
{
    const char *extension = strrchr(path, '.');
    return extension && moebit_same_word(extension, ".safetensors");
}

static void check_member(tally *all, const char *archive, const moebit_entry *member)
{
    moebit_error error;
    moebit_file *file = NULL;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", archive, member->name);
    moebit_status status = moebit_file_open_bytes(member->data, member->bytes, &file, &error);
    count(all, path, status == MOEBIT_OK ? judge(all, path, file, &error) : status, &error);
    moebit_file_close(file);
}

/* A step that traps or times out leaves no case to show it. */
static moebit_status check_step(tally *all, const moebit_file *archive, const char *step,
                                moebit_error *error)
{
    char name[NAME_MAX];
    snprintf(name, sizeof name, "%.100s.txt", step);
    const moebit_entry *log = moebit_file_find(archive, name);
    const char *outcome = moebit_file_get(archive, step);
    if (!log || !outcome)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED, "the report ended before %.100s did",
                                step);
    if (!all->args->json)
        cli_print_log(log);
    if (strcmp(outcome, CLI_STEP_PASSED) == 0 || strcmp(outcome, CLI_STEP_SKIPPED) == 0)
        return MOEBIT_OK;
    all->failed_step |= strcmp(outcome, CLI_STEP_INCOMPLETE) != 0;
    return moebit_error_set(error, MOEBIT_UNSUPPORTED, "%.100s: %.100s", step, outcome);
}

static void check_steps(tally *all, const char *path, const moebit_file *archive)
{
    moebit_error error;
    const char *listed = moebit_file_get(archive, CLI_ARCHIVE_STEPS_KEY);
    if (!listed) {
        count(all, path, moebit_error_set(&error, MOEBIT_INVALID, "this archive lists no steps"),
              &error);
        return;
    }
    char step[101];
    for (int length = 0; sscanf(listed, "%100s%n", step, &length) == 1; listed += length) {
        const moebit_status status = check_step(all, archive, step, &error);
        if (status != MOEBIT_OK)
            count(all, path, status, &error);
    }
}

static void check_archive(tally *all, const char *path, const moebit_file *archive)
{
    moebit_error error;
    const char *version = moebit_file_get(archive, CLI_ARCHIVE_KEY);
    if (strcmp(version, CLI_ARCHIVE_VERSION) != 0) {
        count(all, path,
              moebit_error_set(&error, MOEBIT_UNSUPPORTED,
                               CLI_ARCHIVE_KEY " (\"%.40s\") is of a later release", version),
              &error);
        return;
    }
    const int before = all->files;
    all->several = true;
    check_steps(all, path, archive);
    for (const moebit_entry *at = NULL; (at = moebit_file_next(archive, at));)
        if (has_case_name(at->name))
            check_member(all, path, at);
    if (all->files == before)
        count(all, path, moebit_error_set(&error, MOEBIT_INVALID, "this archive holds no case"),
              &error);
}

static void check_file(tally *all, const char *path, bool named)
{
    moebit_error error;
    moebit_file *file = NULL;
    moebit_status status = moebit_file_open(path, &file, &error);
    if (status == MOEBIT_OK && moebit_file_get(file, CLI_ARCHIVE_KEY))
        check_archive(all, path, file);
    else if (status == MOEBIT_OK && moebit_file_get(file, MOEBIT_DECLINED_KEY) &&
             !holds_results(file))
        note_declined(all, path, moebit_file_get(file, MOEBIT_DECLINED_KEY));
    else if (status == MOEBIT_OK && !named && !may_be_case(file))
        cli_note("%s: skipped, since it is not a case", path);
    else
        count(all, path, status == MOEBIT_OK ? judge(all, path, file, &error) : status, &error);
    moebit_file_close(file);
}

/* macOS keeps a file's attributes under its name behind "._". */
static int is_listed(const struct dirent *entry)
{
    const char *name = entry->d_name;
    return name[0] != '.' || (name[1] != '_' && has_case_name(name));
}

static bool holds_case(const char *path)
{
    moebit_file *file = NULL;
    bool holds = moebit_file_open(path, &file, NULL) == MOEBIT_OK && may_be_case(file);
    moebit_file_close(file);
    return holds;
}

static void check_path(tally *all, const char *path, const trail *parent);

static void check_directory(tally *all, const char *path, const trail *here)
{
    moebit_error error;
    struct dirent **entries = NULL;
    int total = scandir(path, &entries, is_listed, alphasort);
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
        if (!parent || has_case_name(path) || holds_case(path))
            check_file(all, path, !parent);
        return;
    }
    for (const trail *at = parent; at; at = at->parent)
        if (at->about.st_dev == here.about.st_dev && at->about.st_ino == here.about.st_ino)
            return;
    int before = all->files + all->declined;
    all->several = true;
    check_directory(all, path, &here);
    moebit_error error;
    if (!parent && all->files + all->declined == before)
        count(all, path, moebit_error_set(&error, MOEBIT_INVALID, "this directory holds no case"),
              &error);
}

static cli_exit summarize(const tally *all)
{
    const int *verdicts = all->verdicts;
    char declined[32] = "";
    if (all->declined)
        snprintf(declined, sizeof declined, ", %d declined", all->declined);
    if (all->files == 0) {
        cli_note("nothing was judged, since the kernel declines every case");
        return CLI_BAD_INPUT;
    }
    if (all->files + all->declined > 1)
        cli_note("%d identical, %d consistent, %d undecided, %d wrong, %d not judged%s",
                 verdicts[MOEBIT_VERDICT_IDENTICAL], verdicts[MOEBIT_VERDICT_CONSISTENT],
                 verdicts[MOEBIT_VERDICT_UNDECIDED], verdicts[MOEBIT_VERDICT_WRONG],
                 all->files - all->failures[CLI_FINE], declined);
    const uint64_t unread = all->passed_over & ~all->read;
    for (int i = 0; moebit_numerics_key(i); i++)
        if (unread >> i & 1)
            cli_note("--set %s has no effect on any of these cases", moebit_numerics_key(i));
    if (all->failures[CLI_BAD_INPUT] || unread)
        return CLI_BAD_INPUT;
    if (verdicts[MOEBIT_VERDICT_WRONG] || all->failed_step)
        return CLI_CHECK_FAILED;
    if (all->failures[CLI_UNSUPPORTED])
        return CLI_UNSUPPORTED;
    return verdicts[MOEBIT_VERDICT_UNDECIDED] ? CLI_UNDECIDED : CLI_FINE;
}

/* `check --html *.safetensors` would replace the first case with the page. */
static moebit_status check_page_name(const cli_args *args, moebit_error *error)
{
    const char *path = cli_text(args, "html", "");
    if (has_case_name(path) || holds_case(path))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "--html (\"%.200s\") names a case; it takes the page to write",
                                path);
    return cli_protect(path, cli_text(args, "checkpoint", NULL), error);
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
    tally all = {.args = args, .several = args->operand_count > 1};
    moebit_status status = check_page_name(args, &error);
    if (status == MOEBIT_OK)
        status = cli_open_context(args, &all.context, &error);
    if (status != MOEBIT_OK)
        return cli_finish(status, &error);
    for (int i = 0; i < args->operand_count; i++)
        check_path(&all, args->operands[i], NULL);
    moebit_checkpoint_close(all.checkpoint);
    moebit_context_destroy(all.context);
    save_page(&all);
    return summarize(&all);
}

static const cli_flag flags[] = {
    {"exact", NULL, "demand the bits of the case's numerics, or of --numerics"},
    {"html", "FILE", "also write the report as one page"},
    CLI_PREPARED_FLAGS,
    {0},
};

const cli_command cli_check_command = {
    .name = "check",
    .synopsis = "CASE|DIR...",
    .summary = "say whether, where and why the out.* tensors are wrong",
    .min_operands = 1,
    .max_operands = INT_MAX,
    .flags = flags,
    .run = run,
};
