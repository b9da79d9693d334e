/* Everything that a GPU's owner can tell us. Each command is a process of its own, since a kernel
 * that traps takes its process's CUDA with it. */
#include "cli/cli.h"

#include "cli/archive.h"
#include "cli/child.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_ARCHIVE "moebit-report.safetensors"
#define DEFAULT_TIMEOUT 3600 /* FlashInfer compiles its kernels */
#define MOST_WORDS 24

/* Statuses that moebit.validate never has. */
#define LACKS_FLASHINFER 10
#define LACKS_MOEBIT 11

/* The working directory is not searched, since a clone there would pass for the package. */
#define VALIDATE_FLASHINFER                                                          \
    "import importlib.util, sys\n"                                                   \
    "sys.path[:] = filter(None, sys.path)\n"                                         \
    "if not importlib.util.find_spec('flashinfer'):\n"                               \
    "    print('this Python has no FlashInfer; --python names another')\n"           \
    "    sys.exit(10)\n"                                                             \
    "if not importlib.util.find_spec('moebit'):\n"                                   \
    "    print('this Python has FlashInfer, but needs moebit too: pip install .')\n" \
    "    sys.exit(11)\n"                                                             \
    "from moebit.validate import main\n"                                             \
    "sys.exit(main(['flashinfer', '--exact', '--keep', *sys.argv[1:]]))"

typedef struct step {
    const char *name;
    const char *words[8];    /* of this program, unless `python` */
    const char *folder_flag; /* that says where its cases go */
    bool computes;           /* takes --backend and --isa */
    bool python;             /* and so may be absent */
} step;

#define BENCH(format)                                                                           \
    {                                                                                           \
        "bench-" format,                                                                        \
            {"bench", "--format", format, "--numerics", "native", "--tokens", "1,16,256,4096"}, \
            NULL, true, false                                                                   \
    }

static const step steps[] = {
    {"info", {"info"}, NULL, false, false},
    {"probe", {"probe"}, "-o", false, false},
    {"selftest", {"selftest"}, "--save", true, false},
    BENCH("nvfp4"),
    BENCH("mxfp4"),
    BENCH("fp8_block"),
    BENCH("fp8_tensor"),
    BENCH("bf16"),
    {"flashinfer", {"-c", VALIDATE_FLASHINFER}, "-o", false, true},
    {0},
};

typedef struct report {
    const cli_args *args;
    const char *path;
    int64_t timeout;
    char folder[CLI_FOLDER_BYTES];
    moebit_file *archive;
    bool failed, incomplete;
} report;

