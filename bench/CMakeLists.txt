add_library(moebit_bench STATIC
  baseline.c data.c dot.c exchange.c host_timer.c moe.c openblas.c session.c streams.c sweep.c)
target_link_libraries(moebit_bench PRIVATE
  moebit_tools_options moebit_tools_static moebit_openmp ${CMAKE_DL_LIBS} m)

if(MOEBIT_HAVE_CUDA)
  target_sources(moebit_bench PRIVATE gpu.c gpu_read.cu)
  set_source_files_properties(gpu_read.cu PROPERTIES COMPILE_OPTIONS "${MOEBIT_CUDA_GENERAL}")
  target_link_libraries(moebit_bench PRIVATE CUDA::cudart_static)
  find_file(CUBLAS_HEADER cublasLt.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
else()
  target_sources(moebit_bench PRIVATE no_gpu.c)
endif()

if(MOEBIT_HAVE_CUDA AND CUBLAS_HEADER)
  target_sources(moebit_bench PRIVATE cublas.c)
else()
  target_sources(moebit_bench PRIVATE no_cublas.c)
endif()
