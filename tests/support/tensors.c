#include "tests/support/tensors.h"

#include <inttypes.h>
#include <string.h>

#define UNWRITTEN 0xa5

int64_t rows_of(moebit_tensor tensor)
{
    int64_t rows = tensor.dtype ? 1 : 0;
    for (int axis = 0; axis + 1 < tensor.rank; axis++)
        rows *= tensor.shape[axis];
    return rows;
}

int64_t cols_of(moebit_tensor tensor)
{
    return tensor.rank ? tensor.shape[tensor.rank - 1] : 1;
}

static int64_t stride_of(moebit_tensor tensor)
{
    return tensor.row_stride ? tensor.row_stride : cols_of(tensor);
}

static char *address(moebit_tensor tensor, int64_t row, int64_t col)
{
    int64_t index = row * stride_of(tensor) + col;
    return (char *)tensor.data + index * (int64_t)moebit_dtype_size(tensor.dtype);
}

static moebit_tensor with_memory(moebit_tensor tensor)
{
    if (!tensor.dtype)
        return ABSENT;
    size_t bytes = (size_t)(rows_of(tensor) * stride_of(tensor)) * moebit_dtype_size(tensor.dtype);
    tensor.data = memset(scratch(bytes), UNWRITTEN, bytes);
    return tensor;
}

moebit_tensor new_vector(moebit_dtype dtype, int64_t count)
{
    return with_memory(moebit_tensor_1d(NULL, dtype, count));
}

moebit_tensor new_matrix(moebit_dtype dtype, int64_t rows, int64_t cols)
{
    return with_memory(moebit_tensor_2d(NULL, dtype, rows, cols));
}

moebit_tensor new_stack(moebit_dtype dtype, int64_t matrices, int64_t rows, int64_t cols)
{
    return with_memory(moebit_tensor_3d(NULL, dtype, matrices, rows, cols));
}

moebit_tensor new_like(moebit_tensor model)
{
    model.row_stride = 0;
    return with_memory(model);
}

static moebit_tensor with_values(moebit_tensor tensor, const float *values)
{
    for (int64_t i = 0; i < rows_of(tensor) * cols_of(tensor); i++)
        set(tensor, 0, i, values[i]);
    return tensor;
}

moebit_tensor vector_of(moebit_dtype dtype, int64_t count, const float *values)
{
    return with_values(new_vector(dtype, count), values);
}

moebit_tensor matrix_of(moebit_dtype dtype, int64_t rows, int64_t cols, const float *values)
{
    return with_values(new_matrix(dtype, rows, cols), values);
}

moebit_tensor scalar_of(float value)
{
    return vector_of(MOEBIT_DTYPE_F32, 1, &value);
}

static moebit_tensor copy_into(moebit_tensor to, moebit_tensor from)
{
    size_t row_bytes = (size_t)cols_of(from) * moebit_dtype_size(from.dtype);
    for (int64_t row = 0; row < rows_of(from); row++)
        memcpy(address(to, row, 0), address(from, row, 0), row_bytes);
    return to;
}

moebit_tensor copy_of(moebit_tensor tensor)
{
    return copy_into(new_like(tensor), tensor);
}

moebit_tensor converted(moebit_tensor tensor, moebit_dtype dtype)
{
    moebit_tensor result = tensor;
    result.dtype = dtype;
    result = new_like(result);
    for (int64_t row = 0; row < rows_of(tensor); row++)
        for (int64_t col = 0; col < cols_of(tensor); col++)
            set(result, row, col, get(tensor, row, col));
    return result;
}

moebit_tensor strided(moebit_tensor tensor)
{
    moebit_tensor wide = tensor;
    wide.row_stride = cols_of(tensor) + 3;
    return copy_into(with_memory(wide), tensor);
}

moebit_tensor slice(moebit_tensor tensor, int64_t first, int64_t count)
{
    if (!tensor.dtype)
        return ABSENT;
    tensor.shape[0] = 1;
    tensor.data =
        tensor.rank == 1 ? address(tensor, 0, first) : address(tensor, first * rows_of(tensor), 0);
    tensor.shape[0] = count;
    return tensor;
}

