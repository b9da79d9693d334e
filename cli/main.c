#include "cli/cli.h"

#include <stdio.h>
#include <string.h>

typedef struct entry {
    const cli_command *command;
    unsigned common; /* CLI_READS_ */
} entry;

#define ALL (CLI_READS_CONTEXT | CLI_READS_NUMERICS | CLI_READS_JSON)

static const entry commands[] = {
    {&cli_run_command, ALL},
    {&cli_add_command, CLI_READS_JSON},
    {&cli_check_command, ALL},
    {&cli_gen_command, CLI_READS_BACKEND | CLI_READS_ISA | CLI_READS_NUMERICS | CLI_READS_JSON},
    {&cli_shrink_command, ALL},
    {&cli_fuzz_command, ALL},
    {&cli_import_command, ALL},
    {&cli_lint_command, CLI_READS_JSON},
    {&cli_bench_command, ALL},
    {&cli_selftest_command, CLI_READS_CONTEXT | CLI_READS_JSON},
    {&cli_probe_command, CLI_READS_CONTEXT | CLI_READS_JSON},
    {&cli_report_command, CLI_READS_BACKEND | CLI_READS_ISA},
    {&cli_info_command, CLI_READS_THREADS | CLI_READS_ISA | CLI_READS_JSON},
    {&cli_upgrade_command, CLI_READS_JSON},
    {0},
};

static void print_flag(const cli_flag *flag)
{
    char usage[64];
    snprintf(usage, sizeof usage, "%s--%s %s", strcmp(flag->name, "output") ? "" : "-o, ",
             flag->name, flag->value ? flag->value : "");
    printf("  %-23s %s\n", usage, flag->help);
}

static void print_presets(void)
{
    const char *const *names = moebit_choices("preset");
    for (int i = 0; names[i]; i++)
        printf("%s%s", i ? ", " : "\nPresets: ", names[i]);
    putchar('\n');
}

static void print_overview(FILE *stream)
{
    fputs("moebit computes low-precision mixture-of-experts layers to the bit.\n\n"
          "usage: moebit COMMAND [OPTION...]\n\n",
          stream);
    for (const entry *at = commands; at->command; at++)
        fprintf(stream, "  %-9s %-14s %s\n", at->command->name, at->command->synopsis,
                at->command->summary);
    fputs("\n`moebit COMMAND --help` lists a command's options.\n"
          "Exit status: 0 fine, 1 a check failed, 2 bad usage or input, 3 unsupported here,\n"
          "4 a check is undecided.\n",
          stream);
}

static cli_exit run_command(const cli_command *command, unsigned common, int count, char **words)
{
    cli_args args;
    moebit_error error;
    cli_exit result = cli_finish(cli_parse(command, common, count, words, &args, &error), &error);
    if (result == CLI_FINE && cli_has(&args, "help")) {
        printf("usage: moebit %s %s\n%s\n\n", command->name, command->synopsis, command->summary);
        for (const cli_flag *flag = command->flags; flag && flag->name; flag++)
            print_flag(flag);
        for (int i = 0; cli_common_flags[i].name; i++)
            if (common >> i & 1)
                print_flag(&cli_common_flags[i]);
        if (common & CLI_READS_NUMERICS)
            print_presets();
    } else if (result == CLI_FINE) {
        result = command->run(&args);
    }
    cli_free_args(&args);
    return result;
}

static cli_exit dispatch(int count, char **words)
{
    if (count < 2) {
        print_overview(stderr);
        return CLI_BAD_INPUT;
    }
    const char *name = words[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_overview(stdout);
        return CLI_FINE;
    }
    if (strcmp(name, "--version") == 0) {
        printf("moebit %s\n", moebit_version());
        return CLI_FINE;
    }
    for (const entry *at = commands; at->command; at++)
        if (strcmp(name, at->command->name) == 0)
            return run_command(at->command, at->common | CLI_READS_HELP, count - 2, words + 2);
    cli_note("unknown command \"%s\"; see `moebit --help`", name);
    return CLI_BAD_INPUT;
}

int main(int count, char **words)
{
    cli_prepare_signals();
    cli_exit result = dispatch(count, words);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        cli_note("cannot write to the standard output");
        return CLI_BAD_INPUT;
    }
    return (int)result;
}
