#include "cuda/blackwell/blackwell.cuh"

namespace moebit
{

size_t packed_bytes(const moebit_context *context, const moebit_matrices *matrices)
{
    if (blackwell::serves(context, *matrices))
        return blackwell::packed_bytes(*matrices);
    const bool fp8_block =
        matrices->plain.format == MOEBIT_FORMAT_FP8_BLOCK && state_of(context)->uses_sm90 &&
        matrices->plain.block_rows % unit_rows == 0 && matrices->cols % MOEBIT_FP8_BLOCK == 0;
    const moebit_format format = matrices->plain.format;
    if (format != MOEBIT_FORMAT_NVFP4 && format != MOEBIT_FORMAT_MXFP4 && !fp8_block)
        return 0;
    return static_cast<size_t>(packed_shape(*matrices).offset(matrices->experts, 0, 0));
}

struct packed_block {
    uint8_t scale;
    bool has_codes;
};

static __device__ packed_block pack_scale(const moebit_matrices &matrices,
                                          const moebit_operand &plain, int64_t row, int64_t col)
{
    const bool inside = row < matrices.rows && col < matrices.cols;
    if (plain.format != MOEBIT_FORMAT_NVFP4)
        return {inside ? *moebit_scale_byte(&plain, row, col / MOEBIT_MX_BLOCK) : uint8_t{127},
                inside};
    const float scale = inside ? moebit_operand_block_scale(&plain, row, col) : 0.0f;
    return {static_cast<uint8_t>(
                moebit_bf16_encode((scale == 0 ? 1.0f : scale) * nvfp4_scale_gain) >> 4),
            scale != 0};
}

/* A thread for each code word. */
static __global__ void pack_kernel(const __grid_constant__ moebit_matrices matrices, int64_t expert,
                                   const __grid_constant__ moebit_operand plain, int64_t words)
{
    const packed_shape shape(matrices);
    for (int64_t i = grid_thread(); i < words; i += grid_threads()) {
        const int within = static_cast<int>(i % (chunk_code_bytes / 4));
        const int step = within % chunk_steps, lane = within / chunk_steps % MOEBIT_WARP,
                  strip = within / (chunk_steps * MOEBIT_WARP);
        const int64_t chunk = i / (chunk_code_bytes / 4) % shape.chunks,
                      unit = i / (chunk_code_bytes / 4) / shape.chunks;
        uint8_t *out = chunk_at(matrices, expert, unit, chunk);
        const int64_t first_col = chunk * chunk_cols + step * step_cols;
        const int block_steps = chunk_steps / chunk_blocks(plain.format);
        uint32_t word = 0;
        for (int half = 0; half < 2; half++) {
            const row_place place = {unit, strip, lane / 4, half};
            const int64_t row = row_at(matrices.rows, matrices.gated, place);
            const packed_block block = pack_scale(matrices, plain, row, first_col);
            if (lane % 4 == 0 && step % block_steps == 0)
                out[scale_offset(plain.format, place, step / block_steps)] = block.scale;
            for (int far = 0; far < 2 && block.has_codes; far++) {
                const uint32_t byte =
                    plain.data[row * plain.data_stride + first_col / 2 + 4 * far + lane % 4];
                const uint32_t pair = (byte & 0xF) | (byte >> 4) << 16;
                const int fragment_register = half + 2 * far;
                word |= (pair & 0x00070007u) << magnitude_bit(fragment_register) |
                        (pair >> 3 & 0x00010001u) << sign_bit(fragment_register);
            }
        }
        *reinterpret_cast<uint32_t *>(out + code_word_offset(strip, lane, step)) = word;
    }
}

/* A thread for each byte. */
static __global__ void pack_fp8_kernel(const __grid_constant__ moebit_matrices matrices,
                                       int64_t expert, const __grid_constant__ moebit_operand plain,
                                       int64_t bytes)
{
    for (int64_t i = grid_thread(); i < bytes; i += grid_threads()) {
        const int64_t col = i % matrices.cols;
        const row_place place =
            place_of(0, false, i / matrices.cols); /* any numbering of the places */
        const int64_t row = row_at(matrices.rows, matrices.gated, place);
        const int k = static_cast<int>(col % MOEBIT_FP8_BLOCK);
        uint8_t *out = chunk_at(matrices, expert, place.unit, col / MOEBIT_FP8_BLOCK);
        out[fp8_element_offset(place, k)] =
            row < matrices.rows ? plain.data[row * plain.data_stride + col] : 0;
        if (k < 2 && place.line == 0 && place.half == 0) /* twice, to fill the 16 bytes */
            reinterpret_cast<float *>(out + fp8_chunk_code_bytes)[2 * k + place.strip] =
                moebit_operand_interval_scale(&plain, moebit_least(row, matrices.rows - 1), col);
    }
}

void pack(moebit_context *context, const moebit_matrices *matrices, int64_t expert,
          const moebit_operand *plain)
{
    if (blackwell::serves(context, *matrices))
        return blackwell::pack(context, *matrices, expert, *plain);
    const packed_shape shape(*matrices);
    if (plain->format == MOEBIT_FORMAT_FP8_BLOCK) {
        const int64_t bytes = shape.groups * group_rows * matrices->cols;
        launch(context, pack_fp8_kernel, cover(bytes), *matrices, expert, *plain, bytes);
        return;
    }
    const int64_t words = shape.groups * group_units * shape.chunks * (chunk_code_bytes / 4);
    launch(context, pack_kernel, cover(words), *matrices, expert, *plain, words);
}

} // namespace moebit
