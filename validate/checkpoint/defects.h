/* Collecting defects. A list that cannot grow remembers that, so adding to it needs no check. */
#ifndef MOEBIT_CHECKPOINT_DEFECTS_H
#define MOEBIT_CHECKPOINT_DEFECTS_H

#include "io/error.h"
#include "moebit/checkpoint.h"

typedef struct moebit_defect_list {
    moebit_defects all;
    int64_t capacity;
    bool incomplete;
    const char *prefix; /* goes before the names of tensors from now on; may be NULL */
} moebit_defect_list;

/* `id` is static. */
void moebit_defect_add(moebit_defect_list *list, const char *id, const char *tensor, int32_t expert,
                       const char *format, ...) MOEBIT_FORMAT_STRING(5);

/* Hands the list to the caller if `status` is MOEBIT_OK, and otherwise frees it. */
moebit_status moebit_defects_finish(moebit_defect_list *list, moebit_status status,
                                    moebit_defects **defects, moebit_error *error);

#endif
