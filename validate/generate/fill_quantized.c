/* Quantized tensors of any size at the speed of a copy: a pool of short pieces is quantized for
 * real, and rows are put together from pieces chosen at random. */
#include "validate/generate/generator.h"

#include "common/options/layouts.h"
#include "validate/case/staging.h"
#include "validate/generate/data_kinds.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define PIECE 128 /* elements; a multiple of every block */
#define MAX_PIECES 8192
#define MAX_RANDOMIZED_PIECES 64
#define FLOAT_FRACTION_BITS 23
#define NVFP4_RANGE 2688.0f

typedef struct pool {
    moebit_tensor values;
    moebit_tensor data;
    moebit_tensor scale;
    float decode_scale;
} pool;

static bool allocate(moebit_tensor *tensor)
{
    tensor->data = calloc(moebit_count_bytes(tensor) + 1, 1);
    return tensor->data != NULL;
}

static void quantize_pool(moebit_generator *generator, const moebit_quantized_request *request,
                          moebit_random *random, pool *pieces)
{
    float *values = pieces->values.data;
    float amax = 0;
    for (int64_t first = 0; first < moebit_count_elements(&pieces->values); first += PIECE) {
        moebit_fill_ordinary(generator, random, values + first, PIECE, request->deviation);
        for (int64_t i = first; i < first + PIECE; i++)
            amax = fmaxf(amax, fabsf(values[i]));
    }
    moebit_quantize_args args;
    moebit_quantize_defaults(&args, sizeof args);
    args.format = request->format;
    args.x = pieces->values;
    args.data = pieces->data;
    args.scale = pieces->scale;
    if (request->format == MOEBIT_FORMAT_NVFP4) {
        pieces->decode_scale = amax / NVFP4_RANGE;
        args.global_decode_scale = moebit_tensor_1d(&pieces->decode_scale, MOEBIT_DTYPE_F32, 1);
    }
    generator->status = moebit_context_status(
        generator->converter, moebit_quantize(generator->converter, &args), generator->error);
    if (moebit_scaling_of(request->format) == MOEBIT_SCALING_TENSOR ||
        (moebit_has_row_scales(request->format) && !request->scale_name))
        memcpy(&pieces->decode_scale, pieces->scale.data, sizeof pieces->decode_scale);
}

/* Copies one row of `from` to the `place`th such stretch of a row of `to`, as far as it fits. */
static void paste(const moebit_tensor *to, int64_t row, int64_t place, const moebit_tensor *from,
                  int64_t piece)
{
    int64_t size = (int64_t)moebit_dtype_size(to->dtype);
    int64_t cols = to->shape[to->rank - 1];
    int64_t length = from->shape[from->rank - 1];
    int64_t left = cols - place * length;
    if (left > 0)
        memcpy((char *)to->data + (row * cols + place * length) * size,
               (const char *)from->data + piece * length * size,
               (size_t)((left < length ? left : length) * size));
}

static void assemble(moebit_random *random, const pool *pieces, int64_t cols,
                     const moebit_tensor *data, const moebit_tensor *scale)
{
    int64_t rows = moebit_tensor_rows(data);
    int64_t scale_rows = moebit_present(scale) ? moebit_tensor_rows(scale) : 0;
    bool one_scale = pieces->scale.rank == 1;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t place = 0; place * PIECE < cols; place++) {
            int64_t piece = moebit_random_between(random, 0, pieces->data.shape[0] - 1);
            paste(data, row, place, &pieces->data, piece);
            if (row < scale_rows)
                paste(scale, row, place, &pieces->scale, one_scale ? 0 : piece);
        }
    }
}

/* Packed fp8_block scales are the exponents of the floats. */
static void keep_exponents(moebit_tensor *scales)
{
    const moebit_tensor floats = *scales;
    scales->dtype = MOEBIT_DTYPE_U8;
    for (int64_t i = 0; i < moebit_count_elements(scales); i++)
        moebit_element_put(scales, i, moebit_element_bits(&floats, i) >> FLOAT_FRACTION_BITS);
}

void moebit_swizzle_made(moebit_generator *generator, const char *name, moebit_format format,
                         moebit_scale_layout layout)
{
    moebit_tensor linear = moebit_made_tensor(generator, name);
    if (layout == MOEBIT_SCALE_LAYOUT_LINEAR || !moebit_present(&linear) ||
        !moebit_scale_layout_applies(layout, format))
        return;
    moebit_swizzle_args args;
    moebit_swizzle_defaults(&args, sizeof args);
    args.scale_layout = layout;
    args.linear = linear;
    if (!allocate(&args.linear)) {
        generator->status = moebit_error_memory(generator->error);
        return;
    }
    memcpy(args.linear.data, linear.data, moebit_count_bytes(&linear));
    if (layout == MOEBIT_SCALE_LAYOUT_PACKED && linear.dtype == MOEBIT_DTYPE_F32)
        keep_exponents(&args.linear);
    args.swizzled = moebit_make_zeros(generator, name, moebit_swizzled_shape(layout, args.linear));
    if (moebit_generator_ok(generator))
        generator->status = moebit_context_status(
            generator->converter, moebit_swizzle(generator->converter, &args), generator->error);
    if (!moebit_goes_by_columns(layout))
        moebit_poison_scales(generator, format, layout, &args.linear, &args.swizzled);
    free(args.linear.data);
}

static void make_from_pool(moebit_generator *generator, const moebit_quantized_request *request,
                           pool *pieces)
{
    moebit_random random = moebit_tensor_stream(generator, request->name);
    quantize_pool(generator, request, &random, pieces);
    moebit_tensor scale = {0};
    if (request->scale_name)
        scale = moebit_scale_shape(request->format, request->plain, request->block_rows);
    scale = moebit_make_zeros(generator, request->scale_name, scale);
    moebit_tensor data = moebit_make_zeros(generator, request->name,
                                           moebit_data_shape(request->format, request->plain));
    if (!moebit_generator_ok(generator))
        return;
    assemble(&random, pieces, moebit_tensor_cols(&request->plain), &data, &scale);
    moebit_sprinkle(generator, &random, &data);
    moebit_sprinkle(generator, &random, &scale);
    generator->has_data |= moebit_count_elements(&data) > 0;
    if (request->scale_name)
        moebit_swizzle_made(generator, request->scale_name, request->format, request->scale_layout);
}

float moebit_make_quantized(moebit_generator *generator, const moebit_quantized_request *request)
{
    int64_t count = moebit_tensor_rows(&request->plain) + 8;
    int64_t most = generator->randomized ? MAX_RANDOMIZED_PIECES : MAX_PIECES;
    pool pieces = {.decode_scale = 1};
    pieces.values = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, count < most ? count : most, PIECE);
    pieces.data = moebit_data_shape(request->format, pieces.values);
    pieces.scale = moebit_scale_shape(request->format, pieces.values, 1);
    bool allocated = allocate(&pieces.values) && allocate(&pieces.data) &&
                     (!moebit_present(&pieces.scale) || allocate(&pieces.scale));
    if (moebit_generator_ok(generator) && !allocated)
        generator->status = moebit_error_memory(generator->error);
    if (moebit_generator_ok(generator))
        make_from_pool(generator, request, &pieces);
    free(pieces.values.data);
    free(pieces.data.data);
    free(pieces.scale.data);
    return pieces.decode_scale;
}
