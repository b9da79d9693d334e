#include "validate/judge/flips/matrix.h"

#include "common/weights/weights.h"

#include <string.h>

/* The values of every byte of data: two for each byte, or one. */
typedef struct byte_table {
    float values[UINT8_MAX + 1][2];
    int32_t packing; /* 0 if an element is wider than a byte */
} byte_table;

static void fill_table(byte_table *table, moebit_format format)
{
    int32_t width = moebit_element_width(moebit_element_of(format));
    table->packing = width == 4 ? 2 : width == 8;
    for (int byte = 0; byte <= UINT8_MAX; byte++)
        for (int32_t i = 0; i < table->packing; i++)
            table->values[byte][i] = moebit_operand_element(
                &(moebit_operand){format, .data = (uint8_t[sizeof(float)]){(uint8_t)byte}}, 0, i);
}

static void decode_row(const moebit_weights *weights, const byte_table *table, int64_t row,
                       float *values)
{
    const moebit_operand *w2 = &weights->w2.plain;
    const uint8_t *bytes = w2->data + row * w2->data_stride;
    int64_t count = weights->intermediate, block = moebit_format_block(w2->format);
    for (int64_t i = 0; table->packing == 2 && i < count / 2; i++)
        memcpy(values + 2 * i, table->values[bytes[i]], sizeof *table->values);
    for (int64_t i = 0; table->packing == 1 && i < count; i++)
        values[i] = table->values[bytes[i]][0];
    for (int64_t i = 0; table->packing == 0 && i < count; i++)
        values[i] = moebit_operand_element(w2, row, i);
    block = block ? block : count;
    for (int64_t first = 0; first < count; first += block) {
        float scale = moebit_operand_block_scale(w2, row, first) *
                      moebit_operand_interval_scale(w2, row, first) *
                      (weights->w2_channel_scale ? weights->w2_channel_scale[row] : 1);
        for (int64_t i = first, end = moebit_least(first + block, count); i < end; i++)
            values[i] *= scale;
    }
}

void moebit_decode_w2(const moebit_weights *weights, float *matrix)
{
    byte_table table;
    fill_table(&table, weights->w2.plain.format);
    for (int64_t row = 0; row < weights->hidden; row++)
        decode_row(weights, &table, row, matrix + row * weights->intermediate);
}

float moebit_h_encode(const moebit_weights *weights, const moebit_numerics *numerics, int64_t place)
{
    if (weights->per_token_scale || !moebit_has_global_scale(weights->act_format))
        return 1;
    int64_t table =
        moebit_scales_offset(weights->experts, moebit_numerics_in_force(numerics, "input_scales"),
                             moebit_numerics_in_force(numerics, "scale_folding"));
    return weights->scales[table + moebit_least(place, weights->experts - 1)].h_encode;
}
