/* The kernel's quantizer, and its reading and writing of quantized rows. */
#include "tests/judge/kernel.h"

#include "validate/case/elements.h"

#include <math.h>
#include <stdio.h>

static const float e2m1[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};

static bool is(const char *format, const char *part)
{
    return strstr(format, part) != NULL;
}

int block_of(const char *format, int64_t cols)
{
    return is(format, "nvfp4") ? 16 : is(format, "mx") ? 32 : is(format, "block") ? 128 : (int)cols;
}

static float e4m3_value(int byte)
{
    static float table[256];
    for (int i = 0; table[0xfe] == 0 && i < 0xff; i++) {
        int exponent = i >> 3 & 15;
        float size = ldexpf((float)((i & 7) + (exponent ? 8 : 0)), (exponent ? exponent : 1) - 10);
        table[i] = i & 0x80 ? -size : size;
    }
    return (byte & 0x7f) == 0x7f ? NAN : table[byte];
}

static float round_element(const kernel *k, float value, bool fp4)
{
    int bits = fp4 ? 2 : 4, least = fp4 ? 0 : -6;
    float largest = fp4 ? 6 : 448, size = fabsf(value);
    if (isnan(value))
        return fp4 ? 6 : NAN;
    float step = ldexpf(1, (size < ldexpf(1, least) ? least : ilogbf(size)) - bits + 1);
    float rounded = has(k, "Q1")   ? floorf(size / step) * step
                    : has(k, "Q2") ? roundf(size / step) * step
                                   : nearbyintf(size / step) * step;
    if (has(k, "Q4") && rounded < ldexpf(1, least))
        rounded = 0;
    if (has(k, "Q7") && rounded > largest)
        return fp4 ? 0 : NAN;
    return copysignf(isinf(value) ? largest : fminf(rounded, largest), value);
}

static float block_scale(const kernel *k, const char *format, float amax, float encode)
{
    float wanted = amax / (is(format, "fp4") ? 6.0f : 448.0f) * encode;
    if (is(format, "tensor"))
        return 1;
    if (is(format, "block"))
        return has(k, "Q8") ? wanted : fmaxf(wanted, 1e-10f / 448);
    if (is(format, "mx"))
        return wanted > 0 ? exp2f((float)ceil(log2((double)wanted))) : 0x1p-127f;
    float scale = round_bits(wanted, 4, -6);
    if (has(k, "Q3") && scale > wanted)
        scale = round_bits(scale - fmaxf(ldexpf(1, ilogbf(wanted) - 3), 0x1p-9f), 4, -6);
    return scale <= 448 ? scale : has(k, "S7") ? NAN : 448;
}

row quantized(const kernel *k, const char *format, const float *x, int64_t cols, float encode)
{
    row out = {floats(cols), floats(cols)};
    int block = block_of(format, cols);
    for (int64_t first = 0; first < cols; first += block) {
        float amax = 0;
        for (int i = 0; i < (has(k, "Q5") ? block / 2 : block); i++)
            amax = fmaxf(amax, fabsf(x[first + i]));
        float scale = is(format, "bf16") ? 1 : block_scale(k, format, amax, encode);
        float reciprocal = encode / scale;
        int exponent = 0;
        if (k->style.division == 2 && scale != 0 && frexpf(reciprocal, &exponent) != 0.5f)
            reciprocal = nextafterf(reciprocal, 0);
        for (int64_t i = first; i < first + block; i++) {
            float value = k->style.division ? x[i] * reciprocal : x[i] * encode / scale;
            if (scale == 0 && !has(k, "Q8"))
                value = 0;
            out.codes[i] =
                is(format, "bf16") ? bf16(x[i]) : round_element(k, value, is(format, "fp4"));
            out.scales[i] = scale;
        }
    }
    return out;
}

static int64_t swizzle(int64_t index, int64_t block, int64_t blocks)
{
    int64_t tile = index / 128 * ((blocks + 3) / 4) + block / 4;
    return ((tile * 32 + index % 32) * 4 + index / 32 % 4) * 4 + block % 4;
}

static float byte_of(float value, bool fp4)
{
    int code = 0;
    while (code < (fp4 ? 7 : 0x7f) && (fp4 ? e2m1[code] : e4m3_value(code)) != fabsf(value))
        code++;
    return (float)(code + (signbit(value) ? (fp4 ? 8 : 0x80) : 0));
}

