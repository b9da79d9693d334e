#include "cpu/kernels/kernels.h"

#include "cpu/kernels/recipe_mx.h"
#include "cpu/kernels/recipe_nvfp4.h"
#include "cpu/kernels/views.h"
#include "ref/quantize.h"

#define AHEAD_BYTES 4096 /* loads come in bursts, which the processor alone does not foresee */

/* One row of a moebit_source. */
typedef struct source_row {
    moebit_view x;
    int64_t row;
    int64_t cols; /* 0 if the row is not live */
    bool weighted;
    float weight;
} source_row;

INLINE source_row open_row(const moebit_source *source, int64_t row)
{
    source_row opened = {source->x, row, moebit_source_is_live(source, row) ? source->cols : 0,
                         source->route_weights != NULL, 1};
    if (opened.weighted) {
        opened.row = row / source->routes_per_row;
        opened.weight = moebit_round_bf16(source->route_weights[row]);
    }
    return opened;
}

/* Columns from `end` on, and beyond the source, are 0. */
INLINE vfloat read_row(const source_row *source, int64_t col, int64_t end)
{
    const int64_t count = moebit_least(end, source->cols) - col;
    if (count <= 0)
        return v_all(0);
    const vfloat x = v_load(source->x, source->row, col, count);
    return source->weighted ? v_keep(v_round_bf16(x * source->weight), count) : x;
}

/* Of BF16 columns from `*col` on, which it advances while two whole vectors are left. */
INLINE vfloat amax_of_pairs(const source_row *source, int64_t *col, int64_t end)
{
    const int64_t start = source->row * source->x.stride;
    vfloat evens = v_all(0), odds = v_all(0);
    for (; *col + 2 * LANES <= end; *col += 2 * LANES) {
        const vint pairs = vi_load((const uint16_t *)source->x.data + start + *col) & 0x7FFF7FFF;
        evens = v_max((vfloat)vi_shift_left(pairs, 16), evens);
        odds = v_max((vfloat)(pairs & ~0xFFFF), odds);
    }
    return v_max(evens, odds);
}

void KERNEL(amax)(const void *any, int64_t row, int64_t first, int64_t end)
{
    const moebit_amax_job *job = any;
    const source_row source = open_row(&job->source, row);
    for (int64_t group = first; group < end; group++) {
        const int64_t last = moebit_least((group + 1) * job->width, source.cols);
        vfloat lanes = v_all(0);
        int64_t col = group * job->width;
        if (!source.weighted && source.x.dtype == MOEBIT_DTYPE_BF16)
            lanes = amax_of_pairs(&source, &col, last);
        for (; col < last; col += LANES)
            lanes = v_max(v_abs(read_row(&source, col, last)), lanes);
        vint largest = (vint)lanes;
        for (int left = LANES; left > 1; left /= 2)
            largest = vi_max(v_evens(largest, largest), v_odds(largest, largest));
        job->amax[row * job->cols + group] = ((vfloat)largest)[0];
    }
}

NOT_INLINED void read_vectors(source_row source, int64_t col, int64_t end, int count, vint *x)
{
    for (int i = 0; i < count; i++)
        x[i] = (vint)read_row(&source, col + i * LANES, end);
}

