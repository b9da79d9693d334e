#include "common/runtime/shapes.h"

#include <inttypes.h>

/* The extents other than 1 among the first `axes`. */
typedef struct extents {
    int64_t at[MOEBIT_MAX_AXES];
    int count;
} extents;

static extents long_axes(const moebit_tensor *tensor, int axes)
{
    extents found = {0};
    for (int axis = 0; moebit_present(tensor) && axis < axes && axis < MOEBIT_MAX_AXES; axis++)
        if (tensor->shape[axis] != 1)
            found.at[found.count++] = tensor->shape[axis];
    return found;
}

bool moebit_expect_vector(moebit_context *context, const char *name, const moebit_tensor *tensor)
{
    const extents axes = long_axes(tensor, tensor->rank);
    return axes.count <= 1 ||
           moebit_invalid(context,
                          "%s has axes of %" PRId64 " and %" PRId64 "; it must be a vector", name,
                          axes.at[0], axes.at[1]);
}

bool moebit_expect_same_rows(moebit_context *context, const moebit_named_tensor *tensors)
{
    const char *first = NULL;
    extents wanted = {0};
    for (; tensors->name; tensors++) {
        const extents axes = long_axes(tensors->tensor, tensors->tensor->rank - 1);
        if (axes.count <= 1)
            continue;
        if (first && memcmp(axes.at, wanted.at, sizeof axes.at) != 0)
            return moebit_invalid(context,
                                  "%s has tokens along axes of %" PRId64 " and %" PRId64
                                  ", but %s of %" PRId64 " and %" PRId64 "; give them one order",
                                  tensors->name, axes.at[0], axes.at[1], first, wanted.at[0],
                                  wanted.at[1]);
        first = tensors->name;
        wanted = axes;
    }
    return true;
}
