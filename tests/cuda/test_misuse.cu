/* The twins compute a minimal kernel's result, and report each way of getting that kernel wrong. */
#include "cuda/sm100/twin.cuh"
#include "cuda/sm120/twin.cuh"
#include "tests/support/skip.h"

#include "tests/cuda/cmocka.cuh"

using namespace moebit;
using blackwell::fault;
using blackwell::instruction_setup;
using blackwell::mma_kind;

constexpr moebit_format nvfp4 = MOEBIT_FORMAT_NVFP4;

enum mistake {
    none,
    odd_allocation,
    allocation_after_relinquishing,
    sums_outside_the_allocation,
    no_proxy_fence,
    no_fence_before_issuing,
    no_fence_before_loading,
    no_scales,
    accumulating_onto_nothing,
    scales_copied_again,
    descriptor_of_wgmma,
    operand_outside_shared_memory,
    descriptor_of_another_kind,
    no_commit,
    no_wait,
    another_warps_lanes,
    no_deallocation,
    codes_not_shifted,
    scale_byte_beyond_the_word,
};

struct outcome {
    fault report;
    float sum;
};

static __device__ void issue(sm100::twin &core, mistake made, uint32_t base, uint32_t codes,
                             uint32_t scales)
{
    using namespace sm100;
    const uint32_t scale_columns = base + 8;
    if (made != no_scales)
        core.copy_scales(scale_columns, scales_descriptor(scales));
    mma_operands in = {base,
                       plain_descriptor(codes, 2048),
                       plain_descriptor(codes, 2048),
                       instruction_descriptor(mma_kind::mxf4nvf4, nvfp4, nvfp4, 8),
                       scale_columns,
                       scale_columns,
                       made == accumulating_onto_nothing};
    if (made == sums_outside_the_allocation)
        in.d = base - 8;
    if (made == descriptor_of_wgmma)
        in.a &= ~(uint64_t{1} << 46);
    if (made == operand_outside_shared_memory)
        in.a = plain_descriptor(codes, 1 << 16);
    if (made == descriptor_of_another_kind)
        in.instruction =
            instruction_descriptor(mma_kind::mxf8f6f4, MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP4, 8);
    core.mma<mma_kind::mxf4nvf4>(in);
    if (made == scales_copied_again)
        core.copy_scales(scale_columns, scales_descriptor(scales));
}

/* One warp multiplies 64 times 1.5 by 1.5, with both scales 2. */
static __global__ void sm100_kernel(const __grid_constant__ instruction_setup setup, mistake made,
                                    float *sum)
{
    __shared__ alignas(16) uint8_t codes[4096], scales[512];
    __shared__ mbarrier done;
    __shared__ uint32_t base;
    sm100::twin core(setup);
    if (threadIdx.x == 0) {
        memset(codes, 0x33, sizeof codes);
        memset(scales, 0x40, sizeof scales);
        done.init(1);
    }
    if (made == allocation_after_relinquishing)
        core.relinquish_allocation();
    core.allocate(&base, made == odd_allocation ? 48 : 32);
    __syncthreads();
    if (made != no_proxy_fence)
        core.fence_shared_memory();
    if (made != no_fence_before_issuing)
        core.fence_after_sync();
    if (threadIdx.x == 0) {
        issue(core, made, base, shared_address(codes), shared_address(scales));
        if (made != no_commit)
            core.commit(done);
    }
    __syncwarp();
    if (made == no_wait)
        core.fence_after_sync();
    else
        sm100::commit_waiter(setup).wait(core, done, 0);
    if (made == no_fence_before_loading)
        core.fence_before_sync();
    const float loaded =
        core.load_column(sm100::tensor_address(base, made == another_warps_lanes ? 32 : 0, 7));
    if (threadIdx.x == 0)
        *sum = loaded;
    __syncwarp();
    if (made != no_deallocation)
        core.deallocate(base, 32);
}

/* 32 times 1.5 by 3, with both scales 2. */
static __global__ void sm120_kernel(const __grid_constant__ instruction_setup setup, mistake made,
                                    float *sum)
{
    const uint32_t a = made == codes_not_shifted ? 0x03030303 : 0x0C0C0C0C, b = 0x44444444;
    const uint16_t scale_byte = made == scale_byte_beyond_the_word ? 4 : 2;
    float sums[4] = {};
    sm120::twin(setup).mma<mma_kind::mxf8f6f4, MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8>(
        sums, {{a, a, a, a}, {b, b}, 0x00800000, 0x00800000, scale_byte});
    if (threadIdx.x == 0)
        *sum = sums[3];
}

static outcome run(void (*kernel)(instruction_setup, mistake, float *), mistake made)
{
    outcome *device = nullptr, host = {};
    void *memory = nullptr;
    assert_int_equal(cudaMalloc(&device, sizeof host), cudaSuccess);
    assert_int_equal(cudaMalloc(&memory, sm100::twin::bytes), cudaSuccess);
    assert_int_equal(cudaMemset(device, 0, sizeof host), cudaSuccess);
    kernel<<<1, MOEBIT_WARP>>>(blackwell::make_setup(&device->report, memory), made, &device->sum);
    assert_int_equal(cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost), cudaSuccess);
    assert_int_equal(cudaFree(memory), cudaSuccess);
    assert_int_equal(cudaFree(device), cudaSuccess);
    return host;
}

static void correct_kernels_get_their_sums(void **)
{
    for (const auto kernel : {sm100_kernel, sm120_kernel}) {
        const outcome got = run(kernel, none);
        assert_string_equal(describe(got.report), describe(fault::none));
        assert_true(got.sum == 576);
    }
}