/* Gives the blocks that start at `col` a lane each, and returns the bits of their amax. */
INLINE vint read_blocks(const source_row *source, int64_t col, int64_t end, int size,
                        vfloat *values)
{
    vint x[MOEBIT_MX_BLOCK];
    const bool whole = !source->weighted && col + size * LANES <= moebit_least(end, source->cols);
    const int64_t at = source->row * source->x.stride + col;
    if (whole && source->x.dtype == MOEBIT_DTYPE_BF16) {
        vint pairs[MOEBIT_MX_BLOCK / 2];
        UNROLLED
        for (int i = 0; i < size / 2; i++)
            pairs[i] = vi_load((const uint16_t *)source->x.data + at + 2 * i * LANES);
        UNROLLED
        for (int ahead = 0; ahead < 2 * size * LANES; ahead += LINE_BYTES)
            __builtin_prefetch((const uint8_t *)source->x.data + 2 * at + AHEAD_BYTES + ahead);
        v_transpose(pairs, size / 2);
        UNROLLED
        for (int i = 0; i < size; i++)
            x[i] = i % 2 ? pairs[i / 2] & ~0xFFFF : vi_shift_left(pairs[i / 2], 16);
    } else {
        read_vectors(*source, col, end, size, x);
        v_transpose(x, size);
    }
    vint amax = vi_all(0);
    UNROLLED
    for (int i = 0; i < size; i++) {
        values[i] = (vfloat)x[i];
        amax = vi_max(amax, x[i] & INT32_MAX);
    }
    return amax;
}

INLINE void write_blocks(const moebit_operand *out, int64_t row, int64_t first, int64_t count,
                         int size, int bits, const vint *codes, vint scales)
{
    const int per_word = 32 / bits, block_words = size / per_word;
    vint words[MOEBIT_MX_BLOCK / 4];
    UNROLLED
    for (int word = 0; word < block_words; word++) {
        words[word] = vi_all(0);
        UNROLLED
        for (int i = 0; i < per_word; i++)
            words[word] |= vi_shift_left(codes[word * per_word + i], bits * i);
    }
    v_transpose_back(words, block_words);
    uint8_t *data = out->data + row * out->data_stride + first * 4 * block_words;
    if (count == LANES)
        memcpy(data, words, (size_t)block_words * sizeof *words);
    else
        memcpy(data, words, (size_t)(count * block_words) * sizeof(int32_t));
    if (out->scale_layout == MOEBIT_SCALE_LAYOUT_LINEAR)
        v_store_codes(moebit_scale_byte(out, row, first), 1, count, scales);
    else
        for (int i = 0; i < count; i++)
            *moebit_scale_byte(out, row, first + i) = (uint8_t)scales[i];
}

NOT_INLINED void quantize_one_by_one(const moebit_quantize_job *job, int64_t row, int64_t first,
                                     int64_t end)
{
    for (int64_t unit = first; unit < end; unit++)
        moebit_quantize_at(job, row, unit);
}

INLINE void quantize_blocks(const moebit_quantize_job *job, moebit_format format, int64_t row,
                            int64_t first, int64_t end)
{
    const int size = moebit_quantize_unit(format), bits = moebit_is_fp4(format) ? 4 : 8;
    const source_row source = open_row(&job->source, row);
    const bool live = moebit_source_is_live(&job->source, row);
    const row_scale global =
        live && format == MOEBIT_FORMAT_NVFP4 ? make_row_scale(job, row) : (row_scale){0};
    const bool vectorised = format == MOEBIT_FORMAT_NVFP4 ? nvfp4_can_quantize(job->recipe, &global)
                                                          : mx_can_quantize(job->recipe);
    if (job->per_token_base != 0 && first == 0)
        job->token_scale[row] = moebit_canonical(global.global.decode);

    for (int64_t unit = first; unit < end; unit += LANES) {
        const int64_t count = moebit_least(LANES, end - unit);
        vfloat x[MOEBIT_MX_BLOCK];
        vint codes[MOEBIT_MX_BLOCK], scales = vi_all(0);
        if (live) {
            const vint amax = read_blocks(&source, unit * size, end * size, size, x);
            if (!vectorised || v_any(amax >= (int32_t)MOEBIT_INF_BITS)) {
                quantize_one_by_one(job, row, unit, unit + count);
                continue;
            }
            scales = format == MOEBIT_FORMAT_NVFP4
                         ? nvfp4_quantize(job, x, (vfloat)amax, &global, codes)
                         : mx_quantize(job->recipe, bits == 4, x, (vfloat)amax, codes);
        } else {
            memset(codes, 0, (size_t)size * sizeof *codes);
        }
        write_blocks(&job->out, row, unit, count, size, bits, codes, scales);
    }
}

