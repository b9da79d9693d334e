#define MOEBIT_APPROX_IN_HARDWARE /* state.cu holds them against the models */
#include "cuda/sm100/promoting.cuh"

namespace moebit
{

bool sm100::hardware::encode(moebit_context *context, const code_tensor &tensor,
                             blackwell::tensor_map *map)
{
    static const auto encode_tiled = tiled_encoder();
    static_assert(sizeof(CUtensorMap) == sizeof *map &&
                  alignof(CUtensorMap) <= alignof(blackwell::tensor_map));
    const cuuint32_t steps[code_tensor::rank] = {1, 1, 1};
    const CUresult result =
        !encode_tiled
            ? CUDA_ERROR_NOT_FOUND
            : encode_tiled(reinterpret_cast<CUtensorMap *>(map),
                           CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B, code_tensor::rank, tensor.first,
                           tensor.sizes, tensor.strides, tensor.box, steps,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return result == CUDA_SUCCESS ||
           moebit_fail(context, MOEBIT_DEVICE_ERROR,
                       "cannot make a tensor map of the weights: the driver's error is %d", result);
}

blackwell::kernel_set blackwell::sm100_kernels()
{
    return kernels_of<sm100::family, sm100::promoting_family, sm100::hardware>("sm_100 kernels");
}

} // namespace moebit
