# Finds the CUDA Toolkit, 12.0 or later, and sets MOEBIT_HAVE_CUDA if there is one.
include(CheckLanguage)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(MOEBIT_NVCC nvcc PATHS /usr/local/cuda/bin)
  if(MOEBIT_NVCC)
    set(ENV{CUDACXX} ${MOEBIT_NVCC})
  endif()
endif()
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No CUDA Toolkit: building without the cuda backend")
  return()
endif()

# Targets name their architectures themselves, since older CMake does not know sm_90a.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  message(STATUS "CUDA ${CMAKE_CUDA_COMPILER_VERSION} is too old: building without the cuda backend")
  return()
endif()
find_package(CUDAToolkit REQUIRED)
set(MOEBIT_HAVE_CUDA ON)

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(MOEBIT_CUDA_SM90 "-gencode=arch=compute_90a,code=sm_90a")
set(MOEBIT_CUDA_PORTABLE "-gencode=arch=compute_80,code=[sm_80,compute_80]" CACHE STRING
    "nvcc targets for GPUs other than sm_90")
# The twins have no instruction of sm_90a, so that the driver can compile them for any later GPU.
set(MOEBIT_CUDA_TWINS "-gencode=arch=compute_90,code=[sm_90,compute_90]")
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.9)
  set(MOEBIT_HAVE_BLACKWELL ON)
  set(MOEBIT_CUDA_SM100 "-gencode=arch=compute_100f,code=[sm_100a,sm_103a]")
  set(MOEBIT_CUDA_SM120 "-gencode=arch=compute_120f,code=[sm_120a,sm_121a]")
else()
  message(STATUS "CUDA ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.9: no native Blackwell kernels")
endif()
target_compile_options(moebit_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-Xcompiler=-Wall,-Wextra,-ffp-contract=off>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${MOEBIT_WERROR}>>:-Werror=all-warnings>")