INLINE vint fp8_code(moebit_fp8_encoding encoding, vfloat x)
{
    const vfloat y =
        encoding.divides ? x / encoding.factor : v_mul(encoding.flushes, x, v_all(encoding.factor));
    return encoding.clamps ? v_e4m3_clamped(y) : v_e4m3_encode(y);
}

/* Columns [first, end) of fp8_token or fp8_block, which share a scale. The first row of a block
 * does them all, so that its amax is found once. */
static void quantize_fp8(const moebit_quantize_job *job, int64_t row, int64_t first, int64_t end)
{
    const moebit_operand *out = &job->out;
    if (out->block_rows > 1 && row % out->block_rows != 0)
        return;
    const moebit_recipe recipe = job->recipe;
    const bool by_token = moebit_has_row_scales(out->format);
    const int64_t block = by_token ? 0 : first / MOEBIT_FP8_BLOCK;
    const float amax = by_token ? job->amax[row] : moebit_quantize_block_amax(job, row, block);
    const float scale = moebit_quantize_fp8_scale(job, amax);
    if (first == block * MOEBIT_FP8_BLOCK)
        ((float *)out->scales)[row / out->block_rows * out->scale_stride + block] =
            moebit_source_is_live(&job->source, row) ? scale : 0.0f;
    const moebit_fp8_encoding encoding =
        moebit_fp8_encoding_of(recipe, job->scale_type, amax, scale);
    for (const int64_t end_row = moebit_least(row + out->block_rows, job->rows); row < end_row;
         row++) {
        const source_row source = open_row(&job->source, row);
        uint8_t *data = out->data + row * out->data_stride;
        for (int64_t col = first; col < end; col += LANES)
            v_store_codes(data + col, 1, end - col,
                          fp8_code(encoding, read_row(&source, col, end)));
    }
}

INLINE vint int4_codes(moebit_int4_scale scale, vfloat x)
{
    const vfloat y =
        scale.by_reciprocal ? x * (1 / scale.value) : v_round_to(scale.rounding, x / scale.value);
    const vfloat clamped = v_min(v_max(v_select(v_abs(y) >= 0, y, v_all(0)), v_all(-8)), v_all(7));
    return ((vint)(clamped + 0x1.8p23f) + 8) & 0xF; /* the sum's low bits are the integer */
}

static void quantize_int4(const moebit_quantize_job *job, int64_t row, int64_t first, int64_t end)
{
    const source_row source = open_row(&job->source, row);
    const int size = moebit_format_block(job->out.format);
    const bool bf16 = moebit_scales_type_of(job->out.format) == MOEBIT_SCALES_BF16;
    for (int64_t start = first * size; start < end * size; start += size) {
        vfloat above = v_all(0), below = v_all(0);
        for (int64_t col = start; col < start + size; col += LANES) {
            const vfloat x = read_row(&source, col, start + size);
            above = v_select(x > above, x, above);
            below = v_select(-x > below, -x, below);
        }
        vint most = (vint)above, least = (vint)below;
        REDUCE(most, vi_max);
        REDUCE(least, vi_max);
        const moebit_int4_scale scale =
            moebit_int4_scale_of(job->recipe, -((vfloat)least)[0], ((vfloat)most)[0],
                                 source.x.dtype, bf16 ? MOEBIT_DTYPE_BF16 : MOEBIT_DTYPE_F16);
        *moebit_scale_word(&job->out, row, start) =
            bf16 ? moebit_bf16_encode(scale.value) : moebit_f16_encode(scale.value);
        for (int64_t col = start; col < start + size; col += 2 * LANES) {
            const vint low = int4_codes(scale, read_row(&source, col, start + size));
            const vint high = int4_codes(scale, read_row(&source, col + LANES, start + size));
            v_store_codes(job->out.data + row * job->out.data_stride + col / 2, 1, LANES,
                          v_evens(low, high) | v_odds(low, high) << 4);
        }
    }
}

