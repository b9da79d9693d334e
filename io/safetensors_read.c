#include "io/json.h"
#include "io/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define LENGTH_BYTES 8
#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)

/* Where a tensor lies in the data that follows the header. */
typedef struct extent {
    const char *name;
    int64_t begin;
    int64_t end;
} extent;

static bool read_counts(const json_t *array, int64_t *counts)
{
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *value = json_array_get(array, i);
        counts[i] = json_integer_value(value);
        if (!json_is_integer(value) || counts[i] < 0)
            return false;
    }
    return json_is_array(array);
}

/* Fills in all of the entry but its data. */
static moebit_status read_entry(const json_t *fields, moebit_entry *entry, extent *place,
                                moebit_error *error)
{
    const char *name = entry->name;
    const char *type_name = json_string_value(json_object_get(fields, "dtype"));
    if (!type_name)
        return invalid("tensor %.100s has no dtype", name);
    const moebit_stored_type *type = moebit_stored_type_named(type_name);
    if (!type)
        return invalid("tensor %.100s has the unknown dtype \"%.40s\"", name, type_name);
    entry->type = type->name;
    entry->dtype = type->dtype;

    const json_t *shape = json_object_get(fields, "shape");
    if (json_array_size(shape) > MOEBIT_MAX_FILE_AXES)
        return invalid("tensor %.100s has %zu axes, more than %d", name, json_array_size(shape),
                       MOEBIT_MAX_FILE_AXES);
    if (!read_counts(shape, entry->shape))
        return invalid("the shape of tensor %.100s is not a list of whole numbers from 0", name);
    entry->rank = (int32_t)json_array_size(shape);

    const json_t *offsets = json_object_get(fields, "data_offsets");
    int64_t bounds[2] = {0};
    if (json_array_size(offsets) != 2 || !read_counts(offsets, bounds) || bounds[0] > bounds[1])
        return invalid("the data_offsets of tensor %.100s are not a begin and an end", name);
    *place = (extent){name, bounds[0], bounds[1]};

    char text[MOEBIT_SHAPE_TEXT_SIZE];
    if (!moebit_stored_bytes(type, entry->rank, entry->shape, &entry->bytes))
        return invalid("tensor %.100s, %s %s, is too large or not a whole number of bytes", name,
                       type->name, moebit_shape_text(entry->rank, entry->shape, text));
    if ((uint64_t)(place->end - place->begin) != entry->bytes)
        return invalid("tensor %.100s, %s %s, takes %zu bytes, but its data_offsets span %" PRId64,
                       name, type->name, moebit_shape_text(entry->rank, entry->shape, text),
                       entry->bytes, place->end - place->begin);
    return MOEBIT_OK;
}

static int compare_extents(const void *left, const void *right)
{
    const extent *a = left;
    const extent *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static moebit_status check_tiling(extent *places, size_t count, size_t data_bytes,
                                  moebit_error *error)
{
    qsort(places, count, sizeof *places, compare_extents);
    int64_t end = 0;
    for (size_t i = 0; i < count; i++) {
        if (places[i].begin < end)
            return invalid("tensors %.100s and %.100s overlap", places[i - 1].name, places[i].name);
        if (places[i].begin > end)
            return invalid("%" PRId64 " bytes before tensor %.100s belong to no tensor",
                           places[i].begin - end, places[i].name);
        end = places[i].end;
    }
    if ((uint64_t)end != data_bytes)
        return invalid("%zu trailing bytes belong to no tensor", data_bytes - (size_t)end);
    return MOEBIT_OK;
}

static moebit_status read_metadata(json_t *metadata, moebit_file *file, moebit_error *error)
{
    if (!json_is_object(metadata) && !json_is_null(metadata))
        return invalid(MOEBIT_METADATA_NAME " is not an object");
    if (json_object_size(metadata) > MOEBIT_MAX_METADATA_KEYS)
        return invalid("the metadata has more than %d keys", MOEBIT_MAX_METADATA_KEYS);
    for (void *at = json_object_iter(metadata); at; at = json_object_iter_next(metadata, at)) {
        const char *key = json_object_iter_key(at);
        const char *value = json_string_value(json_object_iter_value(at));
        if (!value)
            return invalid("the metadata value of %.100s is not a string", key);
        MOEBIT_PROPAGATE(moebit_file_set(file, key, value, error));
    }
    return MOEBIT_OK;
}

static moebit_status read_members(json_t *header, const char *data, size_t data_bytes,
                                  extent *places, moebit_file *file, moebit_error *error)
{
    size_t count = 0;
    for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at)) {
        moebit_entry entry = {.name = json_object_iter_key(at)};
        if (strcmp(entry.name, MOEBIT_METADATA_NAME) == 0) {
            MOEBIT_PROPAGATE(read_metadata(json_object_iter_value(at), file, error));
            continue;
        }
        extent *place = &places[count++];
        MOEBIT_PROPAGATE(read_entry(json_object_iter_value(at), &entry, place, error));
        if ((uint64_t)place->end > data_bytes)
            return invalid("the file is truncated: tensor %.100s ends at byte %" PRId64
                           " of the data, which has %zu",
                           entry.name, place->end, data_bytes);
        entry.data = data + place->begin;
        MOEBIT_PROPAGATE(moebit_file_link(file, &entry, error));
    }
    return check_tiling(places, count, data_bytes, error);
}

