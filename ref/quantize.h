/* Quantizing a matrix, finding its largest magnitudes, and decoding it. */
#ifndef MOEBIT_REF_QUANTIZE_H
#define MOEBIT_REF_QUANTIZE_H

#include "common/jobs/quantize.h"
#include "common/numerics/recipe_fp8.h"
#include "common/numerics/recipe_int4.h"
#include "common/numerics/recipe_mx.h"

MOEBIT_INLINE bool moebit_source_is_live(const moebit_source *source, int64_t row)
{
    return !source->route_experts || source->route_experts[row] >= 0;
}

MOEBIT_INLINE float moebit_source_value(const moebit_source *source, int64_t row, int64_t col)
{
    if (!source->route_weights)
        return moebit_load(source->x, row, col);
    const float x = moebit_load(source->x, row / source->routes_per_row, col);
    return moebit_round_bf16(x * moebit_round_bf16(source->route_weights[row]));
}

/* Over every `step`th column of the group from its `start`th, so that threads can share one. */
MOEBIT_INLINE float moebit_amax_part(const moebit_amax_job *job, int64_t row, int64_t group,
                                     int start, int step)
{
    const int64_t end = moebit_least((group + 1) * job->width, job->source.cols);
    float amax = 0;
    if (moebit_source_is_live(&job->source, row))
        for (int64_t col = group * job->width + start; col < end; col += step)
            amax = moebit_max(amax, fabsf(moebit_source_value(&job->source, row, col)));
    return amax;
}

MOEBIT_INLINE void moebit_amax_at(const moebit_amax_job *job, int64_t row, int64_t group)
{
    job->amax[row * job->cols + group] = moebit_amax_part(job, row, group, 0, 1);
}

MOEBIT_INLINE moebit_global_scale moebit_quantize_global(const moebit_quantize_job *job,
                                                         int64_t row)
{
    if (job->per_token_base != 0)
        return moebit_nvfp4_token_scale(job->recipe, job->amax[row], job->per_token_base);
    moebit_global_scale global = {1, 1, 0};
    if (job->encode || job->decode) {
        const int32_t *experts = job->source.route_experts;
        const int64_t at = experts ? (int64_t)experts[row] * job->expert_stride : 0;
        global.encode = job->encode ? job->encode[at] : 1 / job->decode[at];
        global.decode = job->decode ? job->decode[at] : 1 / job->encode[at];
    } else if (moebit_scaling_of(job->out.format) == MOEBIT_SCALING_TENSOR) {
        global.decode = moebit_fp8_tensor_scale(job->recipe, job->source.x.dtype, job->amax[0]);
        global.encode = 1 / global.decode;
    } else if (job->amax) {
        return moebit_nvfp4_tensor_scale(job->recipe, job->amax[0], job->source.x.dtype);
    }
    return global;
}

MOEBIT_INLINE float moebit_quantize_block_amax(const moebit_quantize_job *job, int64_t row,
                                               int64_t block)
{
    const int64_t blocks = moebit_ceil_div(job->width, MOEBIT_FP8_BLOCK);
    const int64_t first = row - row % job->out.block_rows;
    float amax = 0;
    for (int64_t r = first; r < moebit_least(first + job->out.block_rows, job->rows); r++)
        amax = moebit_max(amax, job->amax[r * blocks + block]);
    return amax;
}

