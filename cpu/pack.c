/* NVFP4 weights into the strips of nvfp4.h. Other formats stay plain. */
#include "cpu/cpu.h"

#include "cpu/nvfp4.h"

#define MOST_GROWTH 1.08 /* from headers and padding, which tell only in very small matrices */
#define TASK_ROWS 128    /* a multiple of every strip */

typedef struct packing {
    const moebit_matrices *matrices;
    int64_t expert;
    const moebit_operand *plain;
    int64_t strip_rows;
} packing;

static size_t strips_bytes(const moebit_context *context, const moebit_matrices *matrices)
{
    return (size_t)moebit_strip_offset(moebit_cpu_kernels_of(context)->strip_rows, matrices,
                                       matrices->experts, 0);
}

size_t moebit_cpu_packed_bytes(const moebit_context *context, const moebit_matrices *matrices)
{
    if (matrices->plain.format != MOEBIT_FORMAT_NVFP4 || matrices->cols == 0)
        return 0;
    const size_t bytes = strips_bytes(context, matrices);
    const int64_t row_bytes = matrices->cols / MOEBIT_NVFP4_BLOCK * (MOEBIT_BLOCK_BYTES + 1);
    const int64_t plain_bytes = matrices->experts * matrices->rows * row_bytes;
    return (double)bytes <= MOST_GROWTH * (double)plain_bytes ? bytes : 0;
}

/* Into a strip of zeros. */
static void pack_row(const packing *job, int64_t row, uint8_t *strip)
{
    const int64_t depth = job->matrices->cols, lanes = job->strip_rows, lane = row % lanes;
    const uint8_t *codes = job->plain->data + row * job->plain->data_stride;
    const uint8_t *scales = moebit_scale_byte(job->plain, row, 0);
    int32_t row_unit = MOEBIT_TOP_UNIT;
    bool nan = false;
    for (int64_t chunk = 0; chunk < moebit_chunk_count(depth); chunk++) {
        const moebit_chunk_place place = moebit_chunk_at(lanes, depth, chunk);
        uint32_t all = 0, largest = 0;
        for (int32_t block = 0; block < place.blocks; block++, codes += MOEBIT_BLOCK_BYTES) {
            const uint32_t integer = moebit_scale_integer(*scales++ & 0x7F);
            if (integer == 0)
                continue;
            all |= integer;
            largest = integer > largest ? integer : largest;
            strip[place.scales + block * lanes + lane] = moebit_pack_scale(integer);
            for (int word = 0; word < 2; word++)
                memcpy(strip + place.codes +
                           ((2 * block + word) * lanes + lane) * MOEBIT_WORD_BYTES,
                       codes + word * MOEBIT_WORD_BYTES, MOEBIT_WORD_BYTES);
        }

        const moebit_scale_range range = moebit_measure_scales(all, largest, &row_unit);
        moebit_chunk_header *header = (moebit_chunk_header *)(strip + place.header);
        nan = nan || largest == moebit_scale_integer(MOEBIT_NAN_SCALE);
        header->units[lane] = (uint8_t)range.unit;
        header->nan_rows |= (uint64_t)nan << lane;
        header->spread = (uint8_t)moebit_most(header->spread, range.spread);
        header->reach = (uint8_t)moebit_most(header->reach, range.reach);
    }
}

static void pack_rows(const void *work, int64_t index, int32_t thread)
{
    (void)thread;
    const packing *job = work;
    const moebit_matrices *matrices = job->matrices;
    const int64_t end = moebit_least((index + 1) * TASK_ROWS, matrices->rows);
    for (int64_t first = index * TASK_ROWS; first < end; first += job->strip_rows) {
        uint8_t *strip = (uint8_t *)matrices->packed +
                         moebit_strip_offset(job->strip_rows, matrices, job->expert, first);
        memset(strip, 0, (size_t)moebit_strip_bytes(job->strip_rows, matrices->cols));
        for (int64_t row = first; row < moebit_least(first + job->strip_rows, end); row++)
            pack_row(job, row, strip);
    }
}

void moebit_cpu_pack(moebit_context *context, const moebit_matrices *matrices, int64_t expert,
                     const moebit_operand *plain)
{
    const packing job = {matrices, expert, plain, moebit_cpu_kernels_of(context)->strip_rows};
    moebit_cpu_parallel(context, moebit_ceil_div(matrices->rows, TASK_ROWS), pack_rows, &job);
}

const moebit_cpu_packing moebit_cpu_strips = {strips_bytes, moebit_cpu_pack};