/* fp8_tensor and the formats without scales. */
static void convert(const moebit_quantize_job *job, int64_t row, int64_t first, int64_t end)
{
    const moebit_format format = job->out.format;
    const source_row source = open_row(&job->source, row);
    const bool scaled =
        format == MOEBIT_FORMAT_FP8_TENSOR && moebit_source_is_live(&job->source, row);
    const moebit_fp8_encoding encoding = moebit_quantize_tensor_encoding(job, row, scaled);
    uint8_t *data = job->out.data + row * job->out.data_stride;
    for (int64_t col = first; col < end; col += LANES) {
        const vfloat x = read_row(&source, col, end);
        if (format == MOEBIT_FORMAT_FP8_TENSOR)
            v_store_codes(data + col, 1, end - col, fp8_code(encoding, x));
        else if (format == MOEBIT_FORMAT_E4M3)
            v_store_codes(data + col, 1, end - col, v_e4m3_encode(x));
        else if (format == MOEBIT_FORMAT_E5M2)
            v_store_codes(data + col, 1, end - col, v_e5m2_encode(x));
        else if (format == MOEBIT_FORMAT_FP32)
            v_store_codes(data + 4 * col, 4, end - col, (vint)x);
        else if (format == MOEBIT_FORMAT_BF16)
            v_store_codes(data + 2 * col, 2, end - col, v_bf16_encode(x));
        else if (format == MOEBIT_FORMAT_FP16)
            v_store_codes(data + 2 * col, 2, end - col, v_f16_encode(x));
    }
}

void KERNEL(quantize)(const void *any, int64_t row, int64_t first, int64_t end)
{
    const moebit_quantize_job *job = any;
    if (job->width == 0) {
        quantize_one_by_one(job, row, 0, 1);
        return;
    }
    if (row == 0 && first == 0)
        moebit_quantize_report_global(job);
    const int64_t first_col = first * MOEBIT_MX_BLOCK;
    const int64_t end_col = moebit_least(end * MOEBIT_MX_BLOCK, job->width);
    switch (job->out.format) {
    case MOEBIT_FORMAT_NVFP4:
        quantize_blocks(job, MOEBIT_FORMAT_NVFP4, row, first, end);
        break;
    case MOEBIT_FORMAT_MXFP4:
        quantize_blocks(job, MOEBIT_FORMAT_MXFP4, row, first, end);
        break;
    case MOEBIT_FORMAT_MXFP8:
        quantize_blocks(job, MOEBIT_FORMAT_MXFP8, row, first, end);
        break;
    case MOEBIT_FORMAT_FP8_TOKEN:
        quantize_fp8(job, row, first_col, end_col);
        break;
    case MOEBIT_FORMAT_FP8_BLOCK:
        for (int64_t col = first_col; col < end_col; col += MOEBIT_FP8_BLOCK)
            quantize_fp8(job, row, col, moebit_least(col + MOEBIT_FP8_BLOCK, end_col));
        break;
    case MOEBIT_FORMAT_FP8_TENSOR:
    case MOEBIT_FORMAT_BF16:
    case MOEBIT_FORMAT_FP16:
    case MOEBIT_FORMAT_E4M3:
    case MOEBIT_FORMAT_E5M2:
    case MOEBIT_FORMAT_FP32:
        convert(job, row, first_col, end_col);
        break;
    case MOEBIT_FORMAT_INT4:
    case MOEBIT_FORMAT_INT4_G128:
    case MOEBIT_FORMAT_INT4_FP16:
    case MOEBIT_FORMAT_INT4_G128_FP16:
        quantize_int4(job, row, first, end);
        break;
    case MOEBIT_FORMAT_NONE: /* and any format without vector code */
        quantize_one_by_one(job, row, first, end);
        break;
    }
}