static bool begins_with(const char *name, const char *prefix)
{
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

static bool is_selected(const cli_args *args, const step *which)
{
    for (const cli_given *flag = args->flags; flag < args->flags + args->flag_count; flag++)
        if (strcmp(flag->name, "only") == 0 && begins_with(which->name, flag->value))
            return true;
    return !cli_has(args, "only");
}

static moebit_status check_selection(const cli_args *args, moebit_error *error)
{
    for (const cli_given *flag = args->flags; flag < args->flags + args->flag_count; flag++) {
        bool known = strcmp(flag->name, "only") != 0;
        for (const step *at = steps; at->name; at++)
            known |= begins_with(at->name, flag->value);
        if (!known)
            return moebit_error_set(
                error, MOEBIT_INVALID,
                "--only (\"%.60s\") must be info, probe, selftest, bench or flashinfer",
                flag->value);
    }
    return MOEBIT_OK;
}

static const char **with_flag(const char **next, const char *flag, const char *value)
{
    if (flag && value) {
        *next++ = flag;
        *next++ = value;
    }
    return next;
}

static void write_command(const cli_args *args, const step *which, const char *cases,
                          const char **next)
{
    *next++ = which->python ? cli_text(args, "python", "python3") : "/proc/self/exe";
    for (const char *const *word = which->words; *word; word++)
        *next++ = *word;
    next = with_flag(next, which->folder_flag, cases);
    if (which->computes) {
        next = with_flag(next, "--backend", cli_text(args, "backend", "cuda"));
        next = with_flag(next, "--isa", cli_text(args, "isa", NULL));
        next = with_flag(next, "--rounds", cli_text(args, "rounds", NULL));
    }
    *next = NULL;
}

/* FlashInfer may be absent unless it was asked for. */
static const char *outcome_of(const cli_args *args, const step *which, moebit_status status,
                              int exit_status)
{
    if (status == MOEBIT_DEVICE_ERROR)
        return CLI_STEP_FAILED;
    if (which->python && (status != MOEBIT_OK || exit_status == LACKS_FLASHINFER))
        return cli_has(args, "python") || cli_has(args, "only") ? CLI_STEP_INCOMPLETE
                                                                : CLI_STEP_SKIPPED;
    if (exit_status == CLI_UNSUPPORTED || exit_status == LACKS_MOEBIT)
        return CLI_STEP_INCOMPLETE;
    return exit_status == CLI_FINE ? CLI_STEP_PASSED : CLI_STEP_FAILED;
}

/* Ends the log with the outcome. Python's errors stay out of it: they may quote anything. */
static moebit_status run_into(report *run, const step *which, FILE *log, moebit_error *error)
{
    char cases[PATH_MAX + NAME_MAX];
    const char *words[MOST_WORDS];
    snprintf(cases, sizeof cases, "%s/%s", run->folder, which->name);
    write_command(run->args, which, cases, words);
    cli_child child = {(char *const *)words, fileno(log),
                       which->python ? STDERR_FILENO : fileno(log), run->timeout, CLI_UNSUPPORTED};
    const moebit_status status = cli_run_child(&child, error);
    if (status == MOEBIT_IO_ERROR)
        return status;
    if (status != MOEBIT_OK)
        dprintf(fileno(log), "%s\n", error->message);
    const char *outcome = outcome_of(run->args, which, status, child.status);
    run->failed |= strcmp(outcome, CLI_STEP_FAILED) == 0;
    run->incomplete |= strcmp(outcome, CLI_STEP_INCOMPLETE) == 0;
    dprintf(fileno(log), "== %s: %s\n", which->name, outcome);
    return moebit_file_set(run->archive, which->name, outcome, error);
}

/* The archive is saved after every step, so that it outlives one that takes the machine down. */
static moebit_status run_step(report *run, const step *which, moebit_error *error)
{
    FILE *log = tmpfile();
    if (!log)
        return moebit_error_system(error, "cannot make a temporary file");
    cli_note("running %s", which->name);
    char *text = NULL;
    moebit_status status = run_into(run, which, log, error);
    if (status == MOEBIT_OK &&
        (fseek(log, 0, SEEK_SET) != 0 || getdelim(&text, &(size_t){0}, '\0', log) < 0))
        status = moebit_error_system(error, "cannot read a log");
    if (status == MOEBIT_OK)
        status = cli_archive_log(run->archive, which->name, text, run->folder, error);
    free(text);
    (void)fclose(log);
    MOEBIT_PROPAGATE(status);
    MOEBIT_PROPAGATE(cli_archive_cases(run->archive, which->name, run->folder, error));
    return cli_about(run->path, moebit_file_save(run->archive, run->path, error), error);
}

static moebit_status list_steps(report *run, moebit_error *error)
{
    char names[256] = "";
    for (const step *at = steps; at->name; at++)
        if (is_selected(run->args, at))
            snprintf(strchr(names, '\0'), sizeof names - strlen(names), "%s ", at->name);
    return moebit_file_set(run->archive, CLI_ARCHIVE_STEPS_KEY, names, error);
}

static moebit_status run_steps(report *run, moebit_error *error)
{
    MOEBIT_PROPAGATE(check_selection(run->args, error));
    MOEBIT_PROPAGATE(cli_integer(run->args, "timeout", 1, INT32_MAX, &run->timeout, error));
    MOEBIT_PROPAGATE(cli_integer(run->args, "rounds", 1, INT32_MAX, &(int64_t){0}, error));
    MOEBIT_PROPAGATE(moebit_file_create(&run->archive, error));
    MOEBIT_PROPAGATE(moebit_file_set(run->archive, CLI_ARCHIVE_KEY, CLI_ARCHIVE_VERSION, error));
    MOEBIT_PROPAGATE(list_steps(run, error));
    MOEBIT_PROPAGATE(cli_prepare_children(run->folder, error));
    for (const step *at = steps; at->name; at++)
        if (is_selected(run->args, at))
            MOEBIT_PROPAGATE(run_step(run, at, error));
    cli_note("%s holds the text above, and the cases; `moebit check` replays it", run->path);
    return MOEBIT_OK;
}

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *place)
{
    (void)about, (void)type, (void)place;
    return remove(path);
}

static cli_exit run_command(const cli_args *args)
{
    moebit_error error;
    report run = {args, cli_text(args, "output", DEFAULT_ARCHIVE), .timeout = DEFAULT_TIMEOUT};
    const moebit_status status = run_steps(&run, &error);
    moebit_file_close(run.archive);
    if (*run.folder)
        (void)nftw(run.folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    if (status != MOEBIT_OK)
        return cli_finish(status, &error);
    if (run.failed)
        return CLI_CHECK_FAILED;
    return run.incomplete ? CLI_UNSUPPORTED : CLI_FINE;
}

const cli_command cli_report_command = {
    .name = "report",
    .synopsis = "[-o FILE]",
    .summary = "run probe, selftest, bench and FlashInfer on this GPU, into one archive",
    .flags =
        (const cli_flag[]){
            {"output", "FILE", "the archive (default " DEFAULT_ARCHIVE ")"},
            {"only", "STEP", "info, probe, selftest, bench or flashinfer; may be repeated"},
            {"python", "PROGRAM", "the one that has FlashInfer and moebit (default python3)"},
            {"rounds", "N", "for selftest and bench"},
            {"timeout", "SECONDS", "for each step (default 3600)"},
            {0}},
    .run = run_command,
};
