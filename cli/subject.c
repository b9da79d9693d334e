#include "cli/subject.h"

#include "io/safetensors.h"
#include "validate/case/registry.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_TIMEOUT 120
#define PROGRESS_SECONDS 10
#define WIPE_LINE "\r\033[K"

static moebit_status run_here(const cli_subject *subject, const moebit_file *inputs,
                              moebit_file **results, moebit_error *error)
{
    moebit_run_options options = {.size = sizeof options, .results_only = true};
    moebit_file *changed = NULL;
    moebit_status status = moebit_file_alias(inputs, &changed, error);
    if (status == MOEBIT_OK && subject->value)
        status = moebit_file_set(changed, subject->key, subject->value, error);
    if (status == MOEBIT_OK)
        status = moebit_case_run(subject->other ? subject->other : subject->context, changed,
                                 &options, results, error);
    moebit_file_close(changed);
    /* Another key may make a case invalid, but another backend may not. */
    if (status == MOEBIT_INVALID)
        return subject->value ? MOEBIT_UNSUPPORTED : MOEBIT_DEVICE_ERROR;
    return status;
}

/* A counter on a terminal, and elsewhere a line now and then. */
static void show_progress(cli_subject *subject)
{
    if (subject->runs++ == 0)
        subject->last_heard = time(NULL);
    if (isatty(STDERR_FILENO)) {
        fprintf(stderr, WIPE_LINE "run %" PRId64 " ", subject->runs);
    } else if (difftime(time(NULL), subject->last_heard) >= PROGRESS_SECONDS) {
        subject->last_heard = time(NULL);
        cli_note("run %" PRId64 " of the kernel", subject->runs);
    }
}

static moebit_status run_kernel(void *user, const moebit_file *inputs, moebit_file **results,
                                moebit_error *error)
{
    cli_subject *subject = user;
    show_progress(subject);
    return subject->script ? cli_run_subject_command(subject, inputs, results, error)
                           : run_here(subject, inputs, results, error);
}

static moebit_status choose_rival(const cli_args *args, const moebit_file *file,
                                  cli_subject *subject, moebit_error *error)
{
    const char *rival = cli_text(args, "against", "ref");
    const char *sign = strchr(rival, '=');
    if (sign) {
        snprintf(subject->key, sizeof subject->key, "%.*s", (int)(sign - rival), rival);
        subject->value = sign + 1;
        moebit_file *changed = NULL;
        moebit_status status = moebit_file_alias(file, &changed, error);
        if (status == MOEBIT_OK)
            status = moebit_case_set(changed, subject->key, subject->value, error);
        moebit_file_close(changed);
        return cli_about("--against", status, error);
    }
    int backend = MOEBIT_BACKEND_REF;
    MOEBIT_PROPAGATE(cli_choice(args, "against", "backend", &backend, error));
    cli_args other = *args;
    other.config.backend = (moebit_backend)backend;
    other.config.isa = MOEBIT_ISA_AUTO;
    return cli_open_context(&other, &subject->other, error);
}

moebit_status cli_open_subject(const cli_args *args, moebit_file *file, cli_subject *subject,
                               moebit_error *error)
{
    const char *command = cli_text(args, "command", NULL);
    if (command && cli_has(args, "against"))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "--command and --against exclude each other");
    MOEBIT_PROPAGATE(
        cli_only_if(args, command, (const char *[]){"timeout", NULL}, "with --command", error));
    moebit_fuzz_options *options = &subject->options;
    moebit_fuzz_defaults(options, sizeof *options);
    options->kernel = run_kernel;
    options->user = subject;
    options->exact = !command || cli_has(args, "exact");
    subject->timeout = DEFAULT_TIMEOUT;
    MOEBIT_PROPAGATE(cli_integer(args, "timeout", 1, INT32_MAX, &subject->timeout, error));
    MOEBIT_PROPAGATE(cli_integer(args, "trials", 0, INT32_MAX, &options->max_trials, error));
    MOEBIT_PROPAGATE(cli_open_context(args, &subject->context, error));
    MOEBIT_PROPAGATE(cli_override(args, subject->context, file, error));
    if (command)
        return cli_prepare_command(command, subject, error);
    MOEBIT_PROPAGATE(choose_rival(args, file, subject, error));
    options->any_keys = subject->other != NULL;
    return MOEBIT_OK;
}

