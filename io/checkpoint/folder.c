#include "io/checkpoint/folder.h"

#include "io/checkpoint/family.h"
#include "io/json.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define CONFIG_NAME "config.json"
#define MODELOPT_NAME "hf_quant_config.json"
#define INDEX_NAME "model.safetensors.index.json"
#define SINGLE_NAME "model.safetensors"
#define SUFFIX ".safetensors"
#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)

struct moebit_checkpoint {
    json_t *config, *modelopt;
    moebit_family_rows families;
    json_t *shard_names;  /* by tensor name */
    json_t *shard_places; /* by file name: the index in `shards` */
    moebit_file **shards; /* those that are open */
    size_t shard_count;
    const char **names;                /* the keys of `shard_names`, sorted */
    bool *taken;                       /* for each of them */
    size_t json_values;                /* in the configuration and the index together */
    const char *wanted_shard;          /* the last that was needed and is not there */
    char unlisted_shard[NAME_MAX + 1]; /* one that its fellows' numbers imply, without an index */
    char directory[];
};

static moebit_status path_of(const moebit_checkpoint *checkpoint, const char *name,
                             char path[PATH_MAX], moebit_error *error)
{
    if (snprintf(path, PATH_MAX, "%s/%s", checkpoint->directory, name) >= PATH_MAX)
        return invalid("the path of %.200s is too long", name);
    return MOEBIT_OK;
}

static bool has_file(const moebit_checkpoint *checkpoint, const char *name)
{
    char path[PATH_MAX];
    struct stat about;
    return path_of(checkpoint, name, path, NULL) == MOEBIT_OK && lstat(path, &about) == 0;
}

static moebit_status read_json(moebit_checkpoint *checkpoint, const char *name, json_t **object,
                               moebit_error *error)
{
    char path[PATH_MAX];
    MOEBIT_PROPAGATE(path_of(checkpoint, name, path, error));
    int most_bytes = strcmp(name, INDEX_NAME) ? MOEBIT_MAX_CONFIG_BYTES : MOEBIT_MAX_HEADER_BYTES;
    moebit_status status =
        moebit_json_read(path, most_bytes, &checkpoint->json_values, object, error);
    if (status != MOEBIT_OK)
        moebit_error_prefix(error, name);
    return status;
}

static moebit_status add_shard(moebit_checkpoint *checkpoint, const char *name, moebit_error *error)
{
    char path[PATH_MAX];
    MOEBIT_PROPAGATE(path_of(checkpoint, name, path, error));
    size_t count = checkpoint->shard_count;
    moebit_file **shards =
        (moebit_file **)realloc((void *)checkpoint->shards, (count + 1) * sizeof(moebit_file *));
    if (!shards)
        return moebit_error_memory(error);
    checkpoint->shards = shards;
    moebit_status status = moebit_file_open(path, &shards[count], error);
    if (status != MOEBIT_OK) {
        moebit_error_prefix(error, name);
        return status;
    }
    checkpoint->shard_count++;
    if (json_object_set_new_nocheck(checkpoint->shard_places, name,
                                    json_integer((json_int_t)count)))
        return moebit_error_memory(error);
    return MOEBIT_OK;
}

static moebit_status open_shard(moebit_checkpoint *checkpoint, const char *name,
                                const moebit_file **file, moebit_error *error)
{
    if (!json_object_get(checkpoint->shard_places, name))
        MOEBIT_PROPAGATE(add_shard(checkpoint, name, error));
    *file = checkpoint->shards[json_integer_value(json_object_get(checkpoint->shard_places, name))];
    return MOEBIT_OK;
}

static bool stays_in_folder(const char *path)
{
    return *path && *path != '/' && strcmp(path, "..") != 0 && !moebit_starts_with(path, "../") &&
           !strstr(path, "/../") && !moebit_ends_with(path, "/..");
}

static moebit_status read_index(moebit_checkpoint *checkpoint, moebit_error *error)
{
    json_t *index = NULL;
    MOEBIT_PROPAGATE(read_json(checkpoint, INDEX_NAME, &index, error));
    json_t *map = checkpoint->shard_names = json_incref(json_object_get(index, "weight_map"));
    json_decref(index);
    if (!json_is_object(map))
        return invalid(INDEX_NAME " has no weight_map");
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at)) {
        const char *path = json_string_value(json_object_iter_value(at));
        if (!path || !stays_in_folder(path))
            return invalid(INDEX_NAME " maps %.200s to no file inside the folder",
                           json_object_iter_key(at));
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
            return invalid("%.200s is in both %.200s and %.200s", entry->name, other, name);
        if (json_object_set_new(checkpoint->shard_names, entry->name, json_string_nocheck(name)))
            return moebit_error_memory(error);
    }
    return MOEBIT_OK;
}

