/* The tcgen05 and TMA instructions in software, with the interface of instructions.cuh. An
 * instruction that breaks a rule is reported and does nothing.
 *
 * It asks a little more than hardware does: one thread of a block issues all copies and
 * multiplications, with both fences anew after each commit, and one warp waits for them. */
#ifndef MOEBIT_CUDA_SM100_TWIN_CUH
#define MOEBIT_CUDA_SM100_TWIN_CUH

#include "cuda/sm100/instructions.cuh"
#include "cuda/sm100/tensor_core.cuh"

namespace moebit::sm100
{

class twin : public blackwell::twin_conversion
{
    using fault = blackwell::fault;

    const instruction_setup &setup;
    tensor_core &core;
    bool synced = false, sees_shared_memory = false;

    template <typename Test>
    __device__ bool all_columns(uint32_t address, int count, Test test) const
    {
        bool all = true;
#pragma unroll 1
        for (int i = 0; all && i < count; i++)
            all = test(core.columns[cell_at(address).column + i]);
        return all;
    }

    __device__ bool is_allocated(uint32_t address, int count) const
    {
        return setup.require(
            cell_at(address).column + count <= tensor_memory_columns &&
                all_columns(address, count, [](column_state &at) { return at.allocated; }),
            fault::not_allocated);
    }

    __device__ bool is_written(uint32_t address, int count) const
    {
        return setup.require(
            all_columns(address, count, [](column_state &at) { return at.written; }),
            fault::not_written);
    }

    __device__ bool is_idle(uint32_t address, int count) const
    {
        const int finished = core.finished;
        return setup.require(all_columns(address, count,
                                         [&](column_state &at) {
                                             return max(at.last_writer, at.last_reader) <= finished;
                                         }),
                             fault::not_committed);
    }

    /* For the operands of an asynchronous instruction, which span all lanes. */
    __device__ bool is_whole(uint32_t address, int count) const
    {
        return setup.require(cell_at(address).lane == 0, fault::wrong_lanes) &&
               is_allocated(address, count);
    }

    __device__ bool is_readable(uint64_t descriptor, int rows, int row_bytes) const
    {
        constexpr int reserved_bytes = 1024; /* the system's, before the block's own */
        int shared_bytes;
        asm("mov.u32 %0, %%total_smem_size;" : "=r"(shared_bytes));
        const decoded_matrix matrix(descriptor);
        return setup.require(matrix.valid && matrix.address(rows - 1, row_bytes - 1) <
                                                 reserved_bytes + shared_bytes,
                             fault::bad_matrix_descriptor) &&
               setup.require(synced && sees_shared_memory, fault::missing_fence);
    }

    __device__ __noinline__ bool may_touch(uint32_t address, int lanes, int columns,
                                           bool reads) const
    {
        const int own = threadIdx.x % mma_rows / MOEBIT_WARP, lane = cell_at(address).lane;
        return setup.require(lane / MOEBIT_WARP == own && lane % lanes == 0, fault::wrong_lanes) &&
               setup.require(synced, fault::missing_fence) && is_allocated(address, columns) &&
               is_idle(address, columns) && (!reads || is_written(address, columns));
    }

    __device__ bool enqueue(const queued_instruction &instruction)
    {
        if (!setup.require(core.issued - core.finished < tensor_core::capacity,
                           fault::too_many_in_flight))
            return false;
        core.queue[core.issued++ % tensor_core::capacity] = instruction;
        return true;
    }

    /* These two are about the instruction just queued. */
    __device__ void note_write(uint32_t address, int count)
    {
        all_columns(address, count, [&](column_state &at) {
            at.last_writer = core.issued;
            return at.written = true;
        });
    }

    __device__ void note_read(uint32_t address, int count)
    {
        all_columns(address, count, [&](column_state &at) { return at.last_reader = core.issued; });
    }

