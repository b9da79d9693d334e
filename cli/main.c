#include "cli/cli.h"

#include <stdio.h>
#include <string.h>

static const cli_command *const commands[] = {
    &cli_run_command,      &cli_check_command,  &cli_gen_command,  &cli_shrink_command,
    &cli_fuzz_command,     &cli_import_command, &cli_lint_command, &cli_bench_command,
    &cli_selftest_command, &cli_probe_command,  &cli_info_command, NULL,
};

static void print_flags(const cli_flag *flags)
{
    for (; flags && flags->name; flags++) {
        char usage[64];
        snprintf(usage, sizeof usage, "%s--%s %s", strcmp(flags->name, "output") ? "" : "-o, ",
                 flags->name, flags->value ? flags->value : "");
        printf("  %-23s %s\n", usage, flags->help);
    }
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
    for (const cli_command *const *command = commands; *command; command++)
        fprintf(stream, "  %-9s %-14s %s\n", (*command)->name, (*command)->synopsis,
                (*command)->summary);
    fputs("\n`moebit COMMAND --help` lists a command's options.\n"
          "Exit status: 0 fine, 1 a check failed, 2 bad usage or input, 3 unsupported here,\n"
          "4 a check is undecided.\n",
          stream);
}

static cli_exit run_command(const cli_command *command, int count, char **words)
{
    cli_args args;
    moebit_error error;
    cli_exit result = cli_finish(cli_parse(command, count, words, &args, &error), &error);
    if (result == CLI_FINE && cli_has(&args, "help")) {
        printf("usage: moebit %s %s\n%s\n\n", command->name, command->synopsis, command->summary);
        print_flags(command->flags);
        print_flags(cli_common_flags);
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
    for (const cli_command *const *command = commands; *command; command++)
        if (strcmp(name, (*command)->name) == 0)
            return run_command(*command, count - 2, words + 2);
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