static moebit_status read_length(const char *bytes, size_t size, size_t *header_bytes,
                                 moebit_error *error)
{
    uint64_t length = 0;
    for (int i = 0; i < LENGTH_BYTES; i++)
        length |= (uint64_t)(unsigned char)bytes[i] << (8 * i);
    *header_bytes = (size_t)length;
    if (length <= MOEBIT_MAX_HEADER_BYTES && length <= size - LENGTH_BYTES)
        return MOEBIT_OK;
    if (moebit_starts_with(bytes, "version "))
        return invalid(MOEBIT_LFS_MESSAGE);
    if (moebit_starts_with(bytes, "PK\3\4"))
        return invalid("this is a zip archive (torch.save, numpy.savez), not a safetensors file");
    if (length > MOEBIT_MAX_HEADER_BYTES)
        return invalid("not a safetensors file, or one whose header of %" PRIu64
                       " bytes is past the limit of %d",
                       length, MOEBIT_MAX_HEADER_BYTES);
    return invalid("the file is truncated: it has %zu bytes and its header needs %" PRIu64, size,
                   length + LENGTH_BYTES);
}

static moebit_status read_mapping(const char *bytes, size_t size, moebit_file *file,
                                  moebit_error *error)
{
    size_t header_bytes = 0;
    MOEBIT_PROPAGATE(read_length(bytes, size, &header_bytes, error));
    const char *text = bytes + LENGTH_BYTES;
    size_t text_bytes = header_bytes;
    while (text_bytes > 0 && text[text_bytes - 1] == '\0') /* some writers pad with NUL */
        text_bytes--;

    json_t *header = NULL;
    moebit_status status =
        moebit_json_parse(text, text_bytes, JSON_REJECT_DUPLICATES, &(size_t){0}, &header, error);
    if (status != MOEBIT_OK) {
        moebit_error_prefix(error, "safetensors header");
        return status;
    }
    extent *places = calloc(json_object_size(header) + 1, sizeof *places);
    status = places ? read_members(header, text + header_bytes, size - LENGTH_BYTES - header_bytes,
                                   places, file, error)
                    : moebit_error_memory(error);
    free(places);
    json_decref(header);
    return status;
}

static moebit_status read_descriptor(int descriptor, moebit_file *file, moebit_error *error)
{
    struct stat about;
    if (fstat(descriptor, &about) != 0)
        return moebit_error_system(error, "cannot read");
    if (!S_ISREG(about.st_mode))
        return invalid("this is %s, not a file",
                       S_ISDIR(about.st_mode) ? "a directory" : "a pipe or device");
    size_t size = (size_t)about.st_size;
    if (size < LENGTH_BYTES)
        return invalid("the file is %s: it has %zu bytes", size ? "truncated" : "empty", size);
    void *mapping = mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (mapping == MAP_FAILED)
        return moebit_error_system(error, "cannot map");
    moebit_file_own_mapping(file, mapping, size);
    return read_mapping(mapping, size, file, error);
}

moebit_status moebit_file_open_bytes(const void *bytes, size_t size, moebit_file **file,
                                     moebit_error *error)
{
    *file = NULL;
    if (size < LENGTH_BYTES)
        return invalid("the file is truncated: it has %zu bytes", size);
    MOEBIT_PROPAGATE(moebit_file_create(file, error));
    moebit_status status = read_mapping(bytes, size, *file, error);
    if (status != MOEBIT_OK) {
        moebit_file_close(*file);
        *file = NULL;
    }
    return status;
}

moebit_status moebit_file_open(const char *path, moebit_file **file, moebit_error *error)
{
    *file = NULL;
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return moebit_error_system(error, "cannot open");
    moebit_status status = moebit_file_create(file, error);
    if (status == MOEBIT_OK)
        status = read_descriptor(descriptor, *file, error);
    close(descriptor);
    if (status != MOEBIT_OK) {
        moebit_file_close(*file);
        *file = NULL;
    }
    return status;
}
