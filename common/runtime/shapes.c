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

bool moebit_expect_experts_first(moebit_context *context, const char *name,
                                 const moebit_tensor *tensor, int64_t experts)
{
    const extents axes = long_axes(tensor, tensor->rank - 1);
    return axes.count <= 1 || axes.at[0] == experts || tensor->shape[0] == experts ||
           moebit_invalid(context, "%s must have its %" PRId64 " experts along the first axis",
                          name, experts);
}

bool moebit_expect_indices(moebit_context *context, const char *name, const moebit_tensor *tensor,
                           int64_t count, const char *what)
{
    if (!moebit_present(tensor) || context->backend.device_memory)
        return true;
    const moebit_view view = moebit_view_of(tensor);
    const int64_t rows = moebit_tensor_rows(tensor), cols = moebit_tensor_cols(tensor);
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t col = 0; col < cols; col++) {
            const int64_t index = moebit_load_index(view, row, col);
            if (index < -1 || index >= count)
                return moebit_invalid(context,
                                      "%s holds %" PRId64 ", but there are %" PRId64
                                      " %s; mark an empty slot with -1",
                                      name, index, count, what);
        }
    }
    return true;
}
