set(portable_sources
  backend.cu elementwise.cu finalize.cu gemm.cu layer.cu norm.cu pack.cu permute.cu quantize.cu
  route.cu tiled/dispatch.cu tiled/portable.cu)
set(sm90_sources sm90/fp8_block.cu sm90/mxfp4.cu sm90/nvfp4.cu sm90/nvfp4_any.cu)

add_library(moebit_cuda OBJECT ${portable_sources} ${sm90_sources})
target_compile_options(moebit_cuda PRIVATE ${MOEBIT_CUDA_SM90})
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS "${MOEBIT_CUDA_PORTABLE}")
# The static runtime finds the driver when it is first called, so programs start without one.
target_link_libraries(moebit_cuda PRIVATE moebit_options PUBLIC CUDA::cudart_static stdc++)