static void each_mistake_is_named(void **)
{
    const struct {
        mistake made;
        fault report;
    } cases[] = {
        {odd_allocation, fault::bad_allocation},
        {allocation_after_relinquishing, fault::bad_allocation},
        {sums_outside_the_allocation, fault::not_allocated},
        {no_proxy_fence, fault::missing_fence},
        {no_fence_before_issuing, fault::missing_fence},
        {no_fence_before_loading, fault::missing_fence},
        {no_scales, fault::not_written},
        {accumulating_onto_nothing, fault::not_written},
        {scales_copied_again, fault::scales_in_use},
        {descriptor_of_wgmma, fault::bad_matrix_descriptor},
        {operand_outside_shared_memory, fault::bad_matrix_descriptor},
        {descriptor_of_another_kind, fault::bad_instruction_descriptor},
        {no_commit, fault::timed_out},
        {no_wait, fault::not_committed},
        {another_warps_lanes, fault::wrong_lanes},
        {no_deallocation, fault::not_deallocated},
        {codes_not_shifted, fault::bad_operand},
        {scale_byte_beyond_the_word, fault::bad_operand},
    };
    for (const auto &at : cases) {
        const fault got =
            run(at.made < codes_not_shifted ? sm100_kernel : sm120_kernel, at.made).report;
        if (got != at.report)
            fail_msg("mistake %d: %s", at.made, describe(got));
    }
}

constexpr int box_bytes = 128 * 128;

struct copied_box {
    fault report;
    uint8_t bytes[box_bytes];
};

template <typename Instructions>
static __global__ void box_kernel(const __grid_constant__ instruction_setup setup,
                                  const __grid_constant__ blackwell::tensor_map map, int plane,
                                  int offset, int counted, copied_box *out)
{
    __shared__ alignas(1024) uint8_t box[box_bytes + 128];
    __shared__ mbarrier landed;
    Instructions core(setup);
    landed.init(1);
    blackwell::fence_async_proxy();
    core.copy_box(box + offset, map, plane, landed);
    blackwell::arrive_expecting(landed, counted);
    landed.wait(0);
    memcpy(out->bytes, box, box_bytes);
}

template <typename Instructions>
static copied_box copy_box(const blackwell::tensor_map &map, int plane, int offset, int counted)
{
    copied_box *device = nullptr, host = {};
    void *memory = nullptr;
    assert_int_equal(cudaMalloc(&device, sizeof host), cudaSuccess);
    assert_int_equal(cudaMalloc(&memory, sm100::twin::bytes), cudaSuccess);
    assert_int_equal(cudaMemset(device, 0, sizeof host), cudaSuccess);
    box_kernel<Instructions><<<1, 1>>>(blackwell::make_setup(&device->report, memory), map, plane,
                                       offset, counted, device);
    assert_int_equal(cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost), cudaSuccess);
    assert_int_equal(cudaFree(memory), cudaSuccess);
    assert_int_equal(cudaFree(device), cudaSuccess);
    return host;
}

/* Only a Blackwell's TMA leaves the gaps, so the real instruction gets bytes that have them. */
static void the_twin_copies_a_box_as_tma_does(void **)
{
    constexpr int slab_bytes = blackwell::slab_shape(MOEBIT_FORMAT_MXFP4).bytes();
    static uint8_t host[6 * slab_bytes];
    uint8_t *codes = nullptr, *with_gaps = host + 2 * slab_bytes;
    memset(host, 0xFF, sizeof host);
    for (int i = 0; i < 2 * slab_bytes; i++)
        with_gaps[i / 8 * 16 + i % 8] = host[i] = static_cast<uint8_t>(i % 251);
    assert_int_equal(cudaMalloc(&codes, sizeof host), cudaSuccess);
    assert_int_equal(cudaMemcpy(codes, host, sizeof host, cudaMemcpyHostToDevice), cudaSuccess);

    const sm100::code_tensor tensor = sm100::codes_of_slabs(codes, 2);
    const cuuint64_t strides[] = {2 * tensor.strides[0], 2 * tensor.strides[1]};
    const cuuint32_t steps[] = {1, 1, 1};
    blackwell::tensor_map real, twin;
    assert_int_equal(sm100::tiled_encoder()(
                         reinterpret_cast<CUtensorMap *>(&real), CU_TENSOR_MAP_DATA_TYPE_UINT8,
                         tensor.rank, codes + 2 * slab_bytes, tensor.sizes, strides, tensor.box,
                         steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                     CUDA_SUCCESS);
    sm100::twin::encode(nullptr, tensor, &twin);
    const copied_box want = copy_box<sm100::hardware>(real, 1, 0, box_bytes);
    const copied_box got = copy_box<sm100::twin>(twin, 1, 0, box_bytes / 2);
    assert_true(got.report == fault::none);
    assert_memory_equal(got.bytes, want.bytes, box_bytes);
    assert_true(copy_box<sm100::twin>(twin, 2, 0, box_bytes / 2).report == fault::bad_tensor_map);
    assert_true(copy_box<sm100::twin>(twin, 1, 128, box_bytes / 2).report == fault::bad_tensor_map);
    assert_int_equal(cudaFree(codes), cudaSuccess);
}

int main()
{
    int major = 0;
    if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) != cudaSuccess ||
        major < 9)
        return status_without_gpu();
    const CMUnitTest tests[] = {
        cmocka_unit_test(correct_kernels_get_their_sums),
        cmocka_unit_test(each_mistake_is_named),
        cmocka_unit_test(the_twin_copies_a_box_as_tma_does),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