MOEBIT_INLINE void moebit_quantize_block_scaled(const moebit_quantize_job *job, int64_t row,
                                                int64_t unit, const float *x, bool live)
{
    const moebit_format format = job->out.format;
    const int count = moebit_quantize_unit(format);
    uint8_t codes[MOEBIT_MX_BLOCK] = {0};
    uint8_t scale = 0;
    moebit_global_scale global = {0, 0, 0};
    if (live && moebit_scales_type_of(format) == MOEBIT_SCALES_E4M3) {
        global = moebit_quantize_global(job, row);
        scale =
            moebit_nvfp4_is_4over6(job->recipe)
                ? moebit_nvfp4_quantize_4over6(job->recipe, &job->four_over_six, x, global, codes)
                : moebit_nvfp4_quantize(job->recipe, x, global, job->source.x.dtype, codes);
    } else if (live) {
        scale = moebit_mx_quantize(job->recipe, moebit_is_fp4(format), x, codes);
    }
    if (job->per_token_base != 0 && unit == 0)
        job->token_scale[row] = moebit_canonical(global.decode);
    if (job->width == 0)
        return;
    *moebit_scale_byte(&job->out, row, unit) = scale;
    uint8_t *data = job->out.data + row * job->out.data_stride;
    if (moebit_is_fp4(format))
        for (int i = 0; i < count; i += 2)
            data[(unit * count + i) / 2] = (uint8_t)(codes[i] | codes[i + 1] << 4);
    else
        memcpy(data + unit * count, codes, MOEBIT_MX_BLOCK);
}

MOEBIT_INLINE moebit_fp8_encoding moebit_quantize_tensor_encoding(const moebit_quantize_job *job,
                                                                  int64_t row, bool live)
{
    moebit_global_scale global = {0, 0, 0};
    if (live)
        global = moebit_quantize_global(job, row);
    return moebit_fp8_tensor_encoding(job->recipe, global.encode, global.decode);
}

/* Of a row or a block. */
MOEBIT_INLINE float moebit_quantize_fp8_scale(const moebit_quantize_job *job, float amax)
{
    const moebit_dtype dtype = job->source.x.dtype;
    return moebit_has_row_scales(job->out.format)
               ? moebit_fp8_token_scale(job->recipe, dtype, amax, job->amax_limit)
               : moebit_fp8_block_scale(job->recipe, job->scale_type, dtype, amax);
}

MOEBIT_INLINE void moebit_quantize_fp8(const moebit_quantize_job *job, int64_t row, int64_t first,
                                       int count, const float *x, bool live)
{
    const moebit_operand *out = &job->out;
    uint8_t *data = count > 0 ? out->data + row * out->data_stride + first : NULL;
    if (moebit_scaling_of(out->format) == MOEBIT_SCALING_TENSOR) {
        const moebit_fp8_encoding encoding = moebit_quantize_tensor_encoding(job, row, live);
        for (int i = 0; i < count; i++)
            data[i] = moebit_fp8_code(encoding, x[i]);
        return;
    }
    const bool by_token = moebit_has_row_scales(out->format);
    if (!by_token && count == 0)
        return;
    const int64_t block = by_token ? 0 : first / MOEBIT_FP8_BLOCK;
    const float amax = by_token ? job->amax[row] : moebit_quantize_block_amax(job, row, block);
    const float scale = moebit_quantize_fp8_scale(job, amax);
    const moebit_fp8_encoding encoding =
        moebit_fp8_encoding_of(job->recipe, job->scale_type, amax, scale);
    if (first == block * MOEBIT_FP8_BLOCK && row % out->block_rows == 0)
        ((float *)out->scales)[row / out->block_rows * out->scale_stride + block] =
            live ? scale : 0.0f;
    for (int i = 0; i < count; i++)
        data[i] = moebit_fp8_code(encoding, x[i]);
}

/* A unit is a whole group, which is read twice rather than held. */
MOEBIT_INLINE void moebit_quantize_int4(const moebit_quantize_job *job, int64_t row, int64_t first,
                                        int count)
{
    if (count <= 0)
        return;
    float least = 0, most = 0;
    for (int i = 0; i < count; i++) {
        const float x = moebit_source_value(&job->source, row, first + i);
        least = x < least ? x : least;
        most = x > most ? x : most;
    }
    const bool bf16 = moebit_scales_type_of(job->out.format) == MOEBIT_SCALES_BF16;
    const moebit_int4_scale scale = moebit_int4_scale_of(
        job->recipe, least, most, job->source.x.dtype, bf16 ? MOEBIT_DTYPE_BF16 : MOEBIT_DTYPE_F16);
    *moebit_scale_word(&job->out, row, first) =
        bf16 ? moebit_bf16_encode(scale.value) : moebit_f16_encode(scale.value);
    for (int64_t col = first; col < first + count; col += 2)
        job->out.data[row * job->out.data_stride + col / 2] =
            (uint8_t)(moebit_int4_code(scale, moebit_source_value(&job->source, row, col)) |
                      moebit_int4_code(scale, moebit_source_value(&job->source, row, col + 1))
                          << 4);
}

