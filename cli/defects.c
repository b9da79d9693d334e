/* Showing what lint and a comparison with a checkpoint have found. */
#include "cli/checkpoint.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define SHOWN_ALIKE 3
#define MAX_KINDS 64

typedef struct kind {
    const moebit_defect *first;
    int64_t count;
} kind;

json_t *cli_defect_json(const moebit_defect *defect)
{
    return json_pack("{s:s?, s:o, s:o, s:o}", "id", *defect->id ? defect->id : NULL, "tensor",
                     cli_json_text(defect->tensor), "expert",
                     defect->expert < 0 ? json_null() : json_integer(defect->expert), "detail",
                     cli_json_text(defect->detail));
}

/* The experts of one layer count as one place. */
static size_t place_length(const char *tensor)
{
    const char *experts = strstr(tensor, "experts.");
    return experts ? (size_t)(experts - tensor) + strlen("experts") : strlen(tensor);
}

static bool same_place(const moebit_defect *a, const moebit_defect *b)
{
    size_t length = place_length(a->tensor);
    return length == place_length(b->tensor) && memcmp(a->tensor, b->tensor, length) == 0;
}

static const char *label(const moebit_defect *defect)
{
    return *defect->id ? defect->id : "--";
}

static void print_rest(const kind *kinds, int count, const char *indent)
{
    for (const kind *k = kinds; k < kinds + count; k++)
        if (k->count > SHOWN_ALIKE)
            cli_print("%s%s  %.*s: %" PRId64 " more; --json lists all", indent, label(k->first),
                      (int)place_length(k->first->tensor), k->first->tensor,
                      k->count - SHOWN_ALIKE);
}

void cli_print_defects(const moebit_defects *defects, const char *indent)
{
    kind kinds[MAX_KINDS];
    int count = 0;
    for (int64_t i = 0; i < defects->count; i++) {
        const moebit_defect *defect = defects->items[i];
        int k = 0;
        while (k < count &&
               !(same_place(kinds[k].first, defect) && strcmp(kinds[k].first->id, defect->id) == 0))
            k++;
        if (k == MAX_KINDS || (k == count && count && strchr(defect->tensor, '.') &&
                               !same_place(kinds[0].first, defect))) {
            print_rest(kinds, count, indent);
            k = count = 0;
        }
        if (k == count)
            kinds[count++] = (kind){defect, 0};
        char expert[32] = "";
        if (defect->expert >= 0)
            snprintf(expert, sizeof expert, " (expert %" PRId32 ")", defect->expert);
        if (++kinds[k].count <= SHOWN_ALIKE)
            cli_print("%s%s  %s%s: %s", indent, label(defect), defect->tensor, expert,
                      defect->detail);
    }
    print_rest(kinds, count, indent);
}
