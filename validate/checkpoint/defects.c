#include "validate/checkpoint/defects.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DETAIL_SIZE 768

static bool make_room(moebit_defect_list *list)
{
    if (list->all.count < list->capacity)
        return true;
    int64_t capacity = 2 * list->capacity + 16;
    void *items = realloc((void *)list->all.items, (size_t)capacity * sizeof(moebit_defect *));
    if (!items)
        return false;
    list->all.items = (const moebit_defect *const *)items;
    list->capacity = capacity;
    return true;
}

void moebit_defect_add(moebit_defect_list *list, const char *id, const char *tensor, int32_t expert,
                       const char *format, ...)
{
    char detail[DETAIL_SIZE];
    va_list values;
    va_start(values, format);
    vsnprintf(detail, sizeof detail, format, values);
    va_end(values);
    const char *prefix = list->prefix ? list->prefix : "";
    size_t text = strlen(prefix) + strlen(tensor) + strlen(detail) + 2;
    moebit_defect *defect = make_room(list) ? malloc(sizeof *defect + text) : NULL;
    if (!defect) {
        list->incomplete = true;
        return;
    }
    char *first = (char *)(defect + 1), *second = stpcpy(stpcpy(first, prefix), tensor) + 1;
    stpcpy(second, detail);
    *defect = (moebit_defect){id, first, expert, second};
    ((const moebit_defect **)list->all.items)[list->all.count++] = defect;
}

static void free_items(const moebit_defects *defects)
{
    for (int64_t i = 0; i < defects->count; i++)
        free((void *)defects->items[i]);
    free((void *)defects->items);
}

moebit_status moebit_defects_finish(moebit_defect_list *list, moebit_status status,
                                    moebit_defects **defects, moebit_error *error)
{
    *defects = status == MOEBIT_OK && !list->incomplete ? malloc(sizeof **defects) : NULL;
    if (*defects) {
        **defects = list->all;
        return MOEBIT_OK;
    }
    free_items(&list->all);
    return status == MOEBIT_OK ? moebit_error_memory(error) : status;
}

void moebit_defects_destroy(moebit_defects *defects)
{
    if (defects)
        free_items(defects);
    free(defects);
}