void store_quantized(const kernel *k, const char *name, const char *format, const row *rows,
                     int64_t count, int64_t cols, bool swizzled)
{
    bool fp4 = is(format, "nvfp4");
    assert_true(fp4 || is(format, "fp8_block"));
    int64_t size = block_of(format, cols), packing = fp4 ? 2 : 1, blocks = cols / size;
    int64_t height = swizzled ? (count + 127) / 128 * 128 : count;
    int64_t width = swizzled ? (blocks + 3) / 4 * 4 : blocks;
    float *bytes = floats(count * cols / packing), *scales = floats(height * width);
    for (int64_t at = 0; at < count * cols; at++) {
        const row *from = &rows[at / cols];
        if (!from->codes)
            continue;
        float scale = from->scales[at % cols];
        bytes[at / packing] += byte_of(from->codes[at % cols], fp4) * (at % packing ? 16.0f : 1.0f);
        if (at % size == 0)
            scales[swizzled ? swizzle(at / cols, at % cols / size, blocks) : at / size] =
                fp4 ? byte_of(fabsf(scale), false) : scale;
    }
    char scale_name[32];
    snprintf(scale_name, sizeof scale_name, "%s_scale", name);
    store(k, name, bytes, count, cols / packing, MOEBIT_DTYPE_U8);
    store(k, scale_name, scales, height, width, fp4 ? MOEBIT_DTYPE_U8 : MOEBIT_DTYPE_F32);
}

static float stored_scale(const kernel *k, const moebit_tensor *scales, const char *format,
                          int64_t matrix, int64_t index, int64_t block, int64_t blocks,
                          bool swizzled)
{
    int64_t each = moebit_count_elements(scales) / (scales->rank == 3 ? scales->shape[0] : 1);
    if (is(format, "block")) {
        const float *four = (float *)scales->data + matrix * each + index / 128 * blocks;
        if (!has(k, "S8"))
            return four[block];
        uint32_t bits[4] = {0};
        for (int64_t i = 0; i < 4 && block / 4 * 4 + i < blocks; i++)
            memcpy(&bits[i], &four[block / 4 * 4 + i], sizeof(float));
        uint32_t word = bits[0] >> 23 | bits[1] >> 15 | bits[2] >> 7 | bits[3] << 1;
        int byte = (int)(word >> (block % 4 * 8) & 255);
        return byte == 255 ? NAN : ldexpf(1, byte - 127);
    }
    bool misread = has(k, "L3") && scales->rank == 3;
    int64_t at = swizzled != misread ? swizzle(index, block, blocks) : index * blocks + block;
    if (has(k, "P1") && swizzled && blocks % 4 && block == blocks - 1)
        at++;
    int byte = at < each ? ((const uint8_t *)scales->data)[matrix * each + at] : 0;
    return is(format, "mx") ? ldexpf(1, byte - 127) : e4m3_value(byte);
}

row stored_row(const kernel *k, const char *name, const char *format, int64_t matrix, int64_t index,
               bool swizzled)
{
    char scale_name[32];
    snprintf(scale_name, sizeof scale_name, "%s_scale", name);
    moebit_tensor data = view_of(k->file, name), scales = {0};
    if (moebit_file_find(k->file, scale_name))
        scales = view_of(k->file, scale_name);
    bool fp4 = is(format, "fp4"), plain = is(format, "bf16");
    int64_t cols = moebit_tensor_cols(&data) * (fp4 ? 2 : 1), rows = data.shape[data.rank - 2];
    bool transposed = has(k, "L4") && rows == cols && strcmp(name, "w2") == 0;
    int block = block_of(format, cols);
    row out = {floats(cols), floats(cols)};
    for (int64_t col = 0; col < cols; col++) {
        int64_t at = matrix * rows * cols + (transposed ? col * cols + index : index * cols + col);
        int byte = ((const uint8_t *)data.data)[fp4 ? at / 2 : at];
        int code = (at % 2 != 0) != (has(k, "L5") && data.rank == 3) ? byte >> 4 : byte & 15;
        out.codes[col] = plain ? (float)moebit_element_value(&data, at)
                         : fp4 ? (code & 8 ? -e2m1[code & 7] : e2m1[code])
                               : e4m3_value(byte);
        out.scales[col] = col % block   ? out.scales[col - 1]
                          : scales.data ? stored_scale(k, &scales, format, matrix, index,
                                                       col / block, cols / block, swizzled)
                                        : 1;
        if (has(k, "S9") && is(format, "block") && col % block == block - 1)
            for (int64_t i = col + 1 - block; i <= col; i++) {
                float fresh = exp2f(ceilf(log2f(out.scales[i])));
                out.codes[i] = round_bits(out.codes[i] * out.scales[i] / fresh, 4, -6);
                out.scales[i] = fresh;
            }
    }
    return out;
}