    __device__ __noinline__ void issue_mma(mma_kind kind, mma_operands in)
    {
        const decoded_instruction shape(kind, in.instruction);
        const bool scaled = blackwell::scale_count(kind) > 0;
        const int further = shape.long_step ? scale_tile_columns : 0;
        const int a_columns = further + scale_tile_columns;
        const int b_columns = further + (shape.n + MOEBIT_WARP - 1) / MOEBIT_WARP;
        const auto holds = [&](uint32_t address, int count) {
            return is_whole(address, count) && is_written(address, count);
        };
        if (!setup.require(shape.valid, fault::bad_instruction_descriptor) ||
            !is_readable(in.a, mma_rows, shape.row_bytes()) ||
            !is_readable(in.b, shape.n, shape.row_bytes()) ||
            !(in.accumulates ? holds(in.d, shape.n) : is_whole(in.d, shape.n)) ||
            (scaled && !(holds(in.a_scales, a_columns) && holds(in.b_scales, b_columns))) ||
            !enqueue({queued_instruction::mma, kind, in, nullptr}))
            return;
        note_write(in.d, shape.n);
        if (scaled) {
            note_read(in.a_scales, a_columns);
            note_read(in.b_scales, b_columns);
        }
    }

    static __device__ bool is_column_count(uint32_t columns)
    {
        return columns >= 32 && columns <= tensor_memory_columns && (columns & (columns - 1)) == 0;
    }

    __device__ void set_allocated(uint32_t base, int columns, bool allocated)
    {
        all_columns(base, columns, [&](column_state &at) {
            at = {allocated, false, 0, 0};
            return true;
        });
    }

  public:
    static constexpr size_t bytes = sizeof(tensor_core);

    __device__ explicit twin(const instruction_setup &given)
        : setup(given), core(static_cast<tensor_core *>(given.memory)[blockIdx.x])
    {
        /* So a cell that nothing has written is a NaN, as a sum or as a scale. */
        for (size_t i = threadIdx.x; i < bytes / sizeof(uint32_t); i += blockDim.x)
            reinterpret_cast<uint32_t *>(&core)[i] = UINT32_MAX;
        __syncthreads();
        for (unsigned i = threadIdx.x; i < tensor_memory_columns; i += blockDim.x)
            core.columns[i] = {};
        if (threadIdx.x == 0) {
            core.issued = 0;
            core.finished = 0;
            core.ended_threads = 0;
            core.relinquished = false;
        }
        __syncthreads();
    }

    twin(const twin &) = delete;

    /* The block's last thread looks for what was not freed. */
    __device__ ~twin()
    {
        __threadfence_block();
        if (atomicAdd(&core.ended_threads, 1) != blockDim.x - 1)
            return;
        __threadfence_block();
        setup.require(
            all_columns(0, tensor_memory_columns, [](column_state &at) { return !at.allocated; }),
            fault::not_deallocated);
    }

    static bool encode(moebit_context *, const code_tensor &tensor, blackwell::tensor_map *map)
    {
        static_assert(sizeof tensor <= sizeof *map);
        memcpy(map, &tensor, sizeof tensor);
        return true;
    }

    /* The gaps get codes of -6. A copy that breaks a rule is counted too, or the block would hang.
     */
    __device__ __noinline__ void copy_box(void *to, const blackwell::tensor_map &from, int plane,
                                          mbarrier &landed)
    {
        const code_tensor &tensor = reinterpret_cast<const code_tensor &>(from);
        const int pieces = static_cast<int>(tensor.box[0] * tensor.box[1] / 16);
        if (setup.require(tensor.is_valid() && tensor.box[1] <= tensor.sizes[1] &&
                              static_cast<uint64_t>(plane) < tensor.sizes[2] &&
                              shared_address(to) % 1024 == 0,
                          fault::bad_tensor_map)) {
            const uint8_t *first = tensor.first + plane * tensor.strides[1];
#pragma unroll 8
            for (int i = 0; i < pieces; i++) {
                const uint2 codes = __ldg(
                    reinterpret_cast<const uint2 *>(first + i / 8 * tensor.strides[0]) + i % 8);
                static_cast<uint4 *>(to)[i ^ i / 8 % 8] = {codes.x, codes.y, UINT32_MAX,
                                                           UINT32_MAX};
            }
        }
        asm volatile("mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(
                         shared_address(&landed)),
                     "r"(8 * pieces)
                     : "memory");
    }

