/* An interval of LANES rows, from any format to factors. Rows are transposed as 32-bit words, so
 * that their elements decode a vector at a time. */
#include "cpu/kernels/general.h"

#include "cpu/kernels/strip.h"
#include "cpu/kernels/views.h"

#define MAX_BLOCKS (INTERVAL / MOEBIT_NVFP4_BLOCK)
#define VECTOR_BYTES (4 * LANES)

typedef struct raw_interval {
    vint words[INTERVAL];
    vfloat scales[MAX_BLOCKS]; /* for each 16 elements */
} raw_interval;

static void read_words(const row_group *group, int64_t first, int count, int padded, vint *words)
{
    const moebit_operand *operand = group->operand;
    const int bits = moebit_element_width(moebit_element_of(operand->format)),
              bytes = count * bits / 8;
    const uint8_t *data = operand->data + first * bits / 8;
    for (int done = 0; done < padded * bits / 8; done += VECTOR_BYTES, words += LANES) {
        vint x[LANES];
        UNROLLED
        for (int lane = 0; lane < LANES; lane++) {
            const uint8_t *row = data + group->rows[lane] * operand->data_stride;
            x[lane] = vi_all(0);
            if (done + VECTOR_BYTES <= bytes) {
                x[lane] = vi_load(row + done);
                __builtin_prefetch(row + done + bytes, 0, 2);
            } else if (done < bytes) {
                vint tail = vi_all(0);
                memcpy(&tail, row + done, (size_t)(bytes - done));
                x[lane] = tail;
            }
        }
        v_transpose(x, LANES);
        memcpy(words, x, sizeof x);
    }
}

/* The scale bytes of `blocks` blocks from the `first`th, a vector for each. */
static void read_scale_bytes(const row_group *group, int64_t first, int blocks,
                             uint8_t bytes[MAX_BLOCKS][LANES])
{
    for (int lane = 0; lane < LANES; lane++) {
        const uint8_t *row = moebit_scale_byte(group->operand, group->rows[lane], first);
        for (int i = 0; i < blocks && i < MAX_BLOCKS; i++)
            bytes[i][lane] = row[i];
    }
}

/* Padding has the code 0, which is -8, so its scale is made 0. */
static void read_scale_words(const row_group *group, int64_t first, int count, vfloat *scales)
{
    const bool bf16 = moebit_scales_type_of(group->operand->format) == MOEBIT_SCALES_BF16;
    for (int i = 0; i < MAX_BLOCKS; i += 2) {
        vint codes = vi_all(0);
        for (int lane = 0; lane < LANES && i * MOEBIT_NVFP4_BLOCK < count; lane++)
            codes[lane] = *moebit_scale_word(group->operand, group->rows[lane],
                                             first + i * MOEBIT_NVFP4_BLOCK);
        scales[i] = scales[i + 1] = bf16 ? v_bf16_decode(codes) : v_f16_decode(codes);
    }
}

static void read_scales(const row_group *group, int64_t first, int count, vfloat *scales)
{
    int blocks = 0;
    uint8_t bytes[MAX_BLOCKS][LANES];
    switch (moebit_scales_type_of(group->operand->format)) {
    case MOEBIT_SCALES_E4M3:
        blocks = (int)moebit_ceil_div(count, MOEBIT_NVFP4_BLOCK);
        read_scale_bytes(group, first / MOEBIT_NVFP4_BLOCK, blocks, bytes);
        for (int i = 0; i < blocks; i++)
            scales[i] = v_e4m3_decode(v_load_u8(bytes[i]) & 0x7F);
        break;
    case MOEBIT_SCALES_E8M0:
        blocks = (int)moebit_ceil_div(count, MOEBIT_MX_BLOCK);
        read_scale_bytes(group, first / MOEBIT_MX_BLOCK, blocks, bytes);
        for (int i = 0; i < blocks; i++)
            scales[2 * i] = scales[2 * i + 1] = v_e8m0_decode(v_load_u8(bytes[i]));
        break;
    case MOEBIT_SCALES_BF16:
    case MOEBIT_SCALES_F16:
        read_scale_words(group, first, count, scales);
        break;
    case MOEBIT_SCALES_F32: /* these multiply sums */
    case MOEBIT_SCALES_NONE:
        break;
    }
}

static void read_strip(const row_group *group, int64_t depth, int64_t first, int count, int padded,
                       raw_interval *raw)
{
    const moebit_matrices matrices = {.cols = depth, .plain = *group->operand};
    const moebit_strip_layout layout = moebit_strip_layout_of(STRIP_ROWS, &matrices);
    const weight_chunk weights =
        weight_chunk_at(group->strip, moebit_chunk_at(&layout, first / MOEBIT_CHUNK));
    const int vector = (int)(group->rows[0] % STRIP_ROWS / LANES), bits = layout.element_bits;
    const int64_t start = first % MOEBIT_CHUNK;
    for (int word = 0; word < padded * bits / 32; word++)
        raw->words[word] = word * 32 < count * bits
                               ? weight_word(weights, start * bits / 32 + word, vector)
                               : vi_all(0);
    const moebit_scales_type type = moebit_scales_type_of(group->operand->format);
    for (int k = (int)moebit_round_up(count, MOEBIT_NVFP4_BLOCK); k < padded;
         k += MOEBIT_NVFP4_BLOCK)
        raw->scales[k / MOEBIT_NVFP4_BLOCK] = v_all(0);
    const float nan = type == MOEBIT_SCALES_E4M3   ? 480
                      : type == MOEBIT_SCALES_E8M0 ? INFINITY
                                                   : NAN;
    for (int k = 0; k < count; k += MOEBIT_NVFP4_BLOCK) {
        const vfloat scales =
            weight_scale(type, weights, (start + k) >> layout.block_shift, vector);
        raw->scales[k / MOEBIT_NVFP4_BLOCK] = v_select(scales == nan, v_all(moebit_nan()), scales);
    }
}

