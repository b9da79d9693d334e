#include "io/checkpoint.h"

#include "io/json.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define CONFIG_NAME "config.json"
#define INDEX_NAME "model.safetensors.index.json"
#define SINGLE_NAME "model.safetensors"
#define SUFFIX ".safetensors"
#define PATH_BYTES 4096

typedef struct shard {
    struct shard *next;
    moebit_file *file;
    char name[];
} shard;

struct moebit_checkpoint {
    json_t *config;
    json_t *shard_names; /* by tensor name */
    json_t *taken;       /* a set of tensor names */
    shard *shards;
    char directory[];
};

static moebit_status path_of(const moebit_checkpoint *checkpoint, const char *name,
                             char path[PATH_BYTES], moebit_error *error)
{
    if (snprintf(path, PATH_BYTES, "%s/%s", checkpoint->directory, name) >= PATH_BYTES)
        return moebit_error_set(error, MOEBIT_INVALID, "the path of %.200s is too long", name);
    return MOEBIT_OK;
}

static bool has_file(const moebit_checkpoint *checkpoint, const char *name)
{
    char path[PATH_BYTES];
    struct stat about;
    return path_of(checkpoint, name, path, NULL) == MOEBIT_OK && lstat(path, &about) == 0;
}

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Python writes Infinity and NaN, which JSON lacks. `strict` has room for 4 bytes for every 3. */
static size_t make_strict(const char *text, size_t bytes, char *strict)
{
    const char *end = text + bytes;
    char *out = strict;
    bool in_string = false;
    for (text += starts_with(text, "\xef\xbb\xbf") ? 3 : 0; text < end;) {
        if (!in_string && (starts_with(text, "Infinity") || starts_with(text, "NaN"))) {
            out = stpcpy(out, *text == 'I' ? "1e308" : "null");
            text += strlen(*text == 'I' ? "Infinity" : "NaN");
            continue;
        }
        if (*text == '"')
            in_string = !in_string;
        else if (*text == '\\' && text + 1 < end)
            *out++ = *text++;
        *out++ = *text++;
    }
    return (size_t)(out - strict);
}

static moebit_status parse_stream(FILE *stream, size_t bytes, json_t **object, moebit_error *error)
{
    char *text = calloc(bytes + 1, 1);
    char *strict = malloc(bytes + bytes / 3 + 1);
    moebit_status status = MOEBIT_OK;
    if (!text || !strict)
        status = moebit_error_memory(error);
    else if (fread(text, 1, bytes, stream) != bytes)
        status = moebit_error_set(error, MOEBIT_IO_ERROR, "cannot be read to its end");
    else
        status = moebit_json_parse(strict, make_strict(text, bytes, strict),
                                   JSON_DECODE_INT_AS_REAL, object, error);
    free(text);
    free(strict);
    return status;
}

static moebit_status parse_file(const char *path, json_t **object, moebit_error *error)
{
    struct stat about;
    if (stat(path, &about) != 0)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "%s", strerror(errno));
    if (!S_ISREG(about.st_mode) || about.st_size > MOEBIT_MAX_HEADER_BYTES)
        return moebit_error_set(error, MOEBIT_INVALID, "not a regular file of at most %d bytes",
                                MOEBIT_MAX_HEADER_BYTES);
    FILE *stream = fopen(path, "rb");
    if (!stream)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "%s", strerror(errno));
    moebit_status status = parse_stream(stream, (size_t)about.st_size, object, error);
    fclose(stream);
    return status;
}

static moebit_status read_json(const moebit_checkpoint *checkpoint, const char *name,
                               json_t **object, moebit_error *error)
{
    char path[PATH_BYTES];
    MOEBIT_PROPAGATE(path_of(checkpoint, name, path, error));
    moebit_status status = parse_file(path, object, error);
    if (status != MOEBIT_OK)
        moebit_error_prefix(error, name);
    return status;
}

static moebit_status open_shard(moebit_checkpoint *checkpoint, const char *name,
                                const moebit_file **file, moebit_error *error)
{
    for (const shard *known = checkpoint->shards; known; known = known->next) {
        if (strcmp(known->name, name) == 0) {
            *file = known->file;
            return MOEBIT_OK;
        }
    }
    char path[PATH_BYTES];
    MOEBIT_PROPAGATE(path_of(checkpoint, name, path, error));
    shard *added = malloc(sizeof *added + strlen(name) + 1);
    if (!added)
        return moebit_error_memory(error);
    moebit_status status = moebit_file_open(path, &added->file, error);
    if (status != MOEBIT_OK) {
        moebit_error_prefix(error, name);
        free(added);
        return status;
    }
    memcpy(added->name, name, strlen(name) + 1);
    added->next = checkpoint->shards;
    checkpoint->shards = added;
    *file = added->file;
    return MOEBIT_OK;
}

static bool stays_in_folder(const char *path)
{
    size_t length = strlen(path);
    return length && *path != '/' && strcmp(path, "..") != 0 && !starts_with(path, "../") &&
           !strstr(path, "/../") && (length < 3 || strcmp(path + length - 3, "/..") != 0);
}

