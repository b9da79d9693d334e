add_library(moebit_cuda OBJECT blackwell/first_use.c)

function(moebit_add_kernels targets)
  target_sources(moebit_cuda PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${targets}")
endfunction()

moebit_add_kernels("${MOEBIT_CUDA_SM90};${MOEBIT_CUDA_PORTABLE}"
  backend.cu elementwise.cu finalize.cu gemm.cu layer.cu norm.cu norm_quantize.cu pack.cu
  permute.cu quantize.cu route.cu shards.cu blackwell/operands.cu blackwell/state.cu
  tiled/dispatch.cu tiled/portable.cu)
moebit_add_kernels("${MOEBIT_CUDA_SM90}"
  sm90/fp8_block.cu sm90/mxfp4.cu sm90/nvfp4.cu sm90/nvfp4_any.cu)
moebit_add_kernels("${MOEBIT_CUDA_TWINS}" blackwell/twins.cu)
if(MOEBIT_HAVE_BLACKWELL)
  moebit_add_kernels("${MOEBIT_CUDA_SM100}" sm100/hardware.cu)
  moebit_add_kernels("${MOEBIT_CUDA_SM120}" sm120/hardware.cu)
  set_source_files_properties(blackwell/state.cu PROPERTIES COMPILE_DEFINITIONS MOEBIT_HAVE_BLACKWELL)
endif()

# The static runtime finds the driver when it is first called, so programs start without one.
target_link_libraries(moebit_cuda PRIVATE moebit_options PUBLIC CUDA::cudart_static stdc++)
