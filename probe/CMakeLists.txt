add_library(moebit_probe STATIC
  catalogue.c fit.c functions.c instructions.c matmul.c recording.c report.c stimuli.c survey.c)
target_link_libraries(moebit_probe PRIVATE moebit_tools_options moebit_tools_static m)

# Apart from the rest, so that tests can put a simulated GPU in its place.
add_library(moebit_probe_gpu STATIC)
target_link_libraries(moebit_probe_gpu PRIVATE moebit_tools_options moebit_tools_static)
if(NOT MOEBIT_HAVE_CUDA)
  target_sources(moebit_probe_gpu PRIVATE gpu/absent.c)
  return()
endif()

target_sources(moebit_probe_gpu PRIVATE
  gpu/cublaslt.c gpu/device.c gpu/functions.cu gpu/mma.cu gpu/twins.cu gpu/wgmma.cu)
target_link_libraries(moebit_probe_gpu PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})

# Instructions that every GPU has. One PTX serves all from sm_89 on, and the driver compiles it for
# GPUs that this Toolkit does not know.
set(later_gpus sm_89,sm_90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  string(APPEND later_gpus ,sm_100,sm_120)
endif()
set_source_files_properties(gpu/functions.cu gpu/mma.cu PROPERTIES COMPILE_OPTIONS
  "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_89,code=[${later_gpus},compute_89]")
set_source_files_properties(gpu/wgmma.cu PROPERTIES COMPILE_OPTIONS ${MOEBIT_CUDA_SM90})
set_source_files_properties(gpu/twins.cu PROPERTIES COMPILE_OPTIONS "${MOEBIT_CUDA_TWINS}")

if(MOEBIT_HAVE_BLACKWELL)
  target_sources(moebit_probe_gpu PRIVATE gpu/narrow.cu gpu/sm100.cu gpu/sm120.cu)
  target_compile_definitions(moebit_probe_gpu PRIVATE MOEBIT_HAVE_BLACKWELL)
  set_source_files_properties(gpu/sm100.cu PROPERTIES COMPILE_OPTIONS "${MOEBIT_CUDA_SM100}")
  set_source_files_properties(gpu/sm120.cu PROPERTIES COMPILE_OPTIONS "${MOEBIT_CUDA_SM120}")
  set_source_files_properties(gpu/narrow.cu PROPERTIES
    COMPILE_OPTIONS "${MOEBIT_CUDA_SM100};${MOEBIT_CUDA_SM120}")
endif()
