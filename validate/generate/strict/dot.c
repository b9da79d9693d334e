/* Products that are all multiples of one unit, and whose magnitudes add up to less than the
 * narrowest accumulator holds. Every partial sum is then exact, in any order. */
#include "validate/generate/data_kinds.h"
#include "validate/generate/matrix.h"

#include "common/numerics/formats.h"

/* FP8 instructions keep 14 bits, and a product of integers from -2 to 2 is up to 4 units. */
#define FP8_PRODUCTS ((1 << 14) / 4 - 1)
/* Others keep 24. E2M1 values give up to 144 units, and scales from {1, 1.5, 2} 16 times that. */
#define WIDE_PRODUCTS ((1 << 24) / (144 * 16))

/* One element in `stride` is not zero, and neighbouring rows take turns. */
static void fill(moebit_generator *generator, const moebit_matrix *matrix, bool integers,
                 int64_t stride)
{
    moebit_random *random = &generator->random;
    int64_t block = moebit_format_describe(matrix->format)->block;
    for (int64_t row = 0; moebit_generator_ok(generator) && row < matrix->rows; row++) {
        for (int64_t col = row % stride; col < matrix->cols; col += stride) {
            int64_t code = moebit_random_between(random, 0, integers ? 4 : 15);
            moebit_matrix_put(matrix, row, col,
                              integers ? (float)(code - 2) : moebit_e2m1_decode((uint8_t)code));
        }
        for (int64_t col = 0; block && col < matrix->cols; col += block) {
            float scale = (float)moebit_random_between(random, 2, 4) / 2;
            bool any_mantissa = matrix->format == MOEBIT_FORMAT_NVFP4;
            moebit_matrix_put_scale(matrix, row, col, any_mantissa || scale == 1 ? scale : 2);
        }
    }
}

void moebit_make_strict_dot(moebit_generator *generator, void *arguments)
{
    const moebit_dot_args *args = arguments;
    if (!moebit_has_strict_inputs(args->a_format) || !moebit_has_strict_inputs(args->b_format)) {
        moebit_generator_refuse(generator, "strict inputs do not cover this format");
        return;
    }
    int64_t block = moebit_most(moebit_format_describe(args->a_format)->block,
                                moebit_format_describe(args->b_format)->block);
    int64_t depth = moebit_draw_width(generator, block, 0, generator->shape.hidden);
    int64_t cols =
        args->pairing == MOEBIT_PAIRING_ROWS ? generator->tokens : generator->shape.intermediate;
    bool fp8 = moebit_is_plain_fp8(args->a_format) && moebit_is_plain_fp8(args->b_format);
    moebit_matrix a =
        moebit_make_matrix(generator, "a", "a_scale", args->a_format,
                           moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, generator->tokens, depth));
    moebit_matrix b = moebit_make_matrix(generator, "b", "b_scale", args->b_format,
                                         moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, cols, depth));
    fill(generator, &b, fp8, 1);
    fill(generator, &a, fp8, moebit_parts(depth, fp8 ? FP8_PRODUCTS : WIDE_PRODUCTS));
}
