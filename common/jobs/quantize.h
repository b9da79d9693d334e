/* The jobs that ref/quantize.h defines. */
#ifndef MOEBIT_COMMON_JOBS_QUANTIZE_H
#define MOEBIT_COMMON_JOBS_QUANTIZE_H

#include "common/jobs/operand.h"
#include "common/numerics/recipe_nvfp4.h"
#include "common/numerics/typed.h"

typedef struct moebit_source {
    moebit_view x;
    int64_t cols;
    /* With router weights on the input there is a row per route, bf16(x * bf16(weight)). */
    const float *route_weights;
    int32_t routes_per_row;
    const int32_t *route_experts; /* optional: a row whose entry is negative is never read */
} moebit_source;

/* amax[row * cols + group] is over `width` columns. It starts from 0, so NaN is ignored. */
typedef struct moebit_amax_job {
    int64_t rows, cols;
    int64_t width;
    moebit_source source;
    float *amax;
} moebit_amax_job;

typedef struct moebit_quantize_job {
    int64_t rows, cols; /* cols counts units */
    int64_t width;      /* elements in a row of `out`; those beyond the source are zero */
    moebit_source source;
    moebit_operand out; /* rows that are not live get zero bytes */

    moebit_recipe recipe;
    moebit_four_over_six four_over_six;
    moebit_scale_type scale_type;
    float per_token_base;
    float amax_limit;

    /* The global scale in either direction or both. A row with an expert reads its expert's. */
    const float *encode, *decode;
    int32_t expert_stride;

    /* From the amax stage, where scales reach beyond a unit: one for the tensor, one per row,
     * or for fp8_block one per row and 128 columns. NULL otherwise. */
    const float *amax;

    float *token_scale;
    float *encode_out, *decode_out; /* optional */
} moebit_quantize_job;

MOEBIT_HOST_INLINE int moebit_quantize_unit(moebit_format format)
{
    return moebit_scaling_of(format) == MOEBIT_SCALING_BLOCK ? moebit_format_block(format)
                                                             : MOEBIT_MX_BLOCK;
}

MOEBIT_HOST_INLINE bool moebit_scales_whole_rows(const moebit_quantize_job *job)
{
    return job->per_token_base != 0 || moebit_has_row_scales(job->out.format);
}

typedef struct moebit_dequantize_job {
    int64_t rows, cols;
    moebit_operand x;
    const float *encode;   /* optional: divides */
    const float *decode;   /* optional: multiplies */
    int64_t decode_stride; /* between rows; 0 if one serves all */
    moebit_view y;
} moebit_dequantize_job;

#endif
