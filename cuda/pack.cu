#include "cuda/blackwell/blackwell.cuh"
#include "cuda/run_bounds.cuh"

namespace moebit
{

size_t packed_bytes(const moebit_context *context, const moebit_matrices *matrices)
{
    if (blackwell::serves(context, *matrices))
        return blackwell::packed_bytes(*matrices);
    const packed_shape shape(*matrices);
    if (shape.layout == packing::none)
        return 0;
    const int64_t bounds = is_fp4(shape.layout) ? shape.bounds_index(matrices->experts, 0, 0) : 0;
    return static_cast<size_t>(shape.offset(matrices->experts, 0, 0)) + bounds * sizeof(uint32_t);
}

struct packed_block {
    uint16_t scale;
    bool has_codes;
};

static __device__ packed_block pack_scale(const moebit_matrices &matrices,
                                          const moebit_operand &plain, int64_t row, int64_t col)
{
    const bool inside = row < matrices.rows && col < matrices.cols;
    if (moebit_is_int4(plain.format)) /* a scale of zero stands for missing codes */
        return {inside ? *moebit_scale_word(&plain, row, col) : uint16_t{0}, inside};
    if (plain.format != MOEBIT_FORMAT_NVFP4)
        return {inside ? *moebit_scale_byte(&plain, row, col / MOEBIT_MX_BLOCK) : uint8_t{127},
                inside};
    const float scale = inside ? moebit_operand_block_scale(&plain, row, col) : 0.0f;
    return {static_cast<uint8_t>(
                moebit_bf16_encode((scale == 0 ? 1.0f : scale) * nvfp4_scale_gain) >> 4),
            scale != 0};
}

/* A thread for each code word. */
static __global__ void pack_nibbles_kernel(const __grid_constant__ moebit_matrices matrices,
                                           int64_t expert,
                                           const __grid_constant__ moebit_operand plain,
                                           int64_t words)
{
    const packed_shape shape(matrices);
    constexpr int chunk_words = chunk_code_bytes(packing::nvfp4) / 4;
    for (int64_t i = grid_thread(); i < words; i += grid_threads()) {
        const int within = static_cast<int>(i % chunk_words);
        const int step = within % chunk_steps, lane = within / chunk_steps % MOEBIT_WARP,
                  strip = within / (chunk_steps * MOEBIT_WARP);
        const int64_t chunk = i / chunk_words % shape.chunks, unit = i / chunk_words / shape.chunks;
        uint8_t *out = chunk_at(matrices, expert, unit, chunk);
        const int64_t first_col = chunk * chunk_cols + step * step_cols;
        const int block_steps = chunk_steps / chunk_blocks(shape.layout);
        uint32_t word = 0;
        for (int half = 0; half < 2; half++) {
            const row_place place = {unit, strip, lane / 4, half};
            const int64_t row = row_at(matrices.rows, matrices.gated, place);
            const packed_block block = pack_scale(matrices, plain, row, first_col);
            if (lane % 4 == 0 && step % block_steps == 0)
                memcpy(out + scale_offset(shape.layout, place, step / block_steps), &block.scale,
                       is_int4(shape.layout) ? 2 : 1);
            for (int far = 0; far < 2 && block.has_codes; far++) {
                const uint32_t byte =
                    plain.data[row * plain.data_stride + first_col / 2 + 4 * far + lane % 4];
                const uint32_t pair = (byte & 0xF) | (byte >> 4) << 16;
                const int fragment_register = half + 2 * far;
                word |= is_int4(shape.layout) ? pair << 4 * fragment_register
                                              : place_codes(pair, fragment_register);
            }
        }
        *reinterpret_cast<uint32_t *>(out + code_word_offset(strip, lane, step)) = word;
    }
}

/* The decoder reads E4M3's NaN as 480, so a block that has one gets a scale of NaN. */
static __device__ uint8_t mxfp8_scale(const moebit_matrices &matrices, const moebit_operand &plain,
                                      int64_t row, int64_t first)
{
    for (int64_t col = first; col < moebit_least(first + MOEBIT_MX_BLOCK, matrices.cols); col++)
        if (isnan(moebit_operand_element(&plain, row, col)))
            return 0xFF;
    return moebit_e8m0_encode_up(moebit_operand_block_scale(&plain, row, first));
}

/* A thread for each element of one byte or two. */
static __global__ void pack_bytes_kernel(const __grid_constant__ moebit_matrices matrices,
                                         int64_t expert,
                                         const __grid_constant__ moebit_operand plain,
                                         int64_t elements)
{
    const packed_shape shape(matrices);
    const int width = chunk_width(shape.layout);
    for (int64_t i = grid_thread(); i < elements; i += grid_threads()) {
        const int64_t col = i % (shape.chunks * width);
        const row_place place = place_of(0, false, i / (shape.chunks * width)); /* any numbering */
        const int64_t row = row_at(matrices.rows, matrices.gated, place);
        const bool inside = row < matrices.rows && col < matrices.cols;
        const int k = static_cast<int>(col % width), size = shape.layout == packing::bf16 ? 2 : 1;
        uint8_t *out = chunk_at(matrices, expert, place.unit, col / width);
        for (int byte = 0; byte < size; byte++)
            out[element_offset(shape.layout, place, k) + byte] =
                inside ? plain.data[row * plain.data_stride + col * size + byte] : 0;
        if (shape.layout == packing::mxfp8 && k % MOEBIT_MX_BLOCK == 0)
            out[scale_offset(shape.layout, place, k / MOEBIT_MX_BLOCK)] =
                inside ? mxfp8_scale(matrices, plain, row, col) : 127;
        if (shape.layout == packing::fp8 && k < 2 && place.line == 0 && place.half == 0)
            reinterpret_cast<float *>(out + chunk_code_bytes(shape.layout))[2 * k + place.strip] =
                moebit_operand_interval_scale(&plain, moebit_least(row, matrices.rows - 1), col);
    }
}

/* A warp for each chunk of a unit, four rows at a time. */
static __global__ void bounds_kernel(const __grid_constant__ moebit_matrices matrices,
                                     int64_t expert, const __grid_constant__ moebit_operand plain)
{
    const packed_shape shape(matrices);
    const int64_t index = grid_thread() / MOEBIT_WARP, unit = index / shape.chunks;
    const int64_t first = index % shape.chunks * chunk_cols + lane_index() % 8 * vector_size;
    uint32_t widest = run_bounds::of_zeros;
    for (int within = lane_index() / 8; within < unit_rows; within += 4) {
        const int64_t row =
            row_at(matrices.rows, matrices.gated, place_of(0, false, unit * unit_rows + within));
        const bool inside = row < matrices.rows && first < matrices.cols;
        const scaled_vector values = inside ? load_scaled(plain, row, first) : scaled_vector{};
        widest = run_bounds::cover(
            widest, run_bounds::of_chunk(plain.format, values, run_cols(matrices.partner)));
    }
    for (int offset = 8; offset < MOEBIT_WARP; offset *= 2)
        widest = run_bounds::cover(widest, __shfl_xor_sync(all_lanes, widest, offset));
    if (lane_index() == 0)
        reinterpret_cast<uint32_t *>(chunk_at(matrices, matrices.experts, 0,
                                              0))[shape.bounds_index(expert, 0, index)] = widest;
}

void pack(moebit_context *context, const moebit_matrices *matrices, int64_t expert,
          const moebit_operand *plain)
{
    if (blackwell::serves(context, *matrices))
        return blackwell::pack(context, *matrices, expert, *plain);
    const packed_shape shape(*matrices);
    const int64_t chunks = shape.groups * group_units * shape.chunks;
    if (has_nibbles(shape.layout)) {
        const int64_t words = chunks * (chunk_code_bytes(shape.layout) / 4);
        launch(context, pack_nibbles_kernel, cover(words), *matrices, expert, *plain, words);
        if (is_fp4(shape.layout))
            launch(context, bounds_kernel, {chunks / group_units, group_units * MOEBIT_WARP},
                   *matrices, expert, *plain);
    } else {
        const int64_t elements = chunks * unit_rows * chunk_width(shape.layout);
        launch(context, pack_bytes_kernel, cover(elements), *matrices, expert, *plain, elements);
    }
}

} // namespace moebit
