/* A file's tensors and metadata in memory. */
#include "io/safetensors.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef struct node {
    moebit_entry entry; /* first, so that an entry leads back to its node */
    size_t position;
    void *owned;
    char name[];
} node;

struct moebit_file {
    json_t *metadata;
    json_t *positions; /* name to index in `nodes` */
    node **nodes;      /* NULL where one was removed */
    size_t count;
    size_t capacity;
    void *mapping;
    size_t mapped_bytes;
};

moebit_status moebit_file_create(moebit_file **file, moebit_error *error)
{
    moebit_file *made = calloc(1, sizeof *made);
    *file = NULL;
    if (!made)
        return moebit_error_memory(error);
    made->metadata = json_object();
    made->positions = json_object();
    if (!made->metadata || !made->positions) {
        moebit_file_close(made);
        return moebit_error_memory(error);
    }
    *file = made;
    return MOEBIT_OK;
}

static void free_node(node *tensor)
{
    if (tensor)
        free(tensor->owned);
    free(tensor);
}

void moebit_file_close(moebit_file *file)
{
    if (!file)
        return;
    for (size_t i = 0; i < file->count; i++)
        free_node(file->nodes[i]);
    if (file->mapping)
        munmap(file->mapping, file->mapped_bytes);
    json_decref(file->metadata);
    json_decref(file->positions);
    free((void *)file->nodes);
    free(file);
}

void moebit_file_own_mapping(moebit_file *file, void *mapping, size_t bytes)
{
    file->mapping = mapping;
    file->mapped_bytes = bytes;
}

/* Jansson fails in the same way for bad text and for lack of memory. */
static moebit_status put(json_t *object, const char *key, json_t *value, moebit_error *error)
{
    if (json_object_set_new(object, key, value) == 0)
        return MOEBIT_OK;
    if (errno == ENOMEM)
        return moebit_error_memory(error);
    return moebit_error_set(error, MOEBIT_INVALID, "\"%.100s\" or its value is not UTF-8", key);
}

const char *moebit_file_get(const moebit_file *file, const char *key)
{
    return json_string_value(json_object_get(file->metadata, key));
}

moebit_status moebit_file_set(moebit_file *file, const char *key, const char *value,
                              moebit_error *error)
{
    errno = 0;
    if (value)
        return put(file->metadata, key, json_string(value), error);
    json_object_del(file->metadata, key);
    return MOEBIT_OK;
}

const char *moebit_file_next_key(const moebit_file *file, const char *key)
{
    json_t *keys = file->metadata;
    return json_object_iter_key(key ? json_object_iter_next(keys, json_object_iter_at(keys, key))
                                    : json_object_iter(keys));
}

static node *find_node(const moebit_file *file, const char *name)
{
    const json_t *position = json_object_get(file->positions, name);
    return position && file->nodes ? file->nodes[json_integer_value(position)] : NULL;
}

const moebit_entry *moebit_file_find(const moebit_file *file, const char *name)
{
    return (const moebit_entry *)find_node(file, name);
}

const moebit_entry *moebit_file_next(const moebit_file *file, const moebit_entry *entry)
{
    for (size_t i = entry ? ((const node *)entry)->position + 1 : 0; i < file->count; i++)
        if (file->nodes[i])
            return &file->nodes[i]->entry;
    return NULL;
}

void moebit_file_remove(moebit_file *file, const char *name)
{
    node *tensor = find_node(file, name);
    if (!tensor)
        return;
    json_object_del(file->positions, name);
    file->nodes[tensor->position] = NULL;
    free_node(tensor);
}

static moebit_status append_position(moebit_file *file, const char *name, moebit_error *error)
{
    if (file->count == file->capacity) {
        size_t capacity = 2 * file->capacity + 16;
        node **nodes = (node **)realloc((void *)file->nodes, capacity * sizeof(node *));
        if (!nodes)
            return moebit_error_memory(error);
        file->nodes = nodes;
        file->capacity = capacity;
    }
    errno = 0;
    MOEBIT_PROPAGATE(put(file->positions, name, json_integer((json_int_t)file->count), error));
    file->nodes[file->count++] = NULL;
    return MOEBIT_OK;
}

/* On success the file takes over `owned`. */
static moebit_status insert(moebit_file *file, const moebit_entry *entry, void *owned,
                            moebit_error *error)
{
    if (strcmp(entry->name, MOEBIT_METADATA_NAME) == 0)
        return moebit_error_set(error, MOEBIT_INVALID, "no tensor may be named %s", entry->name);
    size_t name_size = strlen(entry->name) + 1;
    node *made = malloc(sizeof *made + name_size);
    if (!made)
        return moebit_error_memory(error);
    node *old = find_node(file, entry->name);
    moebit_status status = old ? MOEBIT_OK : append_position(file, entry->name, error);
    if (status != MOEBIT_OK) {
        free(made);
        return status;
    }
    made->entry = *entry;
    made->entry.name = memcpy(made->name, entry->name, name_size);
    made->position = old ? old->position : file->count - 1;
    made->owned = owned;
    file->nodes[made->position] = made;
    free_node(old);
    return MOEBIT_OK;
}

