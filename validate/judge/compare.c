#include "validate/judge/compare.h"

#include "io/safetensors.h"
#include "validate/case/elements.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static bool same_encoding(moebit_dtype a, moebit_dtype b)
{
    return a == b || (moebit_dtype_size(a) == 1 && moebit_dtype_size(b) == 1);
}

bool moebit_comparable(moebit_dtype expected, moebit_dtype actual)
{
    return same_encoding(expected, actual) ||
           (moebit_is_float(expected) && moebit_is_float(actual)) ||
           (moebit_is_index(expected) && moebit_is_index(actual));
}

static bool same_value(double a, double b)
{
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

moebit_difference moebit_compare(const moebit_tensor *expected, const moebit_tensor *actual)
{
    moebit_difference difference = {0};
    bool by_bits = same_encoding(expected->dtype, actual->dtype);
    size_t bytes = moebit_count_bytes(expected);
    if (bytes == 0 || (by_bits && memcmp(expected->data, actual->data, bytes) == 0))
        return difference;

    double error = 0;
    double size = 0;
    int64_t count = moebit_count_elements(expected);
    const int64_t cols = moebit_tensor_cols(expected);
    double row_error = 0, row_sizes[2] = {0};
    for (int64_t i = 0; i < count; i++) {
        double a = moebit_element_value(expected, i);
        double b = moebit_element_value(actual, i);
        bool same = by_bits ? moebit_element_bits(expected, i) == moebit_element_bits(actual, i)
                            : same_value(a, b);
        if (!same && difference.count++ == 0)
            difference.first = i;
        if (isfinite(a) && isfinite(b)) {
            error += (a - b) * (a - b);
            size += b * b;
            row_error += (a - b) * (a - b);
            row_sizes[0] += a * a;
            row_sizes[1] += b * b;
        } else if (!same_value(a, b)) {
            error = INFINITY;
        }
        if ((i + 1) % cols != 0)
            continue;
        if (row_error > 0 && cols > 1)
            difference.worst_row =
                fmax(difference.worst_row, sqrt(row_error / fmax(row_sizes[0], row_sizes[1])));
        row_error = row_sizes[0] = row_sizes[1] = 0;
    }
    if (difference.count && !moebit_is_float(expected->dtype))
        difference.distance = INFINITY;
    else if (difference.count && error > 0)
        difference.distance = size > 0 ? sqrt(error / size) : INFINITY;
    return difference;
}

typedef struct element_text {
    char text[64];
} element_text;

static element_text describe_element(const moebit_tensor *tensor, int64_t index)
{
    element_text element;
    double value = moebit_element_value(tensor, index);
    uint64_t bits = moebit_element_bits(tensor, index);
    int digits = 2 * (int)moebit_dtype_size(tensor->dtype);
    if (moebit_is_index(tensor->dtype))
        snprintf(element.text, sizeof element.text, "%.0f", value);
    else if (tensor->dtype == MOEBIT_DTYPE_U8)
        snprintf(element.text, sizeof element.text, "0x%02" PRIx64, bits);
    else
        snprintf(element.text, sizeof element.text, "%.9g (0x%0*" PRIx64 ")", value, digits, bits);
    return element;
}

void moebit_describe_difference(const moebit_tensor *expected, const moebit_tensor *actual,
                                const moebit_difference *difference, char *text, size_t size)
{
    int64_t place[MOEBIT_MAX_AXES] = {0};
    int64_t rest = difference->first;
    for (int axis = expected->rank - 1; axis >= 0; axis--) {
        place[axis] = rest % expected->shape[axis];
        rest /= expected->shape[axis];
    }
    char coordinate[MOEBIT_SHAPE_TEXT_SIZE];
    snprintf(text, size, "%" PRId64 " of %" PRId64 " elements differ, first at %s: %s, not %s",
             difference->count, moebit_count_elements(expected),
             moebit_shape_text(expected->rank, place, coordinate),
             describe_element(actual, difference->first).text,
             describe_element(expected, difference->first).text);
}
