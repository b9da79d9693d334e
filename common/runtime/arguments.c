#include "common/runtime/arguments.h"

#include <inttypes.h>
#include <stdio.h>

#define MAX_SPAN ((int64_t)1 << 56) /* elements; keeps byte offsets within 64 bits */

typedef struct phrase {
    char text[112];
} phrase;

bool moebit_adopt(moebit_context *context, void *defaulted, size_t size, const void *given)
{
    if (!given)
        return moebit_invalid(context, "the arguments are NULL");
    moebit_error error;
    const moebit_status status = moebit_sized_read(defaulted, size, given, &error);
    return status == MOEBIT_OK || moebit_fail(context, status, "%s", error.message);
}

bool moebit_expect_choice(moebit_context *context, const char *key, int value)
{
    return moebit_choice_name(key, value)[0] != '?' ||
           moebit_invalid(context, "%d is not a value of %s", value, key);
}

bool moebit_expect_range(moebit_context *context, const char *name, int64_t value, int64_t least,
                         int64_t most)
{
    return (value >= least && value <= most) ||
           moebit_invalid(context, "%s (%" PRId64 ") must be from %" PRId64 " to %" PRId64, name,
                          value, least, most);
}

bool moebit_expect_multiple(moebit_context *context, const char *name, int64_t value, int64_t step,
                            const char *reason)
{
    return step == 0 || value % step == 0 ||
           moebit_invalid(context, "%s (%" PRId64 ") must be a multiple of %" PRId64 " for %s",
                          name, value, step, reason);
}

static void append(phrase *to, const char *separator, const char *word)
{
    const size_t used = strlen(to->text);
    (void)snprintf(to->text + used, sizeof to->text - used, "%s%s", used ? separator : "", word);
}

static phrase shape_of(const moebit_tensor *tensor)
{
    phrase shape = {""};
    for (int axis = 0; axis < tensor->rank; axis++) {
        char extent[24];
        (void)snprintf(extent, sizeof extent, "%" PRId64, tensor->shape[axis]);
        append(&shape, ", ", extent);
    }
    return shape;
}

static phrase list_dtypes(unsigned dtypes)
{
    phrase list = {""};
    const char *const *names = moebit_choices("dtype");
    for (int dtype = 0; names[dtype]; dtype++)
        if (dtype != MOEBIT_DTYPE_NONE && dtypes & MOEBIT_ONLY(dtype))
            append(&list, " or ", names[dtype]);
    return list;
}

static bool expect_extents(moebit_context *context, const char *name, const moebit_tensor *tensor)
{
    if (tensor->rank < 0 || tensor->rank > MOEBIT_MAX_AXES)
        return moebit_invalid(context, "%s has %d axes; the limit is %d", name, tensor->rank,
                              MOEBIT_MAX_AXES);
    int64_t rows = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t extent = tensor->shape[axis];
        const bool leading = axis + 1 < tensor->rank;
        if (extent < 0 || extent > MOEBIT_MAX_EXTENT ||
            (leading && rows * extent > MOEBIT_MAX_EXTENT))
            return moebit_invalid(context,
                                  "%s has shape [%s]; rows and columns must be from 0 to %d", name,
                                  shape_of(tensor).text, MOEBIT_MAX_EXTENT);
        rows *= leading ? extent : 1;
    }
    const int64_t cols = moebit_tensor_cols(tensor);
    if (moebit_stride(tensor) < cols || moebit_stride(tensor) > MAX_SPAN / moebit_most(rows, 1))
        return moebit_invalid(context,
                              "%s has shape [%s], which a row stride of %" PRId64 " does not fit",
                              name, shape_of(tensor).text, moebit_stride(tensor));
    return true;
}

bool moebit_expect_tensor(moebit_context *context, const char *name, const moebit_tensor *tensor,
                          unsigned dtypes)
{
    if (!moebit_present(tensor))
        return (dtypes & MOEBIT_OPTIONAL) || moebit_invalid(context, "%s is missing", name);
    const size_t element_bytes = moebit_dtype_size(tensor->dtype);
    if (element_bytes == 0 || !(dtypes & MOEBIT_ONLY(tensor->dtype)))
        return moebit_invalid(context, "%s is %s; it must be %s", name,
                              moebit_choice_name("dtype", (int)tensor->dtype),
                              list_dtypes(dtypes).text);
    if (!expect_extents(context, name, tensor))
        return false;
    if (moebit_elements(tensor) > 0 && !tensor->data)
        return moebit_invalid(context, "%s has elements but its data is NULL", name);
    return (uintptr_t)tensor->data % element_bytes == 0 ||
           moebit_invalid(context, "%s is not aligned to its %zu-byte elements", name,
                          element_bytes);
}

bool moebit_expect_matrix(moebit_context *context, const char *name, const moebit_tensor *tensor,
                          unsigned dtypes, int64_t rows, int64_t cols)
{
    if (!moebit_expect_tensor(context, name, tensor, dtypes))
        return false;
    if (!moebit_present(tensor) ||
        (moebit_tensor_rows(tensor) == rows && moebit_tensor_cols(tensor) == cols))
        return true;
    return moebit_invalid(context, "%s has shape [%s]; it must have %" PRId64 " rows of %" PRId64,
                          name, shape_of(tensor).text, rows, cols);
}

bool moebit_expect_flat(moebit_context *context, const char *name, const moebit_tensor *tensor,
                        unsigned dtypes, int64_t count)
{
    if (!moebit_expect_tensor(context, name, tensor, dtypes))
        return false;
    if (!moebit_present(tensor))
        return true;
    if (moebit_elements(tensor) != count)
        return moebit_invalid(context, "%s has shape [%s]; it must have %" PRId64 " elements", name,
                              shape_of(tensor).text, count);
    return count == 0 || moebit_tensor_rows(tensor) == 1 ||
           moebit_stride(tensor) == moebit_tensor_cols(tensor) ||
           moebit_invalid(context, "%s must have no gaps between its rows", name);
}

bool moebit_expect_absent(moebit_context *context, const char *name, const moebit_tensor *tensor,
                          const char *reason)
{
    return !moebit_present(tensor) || moebit_invalid(context, "%s does not apply %s", name, reason);
}