    /* From the top, so that a kernel which takes the base for 0 fails. With no room, hardware
     * would wait for ever. */
    __device__ __noinline__ void allocate(uint32_t *base, uint32_t columns)
    {
        if (lane_index() == 0) {
            const auto is_free = [](column_state &at) { return !at.allocated; };
            int first = is_column_count(columns) && !core.relinquished
                            ? tensor_memory_columns - static_cast<int>(columns)
                            : -1;
            while (first >= 0 && !all_columns(first, columns, is_free))
                first -= columns;
            if (setup.require(first >= 0, fault::bad_allocation))
                set_allocated(first, columns, true);
            *base = max(first, 0);
        }
        __syncwarp();
    }

    __device__ void relinquish_allocation()
    {
        if (lane_index() == 0)
            core.relinquished = true;
    }

    __device__ __noinline__ void deallocate(uint32_t base, uint32_t columns)
    {
        if (lane_index() == 0 && setup.require(is_column_count(columns), fault::bad_allocation) &&
            is_whole(base, columns) && is_idle(base, columns))
            set_allocated(base, columns, false);
        __syncwarp();
    }

    __device__ void fence_before_sync()
    {
        synced = false;
    }

    __device__ void fence_after_sync()
    {
        synced = true;
    }

    __device__ void fence_shared_memory()
    {
        sees_shared_memory = true;
    }

    __device__ __noinline__ void copy_scales(uint32_t to, uint64_t from)
    {
        const int finished = core.finished;
        const auto is_unread = [&](column_state &at) { return at.last_reader <= finished; };
        if (is_readable(from, MOEBIT_WARP, 16) && is_whole(to, scale_tile_columns) &&
            setup.require(all_columns(to, scale_tile_columns, is_unread), fault::scales_in_use) &&
            enqueue({queued_instruction::copy, {}, {to, from, 0, 0, 0, 0, false}, nullptr}))
            note_write(to, scale_tile_columns);
    }

    template <mma_kind kind> __device__ void mma(const mma_operands &in)
    {
        issue_mma(kind, in);
    }

    __device__ void commit(mbarrier &done)
    {
        enqueue({queued_instruction::commit, {}, {}, &done});
        synced = sees_shared_memory = false;
    }

    __device__ bool has_committed(mbarrier &done, uint32_t parity)
    {
        __syncwarp();
        if (!__any_sync(all_lanes, done.has_completed(parity)))
            core.run_until(setup, done);
        return done.has_completed(parity);
    }

    __device__ void load_fragment(uint32_t address, float *d)
    {
        const bool allowed = may_touch(address, 16, 8, true);
#pragma unroll
        for (int i = 0; i < 4; i++)
            d[i] = allowed ? moebit_float(core.at(fragment_cell(address, lane_index(), i)))
                           : moebit_nan();
    }

    __device__ float load_column(uint32_t address)
    {
        return may_touch(address, MOEBIT_WARP, 1, true)
                   ? moebit_float(core.at(cell_at(tensor_address(address, lane_index(), 0))))
                   : moebit_nan();
    }

    __device__ void store_column(uint32_t address, float value)
    {
        if (!may_touch(address, MOEBIT_WARP, 1, false))
            return;
        core.at(cell_at(tensor_address(address, lane_index(), 0))) = moebit_bits(value);
        core.columns[cell_at(address).column].written = true;
    }
};

} // namespace moebit::sm100

#endif