moebit_tensor gathered(moebit_tensor tensor, const int32_t *order, int64_t count)
{
    moebit_tensor result = tensor;
    result.shape[0] = count;
    result = new_like(result);
    for (int64_t i = 0; i < count; i++)
        copy_into(slice(result, i, 1), slice(tensor, order[i], 1));
    return result;
}

const element_type *element_type_of(moebit_dtype dtype)
{
    static const element_type *const types[MOEBIT_DTYPE_I64 + 1] = {
        [MOEBIT_DTYPE_F32] = &F32,   [MOEBIT_DTYPE_BF16] = &BF16, [MOEBIT_DTYPE_F16] = &F16,
        [MOEBIT_DTYPE_E4M3] = &E4M3, [MOEBIT_DTYPE_E5M2] = &E5M2,
    };
    return types[dtype];
}

/* Little-endian, like every machine that the library runs on. */
uint64_t get_code(moebit_tensor tensor, int64_t row, int64_t col)
{
    uint64_t code = 0;
    memcpy(&code, address(tensor, row, col), moebit_dtype_size(tensor.dtype));
    return code;
}

void set_code(moebit_tensor tensor, int64_t row, int64_t col, uint64_t code)
{
    memcpy(address(tensor, row, col), &code, moebit_dtype_size(tensor.dtype));
}

float get(moebit_tensor tensor, int64_t row, int64_t col)
{
    const element_type *type = element_type_of(tensor.dtype);
    uint32_t code = (uint32_t)get_code(tensor, row, col);
    return type ? decode(type, code) : (float)(int32_t)code;
}

void set(moebit_tensor tensor, int64_t row, int64_t col, float value)
{
    const element_type *type = element_type_of(tensor.dtype);
    set_code(tensor, row, col, type ? encode(type, value) : (uint64_t)(int64_t)value);
}

void fill(moebit_tensor tensor, float value)
{
    for (int64_t row = 0; row < rows_of(tensor); row++)
        for (int64_t col = 0; col < cols_of(tensor); col++)
            set(tensor, row, col, value);
}

float *get_row(moebit_tensor tensor, int64_t row)
{
    float *values = scratch((size_t)cols_of(tensor) * sizeof *values);
    for (int64_t col = 0; col < cols_of(tensor); col++)
        values[col] = get(tensor, row, col);
    return values;
}

uint32_t get_nibble(moebit_tensor tensor, int64_t row, int64_t col)
{
    uint32_t byte = (uint32_t)get_code(tensor, row, col / 2);
    return col % 2 ? byte / 16 : byte % 16;
}

void set_nibble(moebit_tensor tensor, int64_t row, int64_t col, uint32_t code)
{
    uint32_t other = get_nibble(tensor, row, col ^ 1);
    set_code(tensor, row, col / 2, col % 2 ? code * 16 + other : other * 16 + code);
}

/* The index of the first element that differs, or -1. */
static int64_t first_difference(moebit_tensor a, moebit_tensor b)
{
    if (a.dtype != b.dtype || rows_of(a) != rows_of(b) || cols_of(a) != cols_of(b))
        fail_case("the tensors differ in type or shape");
    for (int64_t row = 0; row < rows_of(a); row++)
        for (int64_t col = 0; col < cols_of(a); col++)
            if (get_code(a, row, col) != get_code(b, row, col))
                return row * cols_of(a) + col;
    return -1;
}

bool same_bits(moebit_tensor a, moebit_tensor b)
{
    return first_difference(a, b) < 0;
}

void assert_same(const char *name, moebit_tensor got, moebit_tensor want)
{
    int64_t index = first_difference(got, want);
    if (index < 0)
        return;
    int64_t row = index / cols_of(got), col = index % cols_of(got);
    fail_case("%s[%" PRId64 ", %" PRId64 "] is %#" PRIx64 " (%.9g), not %#" PRIx64 " (%.9g)", name,
              row, col, get_code(got, row, col), get(got, row, col), get_code(want, row, col),
              get(want, row, col));
}

void assert_untouched(const char *name, moebit_tensor tensor)
{
    assert_same(name, tensor, new_like(tensor));
}

void assert_bits(float got, float want)
{
    if (encode(&F32, got) != encode(&F32, want))
        fail_case("got %a (%.9g), not %a (%.9g)", got, got, want, want);
}
