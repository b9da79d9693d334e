#include "cli/archive.h"

#include "cli/cli.h"

#include <ctype.h>
#include <dirent.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NAME_COUNT 5

static bool is_in_word(char c)
{
    return isalnum((unsigned char)c) || c == '_';
}

/* The length of the longest of `names` that `text` begins with, as a whole word; or 0. */
static size_t name_at(const char *text, const char *const names[NAME_COUNT])
{
    size_t longest = 0;
    for (int i = 0; i < NAME_COUNT; i++) {
        const size_t length = names[i] ? strlen(names[i]) : 0;
        if (length > longest && strncasecmp(text, names[i], length) == 0 &&
            !is_in_word(text[length]))
            longest = length;
    }
    return longest;
}

static void write_anonymously(FILE *out, const char *text, const char *folder)
{
    char host[HOST_NAME_MAX + 1] = "";
    (void)gethostname(host, HOST_NAME_MAX);
    const struct passwd *user = getpwuid(getuid());
    const char *const names[NAME_COUNT] = {host, user ? user->pw_name : NULL, getenv("USER"),
                                           getenv("SUDO_USER"), getenv("LOGNAME")};
    const size_t folder_length = strlen(folder);
    for (const char *at = text; *at;) {
        const bool begins = at == text || !is_in_word(at[-1]);
        if (strncmp(at, folder, folder_length) == 0 && at[folder_length] == '/') {
            at += folder_length + 1;
        } else if (begins && at[0] == '/' && at[1] && !isspace((unsigned char)at[1])) {
            /* A path may have spaces, so it is taken to reach past the line's last slash. */
            const char *last = memrchr(at, '/', strcspn(at, "\"'\n"));
            fputs("<path>", out);
            at = last + strcspn(last, " \t\n\"':");
        } else if (begins && name_at(at, names)) {
            fputs("<name>", out);
            at += name_at(at, names);
        } else {
            fputc(*at++, out);
        }
    }
}

/* Points `data` at the member's memory. */
static moebit_status add_member(moebit_file *archive, const char *name, size_t bytes, void **data,
                                moebit_error *error)
{
    moebit_tensor member = moebit_tensor_1d(NULL, MOEBIT_DTYPE_U8, (int64_t)bytes);
    MOEBIT_PROPAGATE(moebit_file_add(archive, name, &member, error));
    *data = member.data;
    return MOEBIT_OK;
}

moebit_status cli_archive_log(moebit_file *archive, const char *step, const char *log,
                              const char *folder, moebit_error *error)
{
    char name[NAME_MAX], *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (!out)
        return moebit_error_memory(error);
    write_anonymously(out, log, folder);
    snprintf(name, sizeof name, "%s.txt", step);
    void *data = NULL;
    moebit_status status = fclose(out) == 0 ? add_member(archive, name, bytes, &data, error)
                                            : moebit_error_memory(error);
    if (status == MOEBIT_OK && data) {
        memcpy(data, text, bytes);
        cli_print_log(moebit_file_find(archive, name));
    }
    free(text);
    return status;
}

static moebit_status add_file(moebit_file *archive, const char *name, const char *path,
                              moebit_error *error)
{
    FILE *in = fopen(path, "rbe");
    if (!in)
        return moebit_error_system(error, "cannot open");
    struct stat about;
    void *data = NULL;
    moebit_status status = fstat(fileno(in), &about) == 0
                               ? add_member(archive, name, (size_t)about.st_size, &data, error)
                               : moebit_error_system(error, "cannot read");
    if (data && fread(data, 1, (size_t)about.st_size, in) != (size_t)about.st_size)
        status = moebit_error_system(error, "cannot read");
    (void)fclose(in);
    return status;
}

static int is_case_name(const struct dirent *entry)
{
    const char *extension = strrchr(entry->d_name, '.');
    return extension && strcmp(extension, ".safetensors") == 0;
}

moebit_status cli_archive_cases(moebit_file *archive, const char *step, const char *folder,
                                moebit_error *error)
{
    char path[PATH_MAX + 2 * NAME_MAX];
    struct dirent **entries = NULL;
    snprintf(path, sizeof path, "%s/%s", folder, step);
    const int count = scandir(path, &entries, is_case_name, alphasort);
    moebit_status status = MOEBIT_OK;
    for (int i = 0; i < count; i++) {
        snprintf(path, sizeof path, "%s/%s/%s", folder, step, entries[i]->d_name);
        if (status == MOEBIT_OK)
            status =
                cli_about(path, add_file(archive, path + strlen(folder) + 1, path, error), error);
        free(entries[i]);
    }
    free((void *)entries);
    return status;
}

void cli_print_log(const moebit_entry *log)
{
    for (const char *at = log->data, *end = at + log->bytes; at < end;) {
        const char *stop = memchr(at, '\n', (size_t)(end - at));
        const ptrdiff_t length = (stop ? stop : end) - at;
        cli_print("%.*s", (int)(length < INT_MAX ? length : INT_MAX), at);
        at = stop ? stop + 1 : end;
    }
}
