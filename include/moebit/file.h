/* Safetensors files: named tensors and string metadata, mapped from disk or built in memory.
 * Part of the library moebit_tools. One thread uses a file at a time. */
#ifndef MOEBIT_FILE_H
#define MOEBIT_FILE_H

#include "moebit/base.h"
#include "moebit/tensor.h"

#define MOEBIT_MAX_HEADER_BYTES 100000000
#define MOEBIT_MAX_JSON_VALUES 2000000 /* a tensor takes about eight */
#define MOEBIT_MAX_JSON_DEPTH 64
#define MOEBIT_MAX_JSON_STRING_BYTES 16000000 /* as written, with escapes */
#define MOEBIT_MAX_METADATA_KEYS 200000
#define MOEBIT_MAX_FILE_AXES 8

typedef struct moebit_file moebit_file;

/* A tensor as it is stored. It is valid until it is replaced or removed or its file is closed. */
typedef struct moebit_entry {
    const char *name;
    const char *type;   /* the format's own name: "BF16", "F4", "F8_E8M0", ... */
    moebit_dtype dtype; /* U8 for F4 and F8_E8M0; NONE if no operation takes the type */
    int32_t rank;
    int64_t shape[MOEBIT_MAX_FILE_AXES]; /* F4 counts nibbles */
    const void *data;                    /* need not be aligned */
    size_t bytes;
} moebit_entry;

/* An empty file in memory. On failure `*file` is NULL, here and in moebit_file_open. */
MOEBIT_API moebit_status moebit_file_create(moebit_file **file, moebit_error *error);

/* Checks the header and maps the data, which is read only when it is used. Later changes stay in
 * memory. Messages do not repeat the path. */
MOEBIT_API moebit_status moebit_file_open(const char *path, moebit_file **file,
                                          moebit_error *error);

/* Replaces `path` as a whole or leaves it as it was. It may be the path that `file` came from. */
MOEBIT_API moebit_status moebit_file_save(const moebit_file *file, const char *path,
                                          moebit_error *error);

/* NULL is allowed. */
MOEBIT_API void moebit_file_close(moebit_file *file);

/* Metadata. A string is valid until its key is set again. */
MOEBIT_API const char *moebit_file_get(const moebit_file *file, const char *key); /* or NULL */

/* Copies both strings, which must be UTF-8. A NULL value removes the key. */
MOEBIT_API moebit_status moebit_file_set(moebit_file *file, const char *key, const char *value,
                                         moebit_error *error);

/* The key after `key`, the first if that is NULL, and NULL after the last. */
MOEBIT_API const char *moebit_file_next_key(const moebit_file *file, const char *key);

/* Tensors. A look-up takes constant time and gives NULL for an unknown name. */
MOEBIT_API const moebit_entry *moebit_file_find(const moebit_file *file, const char *name);

/* The entry after `entry`, the first if that is NULL, and NULL after the last. */
MOEBIT_API const moebit_entry *moebit_file_next(const moebit_file *file, const moebit_entry *entry);

/* A view that operations accept, absent if the name is unknown; valid as long as the entry, and
 * not to be written to. F4 [N, K] becomes U8 [N, K / 2], a scalar becomes [1], and unaligned data
 * is copied once. */
MOEBIT_API moebit_status moebit_file_view(const moebit_file *file, const char *name,
                                          moebit_tensor *tensor, moebit_error *error);

/* Adds or replaces a tensor of the type and shape in `tensor`, and points `tensor->data` at its
 * zeroed memory, which the file owns. */
MOEBIT_API moebit_status moebit_file_add(moebit_file *file, const char *name, moebit_tensor *tensor,
                                         moebit_error *error);

/* Adds or replaces a tensor without copying it. It must have no row stride and outlive the file. */
MOEBIT_API moebit_status moebit_file_borrow(moebit_file *file, const char *name,
                                            const moebit_tensor *tensor, moebit_error *error);

MOEBIT_API void moebit_file_remove(moebit_file *file, const char *name);

#endif
