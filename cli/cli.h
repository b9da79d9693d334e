/* What a command is made of. Each is one cli_command, listed in main.c. */
#ifndef MOEBIT_CLI_H
#define MOEBIT_CLI_H

#include "io/error.h"
#include "moebit/moebit.h"

#include <jansson.h>

typedef enum cli_exit {
    CLI_FINE,
    CLI_CHECK_FAILED,
    CLI_BAD_INPUT,
    CLI_UNSUPPORTED,
    CLI_UNDECIDED,
} cli_exit;

typedef struct cli_flag {
    const char *name;  /* without the dashes; "output" is also -o */
    const char *value; /* its value's name in the help, or NULL for a switch */
    const char *help;
} cli_flag;

typedef struct cli_given {
    const char *name;
    const char *value; /* "" for a switch */
} cli_given;

/* A parsed command line. */
typedef struct cli_args {
    const char **operands;
    int operand_count;
    cli_given *flags; /* in the order given */
    int flag_count;
    moebit_context_config config; /* from --backend, --threads and --isa */
    bool json;
} cli_args;

typedef struct cli_command {
    const char *name;
    const char *synopsis; /* "CASE -o OUT"; with operands, " -o " in it makes that required */
    const char *summary;
    int min_operands;
    int max_operands;
    const cli_flag *flags; /* the further ones; ends with {0} */
    cli_exit (*run)(const cli_args *args);
} cli_command;

extern const cli_command cli_run_command, cli_check_command, cli_gen_command, cli_import_command,
    cli_bench_command, cli_selftest_command, cli_info_command, cli_shrink_command, cli_fuzz_command,
    cli_probe_command, cli_lint_command, cli_add_command, cli_upgrade_command, cli_report_command;

/* The common flags that a command reads, in the order of cli_common_flags. */
enum {
    CLI_READS_BACKEND = 1 << 0,
    CLI_READS_NUMERICS = 1 << 1 | 1 << 2, /* and --set */
    CLI_READS_THREADS = 1 << 3,
    CLI_READS_ISA = 1 << 4,
    CLI_READS_JSON = 1 << 5,
    CLI_READS_HELP = 1 << 6,
    CLI_READS_CONTEXT = CLI_READS_BACKEND | CLI_READS_THREADS | CLI_READS_ISA,
};

/* args.c. A flag that is given twice has its last value. */

moebit_status cli_parse(const cli_command *command, unsigned common, int count, char **words,
                        cli_args *args, moebit_error *error);
void cli_free_args(cli_args *args);
extern const cli_flag cli_common_flags[];

bool cli_has(const cli_args *args, const char *name);
const char *cli_text(const cli_args *args, const char *name, const char *fallback);

/* Refuses the first of `names` that is given, unless `read`. They end with NULL. */
moebit_status cli_only_if(const cli_args *args, bool read, const char *const *names,
                          const char *condition, moebit_error *error);

/* These leave their results as they are if the flag is not given. */
moebit_status cli_integer(const cli_args *args, const char *name, int64_t min, int64_t max,
                          int64_t *value, moebit_error *error);
moebit_status cli_integers(const cli_args *args, const char *name, int64_t min, int64_t max,
                           int64_t *values, int capacity, int *count, moebit_error *error);
moebit_status cli_seed(const cli_args *args, uint64_t *seed, moebit_error *error);
moebit_status cli_choice(const cli_args *args, const char *name, const char *enumeration,
                         int *value, moebit_error *error);

/* settings.c. `context` is what `--numerics native` refers to. */

moebit_status cli_open_context(const cli_args *args, moebit_context **context, moebit_error *error);

/* --numerics and --set, where only numerics can be set. */
moebit_status cli_numerics(const cli_args *args, const moebit_context *context,
                           moebit_numerics *numerics, moebit_error *error);

/* --numerics and --set as keys of a case, which must have its `op`. */
moebit_status cli_override(const cli_args *args, const moebit_context *context, moebit_file *file,
                           moebit_error *error);

/* --format, for whichever format keys the operation has and --set has left open. */
moebit_status cli_apply_format(const cli_args *args, moebit_file *file, moebit_error *error);

/* Refuses an `output` that is the file `input`, or a checkpoint's file in the folder `input`.
 * Either may be NULL. */
moebit_status cli_protect(const char *output, const char *input, moebit_error *error);

/* Writes the file named by -o. */
moebit_status cli_save(const cli_args *args, const moebit_file *file, moebit_error *error);

/* Writes a case, and with --json says so. */
moebit_status cli_save_case(const cli_args *args, const moebit_file *file, const char *path,
                            moebit_error *error);

/* Its parent must exist; it may itself. */
moebit_status cli_make_folder(const char *path, moebit_error *error);

/* signals.c */

void cli_prepare_signals(void);

/* Has `handler` called in place of ending the process, but for interrupts that are ignored. */
void cli_catch_interrupts(void (*handler)(int));

/* print.c. Control characters and bytes that are not UTF-8 are escaped, so that text from a file
 * stays text. Each call prints one line. */

void cli_print(const char *format, ...) MOEBIT_FORMAT_STRING(1); /* to stdout */
void cli_note(const char *format, ...) MOEBIT_FORMAT_STRING(1);  /* to stderr, after "moebit: " */

/* Names `path` in the message, unless `status` is MOEBIT_OK. */
static inline moebit_status cli_about(const char *path, moebit_status status, moebit_error *error)
{
    if (status != MOEBIT_OK)
        moebit_error_prefix(error, path);
    return status;
}

/* Notes the error, unless `status` is MOEBIT_OK, and gives the exit status that it calls for. */
cli_exit cli_finish(moebit_status status, const moebit_error *error);

/* A JSON string from any bytes; null from NULL. */
json_t *cli_json_text(const char *text);

/* The list with the item added. If that fails, both are released and the result is NULL. */
json_t *cli_json_with(json_t *list, json_t *item);

/* Prints and releases `value`. NULL stands for a failed allocation. */
moebit_status cli_print_json(json_t *value, moebit_error *error);

#endif
