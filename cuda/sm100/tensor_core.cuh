/* The twin's tensor core: a block's tensor memory, and the instructions that are in flight.
 *
 * They run as late as they may, when a warp waits for their commit. So a kernel that changes their
 * operands too early gets wrong results every time. */
#ifndef MOEBIT_CUDA_SM100_TENSOR_CORE_CUH
#define MOEBIT_CUDA_SM100_TENSOR_CORE_CUH

#include "cuda/blackwell/model.cuh"
#include "cuda/sm100/decode.cuh"
#include "cuda/tiled/barrier.cuh"

namespace moebit::sm100
{

struct queued_instruction {
    enum {
        copy,
        mma,
        commit
    } operation;
    mma_kind kind;
    mma_operands in; /* a copy goes from `a` to `d` */
    mbarrier *done;
};

struct column_state {
    bool allocated, written;
    int last_writer, last_reader; /* instructions are counted from 1 */
};

/* Lives in global memory, since no GPU has that much shared memory to spare. */
struct tensor_core {
    static constexpr int capacity = 128;

    uint32_t cells[tensor_memory_columns][mma_rows];
    column_state columns[tensor_memory_columns];
    queued_instruction queue[capacity];
    int issued;
    volatile int finished;
    bool relinquished;
    unsigned ended_threads;
    blackwell::decoded_row b_rows[MOEBIT_WARP];

    __device__ uint32_t &at(cell place)
    {
        return cells[place.column][place.lane];
    }

    static __device__ uint32_t shared_word(int address)
    {
        return *static_cast<const uint32_t *>(__cvta_shared_to_generic(address));
    }

    /* Under mxf8f6f4, 16 E2M1 codes take the first 8 bytes of 16. */
    static __device__ blackwell::operand_row read_row(mma_kind kind, moebit_format format,
                                                      uint64_t descriptor, int row, int bytes,
                                                      uint64_t scales)
    {
        const decoded_matrix matrix(descriptor);
        const int piece_words = kind == mma_kind::mxf8f6f4 && format == MOEBIT_FORMAT_MXFP4 ? 2 : 4;
        blackwell::operand_row read = {format, {}, scales};
#pragma unroll 1
        for (int i = 0; i < bytes / 16 * piece_words; i++)
            read.words[i] =
                shared_word(matrix.address(row, i / piece_words * 16 + i % piece_words * 4));
        return read;
    }

    __device__ void run_copy(const mma_operands &in)
    {
        const decoded_matrix from(in.a);
        for (int i = 0; i < scale_tile_columns * (mma_rows / MOEBIT_WARP); i++) {
            const int column = i % scale_tile_columns, quarter = i / scale_tile_columns;
            at({quarter * MOEBIT_WARP + lane_index(), cell_at(in.d).column + column}) =
                shared_word(from.address(lane_index(), 4 * column));
        }
    }

    /* A quarter's rows, one for each thread, by 32 rows of B at a time. */
    __device__ void run_mma(const instruction_setup &setup, mma_kind kind, const mma_operands &in,
                            int quarter)
    {
        const decoded_instruction shape(kind, in.instruction);
        const blackwell::instruction_model model(setup, kind, shape.long_step);
        const auto scales = [&](uint32_t base, int row, int byte) -> uint64_t {
            if (blackwell::scale_count(kind) == 0)
                return 0;
            const uint64_t further =
                shape.long_step ? at(scale_cell(base + scale_tile_columns, quarter, row)) : 0;
            return model.select_scales(at(scale_cell(base, quarter, row)), byte) | further << 32;
        };
        const int m = quarter * MOEBIT_WARP + lane_index();
        blackwell::decoded_row a;
        model.decode(read_row(kind, shape.a, in.a, m, shape.row_bytes(),
                              scales(in.a_scales, m, shape.a_scale_byte)),
                     a);
#pragma unroll 1
        for (int first = 0; first < shape.n; first += MOEBIT_WARP) {
            const int own = first + lane_index();
            if (own < shape.n)
                model.decode(read_row(kind, shape.b, in.b, own, shape.row_bytes(),
                                      scales(in.b_scales, own, shape.b_scale_byte)),
                             b_rows[lane_index()]);
            __syncwarp();
#pragma unroll 1
            for (int n = first; n < min(first + MOEBIT_WARP, shape.n); n++) {
                uint32_t &sum = at({m, cell_at(in.d).column + n});
                sum = moebit_bits(
                    model.step(a, b_rows[n - first], in.accumulates ? moebit_float(sum) : 0.0f));
            }
            __syncwarp();
        }
    }

    /* By one whole warp, up to the first commit on `done`. */
    __device__ __noinline__ void run_until(const instruction_setup &setup, const mbarrier &done)
    {
        for (int number = finished; number < issued; number++) {
            const queued_instruction next = queue[number % capacity];
            if (next.operation == queued_instruction::copy)
                run_copy(next.in);
#pragma unroll 1
            for (int quarter = 0;
                 next.operation == queued_instruction::mma && quarter < mma_rows / MOEBIT_WARP;
                 quarter++)
                run_mma(setup, next.kind, next.in, quarter);
            __syncwarp();
            if (lane_index() == 0) {
                finished = number + 1;
                if (next.done && setup.planted != blackwell::planted_fault::lost_commit)
                    next.done->arrive();
            }
            __syncwarp();
            if (next.done == &done)
                return;
        }
    }
};

} // namespace moebit::sm100

#endif
