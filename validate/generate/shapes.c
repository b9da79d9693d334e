#include "validate/generate/shapes.h"

#include "io/text.h"
#include "moebit/route.h"

static const moebit_shape named_shapes[] = {
    {"tiny", 256, 128, 8, 2, MOEBIT_FORMAT_NVFP4},
    {"qwen3-30b", 2048, 768, 128, 8, MOEBIT_FORMAT_NVFP4},
    {"deepseek-ep8", 7168, 2048, 32, 8, MOEBIT_FORMAT_NVFP4},
    {"gpt-oss-20b", 2880, 2880, 32, 4, MOEBIT_FORMAT_MXFP4},
    {0},
};

#define MAX_WIDTH (1 << 20)

moebit_status moebit_shape_parse(const char *name, moebit_shape *shape, moebit_error *error)
{
    for (const moebit_shape *known = named_shapes; known->name; known++) {
        if (moebit_same_word(known->name, name)) {
            *shape = *known;
            return MOEBIT_OK;
        }
    }
    int64_t sizes[4];
    if (moebit_parse_integers(name, 1, INT64_MAX, sizes, 4) == 4) {
        if (sizes[0] > MAX_WIDTH || sizes[1] > MAX_WIDTH || sizes[2] > MOEBIT_MAX_EXPERTS ||
            sizes[3] > sizes[2] || sizes[3] > MOEBIT_MAX_SLOTS)
            return moebit_error_set(error, MOEBIT_INVALID,
                                    "the shape %.60s is past the limits: widths of %d, %d experts, "
                                    "and a top-k of %d and of no more than the experts",
                                    name, MAX_WIDTH, MOEBIT_MAX_EXPERTS, MOEBIT_MAX_SLOTS);
        *shape = (moebit_shape){name,
                                (int32_t)sizes[0],
                                (int32_t)sizes[1],
                                (int32_t)sizes[2],
                                (int32_t)sizes[3],
                                MOEBIT_FORMAT_NVFP4};
        return MOEBIT_OK;
    }
    char names[128] = "";
    for (const moebit_shape *known = named_shapes; known->name; known++)
        moebit_list_append(names, sizeof names, known->name);
    return moebit_error_set(
        error, MOEBIT_INVALID,
        "unknown shape \"%.60s\": use %s, or HIDDEN,INTERMEDIATE,EXPERTS,TOP_K, each at least 1",
        name, names);
}
