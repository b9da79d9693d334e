/* The layout of packed weights.
 *
 * A strip is as many rows as the instruction set's kernels take at a time, cut along K into chunks.
 * A chunk holds a header, each block's scale for every row, and each 32-bit word of elements for
 * every row. A row is thus a lane of a vector, and a kernel reads a matrix in the order of its
 * addresses. Rows and elements are padded with zeros. */
#ifndef MOEBIT_CPU_STRIPS_H
#define MOEBIT_CPU_STRIPS_H

#include "common/jobs/gemm.h"

#include <stddef.h>

#define MOEBIT_CHUNK 512 /* elements of a row */
#define MOEBIT_SPAN 32   /* the most that a kernel decodes at a time */
#define MOEBIT_WORD_BYTES 4

/* Bounds that hold for each of some rows. The norm is NaN or infinite if an element is. */
typedef struct moebit_row_sizes {
    float norm;
    float unit; /* a power of two that divides every element */
    float norm_in_units;
} moebit_row_sizes;

typedef struct moebit_chunk_header {
    moebit_row_sizes sizes; /* of the whole strip, in its first chunk */
    uint16_t careful_spans; /* of E4M3: a bit for each with a subnormal or a scale above 2^7 */

    /* These are for FP4, and nvfp4.h explains them. */
    uint8_t spread, reach; /* the most of any row */
    uint64_t odd_rows;     /* a bit for each with a NaN scale so far or, in MXFP4, without a base */

    /* A byte for each row. FP4 has its unit, and MXFP4 then its base. Other formats have, in the
     * first chunk, the exponent field of a float that is above its norm_in_units. */
    uint8_t units[];
} moebit_chunk_header;

typedef struct moebit_strip_layout {
    int64_t rows, depth;
    int32_t element_bits;
    int32_t block_shift, scale_bytes; /* a block is 2^block_shift elements; 0 bytes without one */
    int64_t header_bytes, chunk_bytes, strip_bytes;
} moebit_strip_layout;

/* Byte offsets in a strip. */
typedef struct moebit_chunk_place {
    int64_t header, scales, codes;
    int32_t count; /* elements of a row */
} moebit_chunk_place;

static inline int64_t moebit_chunk_count(int64_t depth)
{
    return moebit_ceil_div(depth, MOEBIT_CHUNK);
}

/* Every part of a chunk is aligned for a vector of words. */
static inline int64_t moebit_strip_aligned(const moebit_strip_layout *layout, int64_t bytes)
{
    const int64_t alignment = moebit_least(64, layout->rows * MOEBIT_WORD_BYTES);
    return (bytes + alignment - 1) & -alignment;
}

static inline moebit_chunk_place moebit_chunk_at(const moebit_strip_layout *layout, int64_t chunk)
{
    moebit_chunk_place place;
    place.count = (int32_t)moebit_least(MOEBIT_CHUNK, layout->depth - chunk * MOEBIT_CHUNK);
    place.header = chunk * layout->chunk_bytes;
    place.scales = place.header + layout->header_bytes;
    const int64_t blocks = ((place.count - 1) >> layout->block_shift) + 1;
    place.codes =
        place.scales + moebit_strip_aligned(layout, blocks * layout->rows * layout->scale_bytes);
    return place;
}

/* Elements of 4 bits are never read past their last block. */
static inline int64_t moebit_chunk_end(const moebit_strip_layout *layout, int64_t chunk)
{
    const moebit_chunk_place place = moebit_chunk_at(layout, chunk);
    const int64_t padded =
        layout->element_bits == 4 ? place.count : moebit_round_up(place.count, MOEBIT_SPAN);
    return place.codes + padded * layout->element_bits / 8 * layout->rows;
}

/* For matrices that have columns. */
static inline moebit_strip_layout moebit_strip_layout_of(int64_t strip_rows,
                                                         const moebit_matrices *matrices)
{
    const moebit_format format = matrices->plain.format;
    moebit_strip_layout layout = {strip_rows, matrices->cols,
                                  .element_bits = moebit_element_width(moebit_element_of(format))};
    if (moebit_format_block(format) != 0) {
        layout.block_shift = __builtin_ctz((unsigned)moebit_format_block(format));
        layout.scale_bytes =
            (int32_t)moebit_dtype_size(moebit_format_describe(format)->scale_dtype);
    }
    const int64_t row_bytes = format == MOEBIT_FORMAT_MXFP4 ? 2 : 1;
    layout.header_bytes = moebit_strip_aligned(
        &layout, (int64_t)offsetof(moebit_chunk_header, units) + row_bytes * strip_rows);
    layout.chunk_bytes = moebit_chunk_end(&layout, 0);
    layout.strip_bytes = moebit_chunk_end(&layout, moebit_chunk_count(layout.depth) - 1);
    return layout;
}

/* Where the strip with that row starts in `packed`. */
static inline int64_t moebit_strip_offset(const moebit_strip_layout *layout,
                                          const moebit_matrices *matrices, int64_t expert,
                                          int64_t row)
{
    return (expert * moebit_ceil_div(matrices->rows, layout->rows) + row / layout->rows) *
           layout->strip_bytes;
}

#endif
