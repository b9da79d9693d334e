add_library(moebit_cuda OBJECT blackwell/first_use.c)

function(moebit_add_kernels targets)
  target_sources(moebit_cuda PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${targets}")
endfunction()

moebit_add_kernels("${MOEBIT_CUDA_GENERAL}"
  backend.cu elementwise.cu finalize.cu gate.cu gemm.cu layer.cu norm.cu
  norm_quantize.cu pack.cu permute.cu quantize.cu route.cu shards.cu emulated/models.cu emulated/tensor_cores.cu
  blackwell/operands.cu blackwell/state.cu tiled/dispatch.cu)
if(MOEBIT_HAVE_BLACKWELL)
  set(checked_instructions ";-include;${CMAKE_CURRENT_SOURCE_DIR}/blackwell/checked_instructions.cuh")
endif()
moebit_add_kernels("${MOEBIT_CUDA_GENERAL}${checked_instructions}" prologue.cu tokens.cu)
moebit_add_kernels("${MOEBIT_CUDA_TILED}${checked_instructions}"
  tiled/bf16.cu tiled/int4.cu tiled/mxfp4.cu tiled/mxfp8.cu tiled/nvfp4.cu tiled/nvfp4_any.cu)

# Kernels that MOEBIT_CUDA_ARCHS can leave out. Only `user` chooses them, under MOEBIT_HAVE_<family>.
function(moebit_add_family arch family user)
  if(arch IN_LIST cuda_archs)
    moebit_add_kernels("${MOEBIT_CUDA_${family}}" ${ARGN})
    set_property(SOURCE ${user} APPEND PROPERTY COMPILE_DEFINITIONS MOEBIT_HAVE_${family})
  endif()
endfunction()

moebit_add_family(90 SM90 "backend.cu;tiled/dispatch.cu"
  sm90/bf16.cu sm90/fp8.cu sm90/int4.cu sm90/mxfp4.cu sm90/mxfp8.cu sm90/nvfp4.cu sm90/nvfp4_any.cu
  sm90/checked_mxfp4.cu sm90/checked_mxfp4_short.cu sm90/checked_nvfp4.cu
  sm90/checked_nvfp4_long.cu
  sm90/split_int4.cu sm90/split_mxfp4.cu sm90/split_nvfp4.cu sm90/split_nvfp4_any.cu
  sm90/promoted_input_first.cu sm90/promoted_together.cu sm90/promoted_weight_first.cu)
moebit_add_family(100 SM100 blackwell/state.cu sm100/hardware.cu)
moebit_add_family(120 SM120 blackwell/state.cu sm120/hardware.cu)
moebit_add_family(twins TWINS blackwell/state.cu blackwell/twins.cu)

# The static runtime finds the driver when it is first called, so programs start without one.
target_link_libraries(moebit_cuda PRIVATE moebit_options PUBLIC CUDA::cudart_static stdc++)
