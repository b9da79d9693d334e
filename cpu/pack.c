/* NVFP4 weights into the strips of nvfp4.h. Other formats stay plain. */
#include "cpu/cpu.h"

#include "cpu/nvfp4.h"

#define MOST_GROWTH 1.08 /* from headers and padding, which tell only in very small matrices */
#define TASK_STRIPS 8
#define WORD_BYTES 4

typedef struct packing {
    const moebit_matrices *matrices;
    int64_t expert;
    const moebit_operand *plain;
} packing;

size_t moebit_cpu_packed_bytes(const moebit_context *context, const moebit_matrices *matrices)
{
    (void)context;
    if (matrices->plain.format != MOEBIT_FORMAT_NVFP4 || matrices->cols == 0)
        return 0;
    const int64_t bytes = moebit_all_strip_bytes(matrices);
    const double elements = (double)(matrices->experts * matrices->rows) * (double)matrices->cols;
    return (double)bytes <= MOST_GROWTH * elements * (0.5 + 1.0 / MOEBIT_NVFP4_BLOCK)
               ? (size_t)bytes
               : 0;
}

static void pack_row(const packing *job, int64_t row, uint8_t *strip)
{
    const int64_t depth = job->matrices->cols, lane = row % MOEBIT_STRIP_ROWS;
    const uint8_t *codes = job->plain->data + row * job->plain->data_stride;
    const uint8_t *scales = moebit_scale_byte(job->plain, row, 0);
    int32_t row_unit = MOEBIT_TOP_UNIT;
    bool nan = false;
    for (int64_t chunk = 0; chunk < moebit_chunk_count(depth); chunk++) {
        const moebit_chunk_place place = moebit_chunk_at(depth, chunk);
        uint32_t all = 0, largest = 0;
        for (int32_t block = 0; block < place.blocks; block++) {
            const uint32_t byte = *scales++ & 0x7F;
            strip[place.scales + block * MOEBIT_STRIP_ROWS + lane] = (uint8_t)byte;
            all |= moebit_scale_integer(byte);
            largest = byte > largest ? byte : largest;
        }
        for (int32_t word = 0; word < 2 * place.blocks; word++, codes += WORD_BYTES)
            memcpy(strip + place.codes + (word * MOEBIT_STRIP_ROWS + lane) * WORD_BYTES, codes,
                   WORD_BYTES);

        const moebit_scale_range range =
            moebit_measure_scales(all, moebit_scale_integer(largest), &row_unit);
        moebit_chunk_header *header = (moebit_chunk_header *)(strip + place.header);
        nan = nan || largest == MOEBIT_NAN_SCALE;
        header->units[lane] = (uint8_t)range.unit;
        header->nan_rows |= (uint16_t)(nan << lane);
        header->spread = (uint8_t)moebit_most(header->spread, range.spread);
        header->reach = (uint8_t)moebit_most(header->reach, range.reach);
    }
}

static void pack_strips(const void *work, int64_t index, int32_t thread)
{
    (void)thread;
    const packing *job = work;
    const int64_t first = index * TASK_STRIPS * MOEBIT_STRIP_ROWS;
    const int64_t end = moebit_least(first + TASK_STRIPS * MOEBIT_STRIP_ROWS, job->matrices->rows);
    for (int64_t row = first; row < end; row++) {
        uint8_t *strip = moebit_strip_of(job->matrices, job->expert, row);
        if (row % MOEBIT_STRIP_ROWS == 0)
            memset(strip, 0, (size_t)moebit_strip_bytes(job->matrices->cols));
        pack_row(job, row, strip);
    }
}

void moebit_cpu_pack(moebit_context *context, const moebit_matrices *matrices, int64_t expert,
                     const moebit_operand *plain)
{
    const packing job = {matrices, expert, plain};
    moebit_cpu_parallel(context, moebit_ceil_div(moebit_strip_count(matrices), TASK_STRIPS),
                        pack_strips, &job);
}