INLINE void decode_words(moebit_element_type type, const vint *words, int count, vfloat *elements)
{
    const int bits = moebit_element_width(type), per_word = bits ? 32 / bits : 1;
    for (int word = 0; word < count / per_word; word++) {
        UNROLLED
        for (int i = 0; i < per_word; i++)
            elements[word * per_word + i] = decode_element(type, words[word] >> i * bits);
    }
}

/* Each type gets a loop of its own. */
#define DECODE_AS(id, ...)                                         \
    case MOEBIT_ELEMENT_##id:                                      \
        decode_words(MOEBIT_ELEMENT_##id, words, count, elements); \
        break;

static void decode_elements(moebit_format format, const vint *words, int count, vfloat *elements)
{
    switch (moebit_element_of(format)) {
        MOEBIT_ELEMENT_TYPES(DECODE_AS)
    }
}

static void make_exact(const vfloat *elements, const vfloat *scales, int count,
                       factors *restrict decoded, magnitudes *sizes)
{
    UNROLLED
    for (int half = 0; half < 2; half++) {
        vdouble squares[2] = {vd_all(0), vd_all(0)}, least = vd_all(INFINITY);
        vlong bits = {0};
        for (int first = 0; first < count; first += MOEBIT_NVFP4_BLOCK) {
            const vdouble scale = v_widen(scales[first / MOEBIT_NVFP4_BLOCK], half);
            UNROLLED
            for (int i = 0; i < MOEBIT_NVFP4_BLOCK; i++) {
                const vdouble value = v_widen(elements[first + i], half) * scale;
                decoded->values[first + i].halves[half] = value;
                squares[i % 2] = vd_mul_add(value, value, squares[i % 2]);
                bits |= (vlong)value;
                /* One step down turns a zero into a NaN, which the minimum ignores. */
                least = vd_min((vdouble)((vlong)vd_abs(value) - 1), least);
            }
        }
        if (sizes) {
            sizes->bits[half] |= bits;
            sizes->squares.halves[half] += squares[0] + squares[1];
            sizes->least.halves[half] = vd_min(least, sizes->least.halves[half]);
        }
    }
}

/* 2^moebit_align_exponent(), but finite: a step with an infinity or NaN does not align. */
INLINE vfloat alignment(vfloat x, float least)
{
    return v_max(v_min(v_power(x), v_all(0x1p127f)), v_all(least));
}

static void make_aligned(moebit_format format, moebit_reading reading, const vfloat *elements,
                         const vfloat *scales, int count, factors *restrict decoded)
{
    const float least_scale =
        moebit_pow2(moebit_least_scale_exponent(moebit_scales_type_of(format)));
    const float least =
        moebit_pow2(reading == MOEBIT_READ_AS_BF16   ? -126
                    : reading == MOEBIT_READ_AS_FP16 ? -14
                                                     : moebit_least_element_exponent(format));
    for (int k = 0; k < count; k++) {
        vfloat element = elements[k], scale = scales[k / MOEBIT_NVFP4_BLOCK];
        if (reading == MOEBIT_READ_AS_BF16) {
            element = v_round_bf16(element * scale);
            scale = v_all(1);
        }
        const vfloat own = reading == MOEBIT_READ_GROUPED ? v_all(1) : alignment(element, least);
        const vfloat power = (vfloat)((vint)own & (element != 0) & (scale != 0));
        const vfloat scale_power = alignment(scale, least_scale);
        UNROLLED
        for (int half = 0; half < 2; half++) {
            decoded->values[k].halves[half] = v_widen(element, half) * v_widen(scale, half);
            decoded->powers[k].halves[half] = v_widen(power, half) * v_widen(scale_power, half);
        }
    }
}

void decode_interval(const moebit_dot_plan *plan, const row_group *group, int64_t first,
                     factors *decoded, magnitudes *sizes)
{
    const moebit_format format = group->operand->format;
    const int count = (int)moebit_least(INTERVAL, plan->depth - first);
    const int padded = (int)moebit_round_up(count, MOEBIT_DOT_SPAN);
    raw_interval raw;
    for (int i = 0; i < MAX_BLOCKS; i++)
        raw.scales[i] = v_all(1);
    if (group->strip) {
        read_strip(group, plan->depth, first, count, padded, &raw);
    } else {
        read_words(group, first, count, padded, raw.words);
        read_scales(group, first, count, raw.scales);
    }
    vfloat elements[INTERVAL];
    decode_elements(format, raw.words, padded, elements);
    if (plan->accumulate == MOEBIT_ACCUMULATE_EXACT)
        make_exact(elements, raw.scales, padded, decoded, sizes);
    else
        make_aligned(format, plan->reading, elements, raw.scales, padded, decoded);
}
