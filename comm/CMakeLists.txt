# MPI and NCCL are loaded at run time, so neither is needed to build.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(moebit_comm OBJECT ${sources}
  transports/emulated.c transports/host.c transports/mpi.c transports/waiting.c
  transports/window_lock.c)
target_link_libraries(moebit_comm PRIVATE moebit_options PUBLIC ${CMAKE_DL_LIBS})
target_compile_definitions(moebit_comm PRIVATE _POSIX_C_SOURCE=200809L)

if(MOEBIT_HAVE_CUDA)
  target_sources(moebit_comm PRIVATE
    tree_sum.cu transports/gpu.cu transports/nccl.c transports/peer.c)
  target_compile_definitions(moebit_comm PRIVATE MOEBIT_HAVE_CUDA)
  target_compile_options(moebit_comm PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:${MOEBIT_CUDA_GENERAL}>")
endif()