/* "model-00002-of-00007.safetensors" tells of six others. */
static void look_for_fellows(moebit_checkpoint *checkpoint, const char *name)
{
    const char *of = strstr(name, "-of-"), *digits = of;
    while (digits && digits > name && digits[-1] >= '0' && digits[-1] <= '9')
        digits--;
    char other[sizeof checkpoint->unlisted_shard];
    long count = digits != of ? strtol(of + strlen("-of-"), NULL, 10) : 0;
    for (long i = 0; i <= count && count && !*checkpoint->unlisted_shard; i++) {
        snprintf(other, sizeof other, "%.*s%0*ld%s", (int)(digits - name), name, (int)(of - digits),
                 i, of);
        if (i == 0) /* some writers count from 0 */
            count -= has_file(checkpoint, other);
        else if (!has_file(checkpoint, other))
            memcpy(checkpoint->unlisted_shard, other, sizeof other);
    }
}

static moebit_status list_every_shard(moebit_checkpoint *checkpoint, moebit_error *error)
{
    DIR *folder = opendir(checkpoint->directory);
    if (!folder)
        return moebit_error_system(error, "cannot list");
    moebit_status status = MOEBIT_OK;
    for (const struct dirent *item; status == MOEBIT_OK && (item = readdir(folder));)
        if (item->d_name[0] != '.' && moebit_ends_with(item->d_name, SUFFIX))
            status = list_shard(checkpoint, item->d_name, error);
    closedir(folder);
    if (status == MOEBIT_OK && !checkpoint->shards)
        return invalid("the folder has no " SUFFIX " file");
    if (status == MOEBIT_OK)
        look_for_fellows(checkpoint,
                         json_object_iter_key(json_object_iter(checkpoint->shard_places)));
    return status;
}

/* The single file comes first, as in transformers, whose saving leaves an old index behind. */
static moebit_status list_tensors(moebit_checkpoint *checkpoint, moebit_error *error)
{
    if (!has_file(checkpoint, SINGLE_NAME) && has_file(checkpoint, INDEX_NAME))
        return read_index(checkpoint, error);
    if (!(checkpoint->shard_names = json_object()))
        return moebit_error_memory(error);
    return has_file(checkpoint, SINGLE_NAME) ? list_shard(checkpoint, SINGLE_NAME, error)
                                             : list_every_shard(checkpoint, error);
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static moebit_status sort_names(moebit_checkpoint *checkpoint, moebit_error *error)
{
    json_t *map = checkpoint->shard_names;
    size_t count = 0;
    checkpoint->names = (const char **)calloc(json_object_size(map) + 1, sizeof(char *));
    checkpoint->taken = calloc(json_object_size(map) + 1, sizeof(bool));
    if (!checkpoint->names || !checkpoint->taken)
        return moebit_error_memory(error);
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at)) {
        const char *name = checkpoint->names[count++] = json_object_iter_key(at);
        if (strlen(name) > MOEBIT_MAX_TENSOR_NAME)
            return invalid("the name %.100s... is past the limit of %d bytes", name,
                           MOEBIT_MAX_TENSOR_NAME);
    }
    qsort((void *)checkpoint->names, count, sizeof(char *), compare_names);
    return MOEBIT_OK;
}

/* As "Qwen/Qwen3-30B-A3B": two names, of which the first is nothing here. */
static bool is_hub_id(const char *path)
{
    char owner[NAME_MAX + 1];
    int end = 0;
    struct stat about;
    return sscanf(path, "%255[^/.]/%*[^/]%n", owner, &end) == 1 && end && !path[end] &&
           lstat(owner, &about) != 0;
}

static moebit_status read_folder(moebit_checkpoint *checkpoint, moebit_error *error)
{
    struct stat about;
    if (is_hub_id(checkpoint->directory))
        return moebit_error_set(error, MOEBIT_IO_ERROR,
                                "no such folder; for a model on the Hugging Face Hub, name the "
                                "folder that `hf download %.200s` prints",
                                checkpoint->directory);
    if (stat(checkpoint->directory, &about) != 0)
        return moebit_error_system(error, "cannot open");
    if (!S_ISDIR(about.st_mode))
        return invalid("not a folder; name the one with " CONFIG_NAME);
    if (!has_file(checkpoint, CONFIG_NAME) && has_file(checkpoint, "snapshots"))
        return moebit_error_set(error, MOEBIT_IO_ERROR,
                                "a cache of the Hugging Face Hub has a folder for each revision; "
                                "name one in snapshots/, such as the one that refs/main holds");
    MOEBIT_PROPAGATE(read_json(checkpoint, CONFIG_NAME, &checkpoint->config, error));
    if (has_file(checkpoint, MODELOPT_NAME))
        MOEBIT_PROPAGATE(read_json(checkpoint, MODELOPT_NAME, &checkpoint->modelopt, error));
    if (!(checkpoint->shard_places = json_object()))
        return moebit_error_memory(error);
    MOEBIT_PROPAGATE(moebit_family_rows_create(&checkpoint->families, error));
    MOEBIT_PROPAGATE(list_tensors(checkpoint, error));
    return sort_names(checkpoint, error);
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
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        moebit_file_close(checkpoint->shards[i]);
    json_decref(checkpoint->config);
    json_decref(checkpoint->modelopt);
    moebit_family_rows_destroy(&checkpoint->families);
    json_decref(checkpoint->shard_names);
    json_decref(checkpoint->shard_places);
    free((void *)checkpoint->shards);
    free((void *)checkpoint->names);
    free(checkpoint->taken);
    free(checkpoint);
}

