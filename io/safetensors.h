/* The safetensors format, for the code in this project. The API is in moebit/file.h. */
#ifndef MOEBIT_IO_SAFETENSORS_H
#define MOEBIT_IO_SAFETENSORS_H

#include "io/error.h"
#include "moebit/file.h"

#define MOEBIT_METADATA_NAME "__metadata__"

typedef struct moebit_stored_type {
    const char *name;
    int bits;
    moebit_dtype dtype;
} moebit_stored_type;

/* NULL if the format has no such type. */
const moebit_stored_type *moebit_stored_type_named(const char *name);
const moebit_stored_type *moebit_stored_type_of(moebit_dtype dtype);

/* False if the size overflows or is not a whole number of bytes. */
bool moebit_stored_bytes(const moebit_stored_type *type, int rank, const int64_t *shape,
                         size_t *bytes);

/* "[2, 3]", written to `text` and returned. */
#define MOEBIT_SHAPE_TEXT_SIZE (22 * MOEBIT_MAX_FILE_AXES + 3)
const char *moebit_shape_text(int rank, const int64_t *shape, char text[MOEBIT_SHAPE_TEXT_SIZE]);

/* Adds or replaces an entry, which may be another file's. Its data is not copied. */
moebit_status moebit_file_link(moebit_file *file, const moebit_entry *entry, moebit_error *error);

/* The file must have a tensor `name`, and `new_name` must be another. */
moebit_status moebit_file_rename(moebit_file *file, const char *name, const char *new_name,
                                 moebit_error *error);

/* A new file with the same keys and tensors, which it borrows from `file`. */
moebit_status moebit_file_alias(const moebit_file *file, moebit_file **alias, moebit_error *error);

/* moebit_file_open for a file in memory, which must outlive it. */
moebit_status moebit_file_open_bytes(const void *bytes, size_t size, moebit_file **file,
                                     moebit_error *error);

/* Has the file unmap this memory when it is closed. */
void moebit_file_own_mapping(moebit_file *file, void *mapping, size_t bytes);

#endif