static moebit_status read_index(moebit_checkpoint *checkpoint, moebit_error *error)
{
    json_t *index = NULL;
    MOEBIT_PROPAGATE(read_json(checkpoint, INDEX_NAME, &index, error));
    checkpoint->shard_names = json_incref(json_object_get(index, "weight_map"));
    json_decref(index);
    if (!json_is_object(checkpoint->shard_names))
        return moebit_error_set(error, MOEBIT_INVALID, INDEX_NAME " has no weight_map");
    for (const char *name = NULL; (name = moebit_checkpoint_next(checkpoint, name));) {
        const char *path = json_string_value(json_object_get(checkpoint->shard_names, name));
        if (!path || !stays_in_folder(path))
            return moebit_error_set(error, MOEBIT_INVALID,
                                    INDEX_NAME " maps %.200s to no file inside the folder", name);
    }
    return MOEBIT_OK;
}

static moebit_status list_shard(moebit_checkpoint *checkpoint, const char *name,
                                moebit_error *error)
{
    const moebit_file *file = NULL;
    MOEBIT_PROPAGATE(open_shard(checkpoint, name, &file, error));
    for (const moebit_entry *entry = NULL; (entry = moebit_file_next(file, entry));) {
        const char *other =
            json_string_value(json_object_get(checkpoint->shard_names, entry->name));
        if (other)
            return moebit_error_set(error, MOEBIT_INVALID, "%.200s is in both %.200s and %.200s",
                                    entry->name, other, name);
        if (json_object_set_new(checkpoint->shard_names, entry->name, json_string_nocheck(name)))
            return moebit_error_memory(error);
    }
    return MOEBIT_OK;
}

static moebit_status list_every_shard(moebit_checkpoint *checkpoint, moebit_error *error)
{
    DIR *folder = opendir(checkpoint->directory);
    if (!folder)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "%s", strerror(errno));
    moebit_status status = MOEBIT_OK;
    for (const struct dirent *item; status == MOEBIT_OK && (item = readdir(folder));) {
        const char *suffix = strrchr(item->d_name, '.');
        if (item->d_name[0] != '.' && suffix && strcmp(suffix, SUFFIX) == 0)
            status = list_shard(checkpoint, item->d_name, error);
    }
    closedir(folder);
    if (status == MOEBIT_OK && !checkpoint->shards)
        return moebit_error_set(error, MOEBIT_INVALID, "the folder has no " SUFFIX " file");
    return status;
}

static moebit_status read_folder(moebit_checkpoint *checkpoint, moebit_error *error)
{
    struct stat about;
    if (stat(checkpoint->directory, &about) != 0)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "%s", strerror(errno));
    if (!S_ISDIR(about.st_mode))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "not a folder; name the one with " CONFIG_NAME);
    MOEBIT_PROPAGATE(read_json(checkpoint, CONFIG_NAME, &checkpoint->config, error));
    if (!(checkpoint->taken = json_object()))
        return moebit_error_memory(error);
    if (has_file(checkpoint, INDEX_NAME))
        return read_index(checkpoint, error);
    if (!(checkpoint->shard_names = json_object()))
        return moebit_error_memory(error);
    return has_file(checkpoint, SINGLE_NAME) ? list_shard(checkpoint, SINGLE_NAME, error)
                                             : list_every_shard(checkpoint, error);
}

moebit_status moebit_checkpoint_open(const char *directory, moebit_checkpoint **checkpoint,
                                     moebit_error *error)
{
    *checkpoint = calloc(1, sizeof **checkpoint + strlen(directory) + 1);
    if (!*checkpoint)
        return moebit_error_memory(error);
    memcpy((*checkpoint)->directory, directory, strlen(directory) + 1);
    moebit_status status = read_folder(*checkpoint, error);
    if (status != MOEBIT_OK) {
        moebit_checkpoint_close(*checkpoint);
        *checkpoint = NULL;
    }
    return status;
}

void moebit_checkpoint_close(moebit_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    while (checkpoint->shards) {
        shard *first = checkpoint->shards;
        checkpoint->shards = first->next;
        moebit_file_close(first->file);
        free(first);
    }
    json_decref(checkpoint->config);
    json_decref(checkpoint->shard_names);
    json_decref(checkpoint->taken);
    free(checkpoint);
}

const json_t *moebit_checkpoint_setting(const moebit_checkpoint *checkpoint, const char *key)
{
    const json_t *value = json_object_get(json_object_get(checkpoint->config, "text_config"), key);
    if (!value)
        value = json_object_get(checkpoint->config, key);
    return json_is_null(value) ? NULL : value;
}

const char *moebit_checkpoint_next(const moebit_checkpoint *checkpoint, const char *name)
{
    json_t *names = checkpoint->shard_names;
    return json_object_iter_key(name
                                    ? json_object_iter_next(names, json_object_iter_at(names, name))
                                    : json_object_iter(names));
}

moebit_status moebit_checkpoint_take(moebit_checkpoint *checkpoint, const char *name,
                                     const moebit_entry **entry, moebit_error *error)
{
    *entry = NULL;
    const char *shard_name = json_string_value(json_object_get(checkpoint->shard_names, name));
    if (!shard_name)
        return MOEBIT_OK;
    const moebit_file *file = NULL;
    MOEBIT_PROPAGATE(open_shard(checkpoint, shard_name, &file, error));
    if (!(*entry = moebit_file_find(file, name)))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "%.200s lacks %.200s, which the index places there", shard_name,
                                name);
    return json_object_set(checkpoint->taken, name, json_true()) ? moebit_error_memory(error)
                                                                 : MOEBIT_OK;
}

const char *moebit_checkpoint_leftover(const moebit_checkpoint *checkpoint, const char *prefix)
{
    const char *name = NULL;
    while ((name = moebit_checkpoint_next(checkpoint, name)))
        if (starts_with(name, prefix) && !json_object_get(checkpoint->taken, name))
            break;
    return name;
}