MOEBIT_INLINE void moebit_convert(const moebit_operand *out, int64_t row, int64_t col, float x)
{
    uint8_t *data = out->data + row * out->data_stride;
    switch (moebit_element_of(out->format)) {
    case MOEBIT_ELEMENT_E4M3:
        data[col] = moebit_e4m3_encode(x);
        break;
    case MOEBIT_ELEMENT_E5M2:
        data[col] = moebit_e5m2_encode(x);
        break;
    case MOEBIT_ELEMENT_BF16:
        ((uint16_t *)data)[col] = moebit_bf16_encode(x);
        break;
    case MOEBIT_ELEMENT_F16:
        ((uint16_t *)data)[col] = moebit_f16_encode(x);
        break;
    case MOEBIT_ELEMENT_F32:
        ((float *)data)[col] = x;
        break;
    case MOEBIT_ELEMENT_E2M1: /* never without scales */
    case MOEBIT_ELEMENT_INT4:
    case MOEBIT_ELEMENT_NONE:
        break;
    }
}

/* Writes the optional global scales. Unit (0, 0) does this, and exists even in an empty tensor. */
MOEBIT_INLINE void moebit_quantize_report_global(const moebit_quantize_job *job)
{
    if (!job->encode_out && !job->decode_out)
        return;
    const moebit_global_scale global = moebit_quantize_global(job, 0);
    if (job->encode_out)
        *job->encode_out = moebit_canonical(global.encode);
    if (job->decode_out)
        *job->decode_out = moebit_canonical(global.decode);
}

MOEBIT_INLINE void moebit_quantize_at(const moebit_quantize_job *job, int64_t row, int64_t unit)
{
    const moebit_format format = job->out.format;
    const int size = moebit_quantize_unit(format);
    const int64_t first = unit * size;
    const int count = (int)moebit_least(size, job->width - first);
    const bool live = moebit_source_is_live(&job->source, row);
    if (row == 0 && unit == 0)
        moebit_quantize_report_global(job);

    float x[MOEBIT_MX_BLOCK] = {0};
    for (int i = 0; live && i < size && i < MOEBIT_MX_BLOCK && first + i < job->source.cols; i++)
        x[i] = moebit_source_value(&job->source, row, first + i);

    switch (moebit_scales_type_of(format)) {
    case MOEBIT_SCALES_E4M3:
    case MOEBIT_SCALES_E8M0:
        moebit_quantize_block_scaled(job, row, unit, x, live);
        break;
    case MOEBIT_SCALES_F32:
        moebit_quantize_fp8(job, row, first, count, x, live);
        break;
    case MOEBIT_SCALES_BF16:
    case MOEBIT_SCALES_F16:
        moebit_quantize_int4(job, row, first, count);
        break;
    case MOEBIT_SCALES_NONE:
        for (int i = 0; i < count; i++)
            moebit_convert(&job->out, row, first + i, x[i]);
        break;
    }
}

MOEBIT_INLINE void moebit_dequantize_at(const moebit_dequantize_job *job, int64_t row, int64_t col)
{
    float value = moebit_operand_element(&job->x, row, col) *
                  moebit_operand_block_scale(&job->x, row, col) *
                  moebit_operand_interval_scale(&job->x, row, col);
    if (job->encode)
        value /= *job->encode;
    if (job->decode)
        value *= job->decode[row * job->decode_stride];
    moebit_store(job->y, row, col, value);
}

#endif