moebit_status moebit_checkpoint_add_families(moebit_checkpoint *checkpoint, const char *path,
                                             moebit_error *error)
{
    return moebit_family_rows_add(&checkpoint->families, path, error);
}

const moebit_family_rows *moebit_checkpoint_families(const moebit_checkpoint *checkpoint)
{
    return &checkpoint->families;
}

json_t *moebit_checkpoint_config_file(const moebit_checkpoint *checkpoint)
{
    return checkpoint->config;
}

const char *moebit_checkpoint_missing_shard(const moebit_checkpoint *checkpoint)
{
    const char *name = checkpoint->wanted_shard;
    return name && !has_file(checkpoint, name) ? name : NULL;
}

moebit_status moebit_checkpoint_expect_whole(const moebit_checkpoint *checkpoint,
                                             moebit_error *error)
{
    return *checkpoint->unlisted_shard
               ? moebit_error_set(error, MOEBIT_IO_ERROR,
                                  "the shard %s is missing, and no index tells what it holds",
                                  checkpoint->unlisted_shard)
               : MOEBIT_OK;
}

json_t *moebit_checkpoint_modelopt_file(const moebit_checkpoint *checkpoint)
{
    return checkpoint->modelopt;
}

/* The first name whose start is not below `prefix`, or with `past` the first that is above. */
static const char *const *bound(const moebit_checkpoint *checkpoint, const char *prefix, bool past)
{
    size_t low = 0, high = json_object_size(checkpoint->shard_names), length = strlen(prefix);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strncmp(checkpoint->names[middle], prefix, length) < past)
            low = middle + 1;
        else
            high = middle;
    }
    return checkpoint->names + low;
}

moebit_name_range moebit_checkpoint_names(const moebit_checkpoint *checkpoint, const char *prefix)
{
    return (moebit_name_range){bound(checkpoint, prefix, false), bound(checkpoint, prefix, true)};
}

moebit_status moebit_checkpoint_take(moebit_checkpoint *checkpoint, const char *name,
                                     const moebit_entry **entry, moebit_error *error)
{
    *entry = NULL;
    const char *shard = json_string_value(json_object_get(checkpoint->shard_names, name));
    if (!shard)
        return MOEBIT_OK;
    const moebit_file *file = NULL;
    moebit_status status = open_shard(checkpoint, shard, &file, error);
    if (status == MOEBIT_IO_ERROR && !has_file(checkpoint, shard)) {
        checkpoint->wanted_shard = shard;
        return moebit_error_set(error, MOEBIT_IO_ERROR, "the shard %.200s is missing; it holds %s",
                                shard, name);
    }
    MOEBIT_PROPAGATE(status);
    if (!(*entry = moebit_file_find(file, name)))
        return invalid("%.200s lacks %s, which the index places there", shard, name);
    checkpoint->taken[bound(checkpoint, name, false) - checkpoint->names] = true;
    return MOEBIT_OK;
}

const char *moebit_checkpoint_leftover(const moebit_checkpoint *checkpoint, const char *prefix)
{
    moebit_name_range range = moebit_checkpoint_names(checkpoint, prefix);
    for (const char *const *name = range.begin; name < range.end; name++)
        if (!checkpoint->taken[name - checkpoint->names])
            return *name;
    return NULL;
}

const char *moebit_checkpoint_unindexed(const moebit_checkpoint *checkpoint, const char *prefix)
{
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        for (const moebit_entry *at = NULL; (at = moebit_file_next(checkpoint->shards[i], at));)
            if (moebit_starts_with(at->name, prefix) &&
                !json_object_get(checkpoint->shard_names, at->name))
                return at->name;
    return NULL;
}

void moebit_checkpoint_rewind(moebit_checkpoint *checkpoint)
{
    checkpoint->wanted_shard = NULL;
    memset(checkpoint->taken, 0, json_object_size(checkpoint->shard_names) * sizeof(bool));
}