moebit_status moebit_file_link(moebit_file *file, const moebit_entry *entry, moebit_error *error)
{
    return insert(file, entry, NULL, error);
}

moebit_status moebit_file_rename(moebit_file *file, const char *name, const char *new_name,
                                 moebit_error *error)
{
    node *old = find_node(file, name);
    moebit_entry entry = old->entry;
    entry.name = new_name;
    MOEBIT_PROPAGATE(insert(file, &entry, old->owned, error));
    old->owned = NULL;
    moebit_file_remove(file, name);
    return MOEBIT_OK;
}

static moebit_status describe(const char *name, const moebit_tensor *tensor, moebit_entry *entry,
                              moebit_error *error)
{
    const moebit_stored_type *type = moebit_stored_type_of(tensor->dtype);
    *entry = (moebit_entry){.name = name, .dtype = tensor->dtype, .rank = tensor->rank};
    if (!type || tensor->rank < 0 || tensor->rank > MOEBIT_MAX_AXES ||
        !moebit_stored_bytes(type, tensor->rank, tensor->shape, &entry->bytes))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "tensor %.100s has no type, a bad shape or too many elements",
                                name);
    entry->type = type->name;
    entry->data = tensor->data;
    memcpy(entry->shape, tensor->shape, (size_t)tensor->rank * sizeof *entry->shape);
    return MOEBIT_OK;
}

moebit_status moebit_file_add(moebit_file *file, const char *name, moebit_tensor *tensor,
                              moebit_error *error)
{
    moebit_entry entry;
    MOEBIT_PROPAGATE(describe(name, tensor, &entry, error));
    void *memory = calloc(entry.bytes ? entry.bytes : 1, 1);
    if (!memory)
        return moebit_error_set(error, MOEBIT_OUT_OF_MEMORY,
                                "out of memory for the %zu bytes of %.100s", entry.bytes, name);
    entry.data = memory;
    moebit_status status = insert(file, &entry, memory, error);
    if (status != MOEBIT_OK) {
        free(memory);
        return status;
    }
    tensor->data = memory;
    tensor->row_stride = 0;
    return MOEBIT_OK;
}

moebit_status moebit_file_borrow(moebit_file *file, const char *name, const moebit_tensor *tensor,
                                 moebit_error *error)
{
    moebit_entry entry;
    MOEBIT_PROPAGATE(describe(name, tensor, &entry, error));
    bool strided = tensor->row_stride != 0 && tensor->rank > 0 &&
                   tensor->row_stride != tensor->shape[tensor->rank - 1];
    if (strided || (entry.bytes && !entry.data))
        return moebit_error_set(error, MOEBIT_INVALID, "tensor %.100s has a row stride or no data",
                                name);
    return insert(file, &entry, NULL, error);
}

static moebit_status align(node *tensor, moebit_error *error)
{
    moebit_entry *entry = &tensor->entry;
    if ((uintptr_t)entry->data % (size_t)(moebit_stored_type_of(entry->dtype)->bits / 8) == 0)
        return MOEBIT_OK;
    tensor->owned = malloc(entry->bytes ? entry->bytes : 1);
    if (!tensor->owned)
        return moebit_error_memory(error);
    entry->data = memcpy(tensor->owned, entry->data, entry->bytes);
    return MOEBIT_OK;
}

moebit_status moebit_file_view(const moebit_file *file, const char *name, moebit_tensor *tensor,
                               moebit_error *error)
{
    *tensor = (moebit_tensor){0};
    node *found = find_node(file, name);
    if (!found)
        return MOEBIT_OK;
    const moebit_entry *entry = &found->entry;
    bool nibbles = strcmp(entry->type, "F4") == 0;
    if (entry->dtype == MOEBIT_DTYPE_NONE)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "tensor %.100s has the type %s, which no operation takes", name,
                                entry->type);
    if (entry->rank > MOEBIT_MAX_AXES)
        return moebit_error_set(error, MOEBIT_INVALID, "tensor %.100s has %d axes, more than %d",
                                name, entry->rank, MOEBIT_MAX_AXES);
    if (nibbles && entry->shape[entry->rank - 1] % 2 != 0)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "F4 tensor %.100s has rows that are not whole bytes", name);
    MOEBIT_PROPAGATE(align(found, error));

    *tensor = (moebit_tensor){.data = (void *)entry->data, .dtype = entry->dtype, .shape = {1}};
    tensor->rank = entry->rank ? entry->rank : 1;
    memcpy(tensor->shape, entry->shape, (size_t)entry->rank * sizeof *entry->shape);
    if (nibbles)
        tensor->shape[tensor->rank - 1] /= 2;
    return MOEBIT_OK;
}

moebit_status moebit_file_alias(const moebit_file *file, moebit_file **alias, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_file_create(alias, error));
    moebit_status status = MOEBIT_OK;
    if (json_object_update((*alias)->metadata, file->metadata) != 0)
        status = moebit_error_memory(error);
    for (size_t i = 0; i < file->count && status == MOEBIT_OK; i++)
        if (file->nodes[i])
            status = insert(*alias, &file->nodes[i]->entry, NULL, error);
    if (status != MOEBIT_OK) {
        moebit_file_close(*alias);
        *alias = NULL;
    }
    return status;
}
