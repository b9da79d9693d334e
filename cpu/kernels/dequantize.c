#include "cpu/kernels/general.h"

#include "cpu/kernels/views.h"

#define SHARE_SCALES MOEBIT_NVFP4_BLOCK /* every format's block is a multiple of it */

INLINE vint load_codes(int bits, const uint8_t *row, int64_t col, int64_t count)
{
    if (bits >= 8)
        return v_load_codes(row + col * bits / 8, bits / 8, count);
    uint32_t words[2] = {0};
    if (__builtin_expect(count < LANES, 0))
        memcpy(words, row + col / 2, (size_t)(count + 1) / 2);
    else
        memcpy(words, row + col / 2, LANES / 2);
    const vint low = vi_lanes() < 8;
    return ((low & (int32_t)words[0]) | (~low & (int32_t)words[1])) >> (vi_lanes() & 7) * 4 & 0xF;
}

/* The bits of moebit_dequantize_at(). */
INLINE void dequantize_as(moebit_element_type type, const moebit_dequantize_job job, int64_t row,
                          int64_t first, int64_t end)
{
    const uint8_t *data = job.x.data + row * job.x.data_stride;
    for (int64_t block = first; block < end; block += SHARE_SCALES) {
        const float block_scale = moebit_operand_block_scale(&job.x, row, block);
        const float interval_scale = moebit_operand_interval_scale(&job.x, row, block);
        for (int64_t col = block; col < moebit_least(block + SHARE_SCALES, end); col += LANES) {
            const vint codes = load_codes(moebit_element_width(type), data, col, end - col);
            vfloat value = decode_element(type, codes) * block_scale * interval_scale;
            if (job.encode)
                value /= *job.encode;
            if (job.decode)
                value *= job.decode[row * job.decode_stride];
            v_store(job.y, row, col, end - col, value);
        }
    }
}

/* Each type gets a loop of its own. */
#define DEQUANTIZE_AS(id, ...)                                     \
    case MOEBIT_ELEMENT_##id:                                      \
        dequantize_as(MOEBIT_ELEMENT_##id, *job, row, first, end); \
        break;

void KERNEL(dequantize)(const void *work, int64_t row, int64_t first, int64_t end)
{
    const moebit_dequantize_job *job = work;
    switch (moebit_element_of(job->x.format)) {
        MOEBIT_ELEMENT_TYPES(DEQUANTIZE_AS)
    }
}
