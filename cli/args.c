#include "cli/cli.h"

#include "io/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)

const cli_flag cli_common_flags[] = {
    {"backend", "NAME", "ref, cpu (default) or cuda"},
    {"numerics", "PRESET", "native, or one of those below"},
    {"set", "KEY=VALUE", "override one key; may be repeated"},
    {"threads", "N", "CPU threads (default: OpenMP's choice)"},
    {"isa", "NAME", "cpu: c, avx2, avx512; cuda: c, sm100_twins, sm120_twins (default: the best)"},
    {"json", NULL, "print one JSON object per line"},
    {"help", NULL, "show this help"},
    {0},
};

static const cli_flag *find_flag(const cli_flag *flags, const char *name, size_t length)
{
    for (; flags && flags->name; flags++)
        if (strlen(flags->name) == length && strncmp(flags->name, name, length) == 0)
            return flags;
    return NULL;
}

/* Takes "--name", "--name=value" or "--name value" from words[*next] on. */
static moebit_status parse_flag(const cli_command *command, unsigned common, int count,
                                char **words, int *next, cli_given *given, moebit_error *error)
{
    const char *word = words[(*next)++];
    const char *name = word[1] == '-' ? word + 2 : "";
    if (strcmp(word, "-o") == 0)
        name = "output";
    if (strcmp(word, "-h") == 0)
        name = "help";
    size_t length = strcspn(name, "=");
    const cli_flag *flag = find_flag(command->flags, name, length);
    const cli_flag *shared = find_flag(cli_common_flags, name, length);
    /* No result depends on the threads, so a script may give their number to every command. */
    if (!flag && shared &&
        (common >> (shared - cli_common_flags) & 1 || strcmp(shared->name, "threads") == 0))
        flag = shared;
    if (!flag)
        return invalid("%s has no option %.60s; see `moebit %s --help`", command->name, word,
                       command->name);

    *given = (cli_given){flag->name, ""};
    if (name[length] == '=' && !flag->value)
        return invalid("--%s takes no value", flag->name);
    if (name[length] == '=')
        given->value = name + length + 1;
    else if (flag->value && *next < count && strncmp(words[*next], "--", 2) != 0)
        given->value = words[(*next)++];
    if (flag->value && !*given->value)
        return invalid("--%s needs a value: --%s %s", flag->name, flag->name, flag->value);
    return MOEBIT_OK;
}

static moebit_status read_common(cli_args *args, moebit_error *error)
{
    moebit_context_defaults(&args->config, sizeof args->config);
    int backend = (int)args->config.backend;
    int isa = (int)args->config.isa;
    int64_t threads = args->config.threads;
    MOEBIT_PROPAGATE(cli_choice(args, "backend", "backend", &backend, error));
    MOEBIT_PROPAGATE(cli_choice(args, "isa", "isa", &isa, error));
    MOEBIT_PROPAGATE(cli_integer(args, "threads", 1, MOEBIT_MAX_THREADS, &threads, error));
    args->config.backend = (moebit_backend)backend;
    args->config.isa = (moebit_isa)isa;
    args->config.threads = (int32_t)threads;
    args->json = cli_has(args, "json");
    return MOEBIT_OK;
}

static moebit_status check_usage(const cli_command *command, const cli_args *args,
                                 moebit_error *error)
{
    const char *fault = NULL;
    if (args->operand_count > command->max_operands)
        return invalid("unexpected argument \"%.200s\"; usage: moebit %s %s",
                       args->operands[command->max_operands], command->name, command->synopsis);
    if (args->operand_count < command->min_operands)
        fault = "an argument is missing";
    else if (command->min_operands > 0 && strstr(command->synopsis, " -o ") &&
             !cli_has(args, "output"))
        fault = "-o OUT is missing";
    return fault ? invalid("%s; usage: moebit %s %s", fault, command->name, command->synopsis)
                 : MOEBIT_OK;
}

moebit_status cli_parse(const cli_command *command, unsigned common, int count, char **words,
                        cli_args *args, moebit_error *error)
{
    *args = (cli_args){.operands = (const char **)calloc((size_t)count + 1, sizeof(char *)),
                       .flags = calloc((size_t)count + 1, sizeof(cli_given))};
    if (!args->operands || !args->flags)
        return moebit_error_memory(error);
    bool flags_ended = false;
    for (int next = 0; next < count;) {
        if (flags_ended || words[next][0] != '-' || !words[next][1]) {
            args->operands[args->operand_count++] = words[next++];
        } else if (strcmp(words[next], "--") == 0) {
            flags_ended = true;
            next++;
        } else {
            cli_given *given = &args->flags[args->flag_count];
            MOEBIT_PROPAGATE(parse_flag(command, common, count, words, &next, given, error));
            args->flag_count++;
        }
    }
    if (cli_has(args, "help"))
        return MOEBIT_OK;
    MOEBIT_PROPAGATE(check_usage(command, args, error));
    return read_common(args, error);
}

void cli_free_args(cli_args *args)
{
    free((void *)args->operands);
    free(args->flags);
}

const char *cli_text(const cli_args *args, const char *name, const char *fallback)
{
    for (int i = args->flag_count - 1; i >= 0; i--)
        if (strcmp(args->flags[i].name, name) == 0)
            return args->flags[i].value;
    return fallback;
}

bool cli_has(const cli_args *args, const char *name)
{
    return cli_text(args, name, NULL) != NULL;
}

moebit_status cli_only_if(const cli_args *args, bool read, const char *const *names,
                          const char *condition, moebit_error *error)
{
    for (; !read && *names; names++)
        if (cli_has(args, *names))
            return invalid("--%s applies only %s", *names, condition);
    return MOEBIT_OK;
}

typedef struct spelling {
    char text[48];
} spelling;

static spelling spell(const char *name)
{
    spelling flag;
    snprintf(flag.text, sizeof flag.text, "--%s", name);
    return flag;
}

moebit_status cli_integer(const cli_args *args, const char *name, int64_t min, int64_t max,
                          int64_t *value, moebit_error *error)
{
    const char *text = cli_text(args, name, NULL);
    return text ? moebit_parse_integer(spell(name).text, text, min, max, value, error) : MOEBIT_OK;
}

moebit_status cli_integers(const cli_args *args, const char *name, int64_t min, int64_t max,
                           int64_t *values, int capacity, int *count, moebit_error *error)
{
    const char *text = cli_text(args, name, NULL);
    if (text && !(*count = moebit_parse_integers(text, min, max, values, capacity)))
        return invalid("--%s (\"%.60s\") is not a list of up to %d whole numbers from %" PRId64
                       " to %" PRId64,
                       name, text, capacity, min, max);
    return MOEBIT_OK;
}

moebit_status cli_seed(const cli_args *args, uint64_t *seed, moebit_error *error)
{
    int64_t value = (int64_t)*seed;
    MOEBIT_PROPAGATE(cli_integer(args, "seed", 0, INT64_MAX, &value, error));
    *seed = (uint64_t)value;
    return MOEBIT_OK;
}

moebit_status cli_choice(const cli_args *args, const char *name, const char *enumeration,
                         int *value, moebit_error *error)
{
    const char *text = cli_text(args, name, NULL);
    if (!text)
        return MOEBIT_OK;
    return moebit_parse_word(spell(name).text, text, moebit_choices(enumeration), value, error);
}