void cli_close_subject(cli_subject *subject)
{
    if (subject->runs && isatty(STDERR_FILENO))
        fputs(WIPE_LINE, stderr);
    cli_clean_up_command(subject);
    moebit_context_destroy(subject->other);
    moebit_context_destroy(subject->context);
}

static void print_inputs(const moebit_file *file, const char *path)
{
    char list[400] = "";
    size_t length = 0, bytes = 0;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));) {
        char shape[MOEBIT_SHAPE_TEXT_SIZE];
        bytes += at->bytes;
        if (length < sizeof list && at->rank > 1 && !moebit_is_output_name(at->name) &&
            !strstr(at->name, "scale"))
            length += (size_t)snprintf(list + length, sizeof list - length, ", %s %s", at->name,
                                       moebit_shape_text(at->rank, at->shape, shape));
    }
    cli_print("saved %s: %zu bytes of tensors%s", path, bytes, list);
}

static const char *outcome_of(const moebit_fuzz_result *result)
{
    if (!result->failing)
        return result->undecided ? "undecided" : "passed";
    return result->crashed ? "crashed" : "wrong";
}

static json_t *failure_as_json(const moebit_fuzz_result *result, const char *path)
{
    return json_pack("{s:s, s:o, s:o, s:o, s:o, s:I}", "outcome", outcome_of(result), "file",
                     cli_json_text(result->failing ? path : NULL), "detail",
                     cli_json_text(result->detail), "kind",
                     cli_json_text(result->failing ? result->kind : NULL), "round",
                     result->round < 0 ? json_null() : json_integer(result->round), "trials",
                     (json_int_t)result->trials);
}

static void print_failure(const moebit_fuzz_result *result, const char *path)
{
    if (result->round >= 0)
        cli_print("round %" PRId64 " fails (%s); add --first %" PRId64 " --rounds 1 to replay it",
                  result->round, result->kind, result->round);
    cli_print("%s, after %" PRId64 " runs of shrinking: %s", outcome_of(result), result->trials,
              result->detail);
    print_inputs(result->failing, path);
}

/* "failing.safetensors", "failing-2.safetensors" and so on. */
static void name_failure_file(const char *first, int index, char path[PATH_MAX])
{
    const char *extension = strrchr(first, '.');
    if (!extension || strchr(extension, '/'))
        extension = first + strlen(first);
    if (index == 0)
        snprintf(path, PATH_MAX, "%s", first);
    else
        snprintf(path, PATH_MAX, "%.*s-%d%s", (int)(extension - first), first, index + 1,
                 extension);
}

static moebit_status print_as_json(const moebit_fuzz_result *results, int count, const char *first,
                                   moebit_error *error)
{
    json_t *others = json_array();
    for (int i = 1; i < count; i++) {
        char path[PATH_MAX];
        name_failure_file(first, i, path);
        others = cli_json_with(others, failure_as_json(&results[i], path));
    }
    json_t *object = failure_as_json(results, first);
    if (json_object_update_new(
            object,
            json_pack("{s:I, s:I, s:I, s:I, s:o}", "passed", (json_int_t)results->passed, "skipped",
                      (json_int_t)results->skipped, "undecided", (json_int_t)results->undecided,
                      "repeated", (json_int_t)results->repeated, "others", others)) != 0) {
        json_decref(object);
        object = NULL;
    }
    return cli_print_json(object, error);
}

moebit_status cli_report_search(const cli_args *args, const moebit_fuzz_result *results, int count,
                                const char *path, moebit_error *error)
{
    for (int i = 0; i < count && results[i].failing; i++) {
        char own[PATH_MAX];
        name_failure_file(path, i, own);
        MOEBIT_PROPAGATE(cli_about(own, moebit_file_save(results[i].failing, own, error), error));
        if (!args->json)
            print_failure(&results[i], own);
    }
    if (args->json)
        return print_as_json(results, count, path, error);
    if (!results->failing)
        cli_print("no failure: %" PRId64 " passed, %" PRId64 " skipped", results->passed,
                  results->skipped);
    else if (results->round >= 0)
        cli_print("%d kind%s of failure, met %" PRId64 " more times; %" PRId64 " passed, %" PRId64
                  " skipped",
                  count, count > 1 ? "s" : "", results->repeated, results->passed,
                  results->skipped);
    if (results->undecided)
        cli_print("%" PRId64 " undecided; --data strict would decide", results->undecided);
    return MOEBIT_OK;
}
