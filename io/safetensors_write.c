#include "io/json.h"
#include "io/output.h"
#include "io/safetensors.h"

#include <stdlib.h>
#include <string.h>

#define ALIGNMENT 8

/* Widest type first, which aligns every tensor to its element size. */
static int compare_entries(const void *left, const void *right)
{
    const moebit_entry *a = left;
    const moebit_entry *b = right;
    int wider = moebit_stored_type_named(b->type)->bits - moebit_stored_type_named(a->type)->bits;
    return wider ? wider : strcmp(a->name, b->name);
}

static json_t *entry_json(const moebit_entry *entry, size_t begin)
{
    return json_pack("{s:s, s:o, s:[I, I]}", "dtype", entry->type, "shape",
                     moebit_shape_json(entry), "data_offsets", (json_int_t)begin,
                     (json_int_t)begin + (json_int_t)entry->bytes);
}

static bool add_metadata(json_t *header, const moebit_file *file)
{
    const char *key = moebit_file_next_key(file, NULL);
    if (!key)
        return true;
    json_t *metadata = json_object();
    if (json_object_set_new(header, MOEBIT_METADATA_NAME, metadata) != 0)
        return false;
    for (; key; key = moebit_file_next_key(file, key))
        if (json_object_set_new(metadata, key, json_string(moebit_file_get(file, key))) != 0)
            return false;
    return true;
}

/* NULL if memory runs out. Keys are sorted, so that equal contents give equal files. */
static char *header_text(const moebit_file *file, const moebit_entry *entries, size_t count)
{
    json_t *header = json_object();
    bool complete = header && add_metadata(header, file);
    size_t begin = 0;
    for (size_t i = 0; i < count && complete; i++) {
        complete = !json_object_set_new(header, entries[i].name, entry_json(&entries[i], begin));
        begin += entries[i].bytes;
    }
    char *text = complete ? moebit_json_print(header, JSON_COMPACT | JSON_SORT_KEYS) : NULL;
    json_decref(header);
    return text;
}

enum {
    LENGTH_SPAN,
    TEXT_SPAN,
    PADDING_SPAN,
    FIRST_TENSOR_SPAN
};

static moebit_status write_entries(const char *path, const char *text, const moebit_entry *entries,
                                   size_t count, moebit_span *spans, moebit_error *error)
{
    size_t text_bytes = strlen(text);
    size_t padding = (ALIGNMENT - text_bytes % ALIGNMENT) % ALIGNMENT;
    if (text_bytes + padding > MOEBIT_MAX_HEADER_BYTES)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "a header of %zu bytes is past the limit of %d", text_bytes,
                                MOEBIT_MAX_HEADER_BYTES);
    MOEBIT_PROPAGATE(moebit_json_check_limits(text, text_bytes, error)); /* or none could read it */
    unsigned char length[8];
    for (size_t i = 0; i < sizeof length; i++)
        length[i] = (unsigned char)((uint64_t)(text_bytes + padding) >> (8 * i));
    spans[LENGTH_SPAN] = (moebit_span){length, sizeof length};
    spans[TEXT_SPAN] = (moebit_span){text, text_bytes};
    spans[PADDING_SPAN] = (moebit_span){"        ", padding};
    for (size_t i = 0; i < count; i++)
        spans[FIRST_TENSOR_SPAN + i] = (moebit_span){entries[i].data, entries[i].bytes};
    return moebit_write_whole(path, spans, FIRST_TENSOR_SPAN + count, error);
}

moebit_status moebit_file_save(const moebit_file *file, const char *path, moebit_error *error)
{
    size_t count = 0;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        count++;
    moebit_entry *entries = calloc(count + 1, sizeof *entries);
    moebit_span *spans = calloc(FIRST_TENSOR_SPAN + count, sizeof *spans);
    char *text = NULL;
    if (entries && spans) {
        const moebit_entry *at = NULL;
        for (size_t i = 0; i < count; i++)
            entries[i] = *(at = moebit_file_next(file, at));
        qsort(entries, count, sizeof *entries, compare_entries);
        text = header_text(file, entries, count);
    }
    moebit_status status =
        text ? write_entries(path, text, entries, count, spans, error) : moebit_error_memory(error);
    free(text);
    free(spans);
    free(entries);
    return status;
}
