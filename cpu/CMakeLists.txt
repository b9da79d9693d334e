# Without OpenMP the pragmas are ignored and one thread does all the work.
add_library(moebit_openmp INTERFACE)
if(MOEBIT_OPENMP)
  find_package(OpenMP COMPONENTS C)
endif()
if(MOEBIT_OPENMP AND OpenMP_C_FOUND)
  target_link_libraries(moebit_openmp INTERFACE OpenMP::OpenMP_C)
else()
  target_compile_options(moebit_openmp INTERFACE $<$<COMPILE_LANGUAGE:C>:-Wno-unknown-pragmas>)
endif()

add_library(moebit_cpu OBJECT backend.c gemm.c isa.c layer.c pack.c parallel.c stages.c)
target_link_libraries(moebit_cpu PRIVATE moebit_options moebit_openmp)

# kernels/ is compiled once for each instruction set, and nothing else with that set's flags.
function(moebit_add_kernels isa)
  set(sources decode.c dequantize.c evaluate.c exact.c experts.c finalize.c general.c measure.c
              model.c norm.c nvfp4.c nvfp4_narrow.c nvfp4_wide.c packed.c packed_exact.c
              packed_limbs.c packed_model.c quantize.c table.c)
  list(TRANSFORM sources PREPEND kernels/)
  string(TOUPPER ${isa} name)
  add_library(moebit_cpu_${isa} OBJECT ${sources})
  target_link_libraries(moebit_cpu_${isa} PRIVATE moebit_options)
  target_compile_definitions(moebit_cpu_${isa} PRIVATE MOEBIT_KERNELS_${name})
  if(CMAKE_C_FLAGS MATCHES "-fsanitize")
    target_compile_definitions(moebit_cpu_${isa} PRIVATE MOEBIT_SANITIZED)
  endif()
  # Nothing reads the exception flags. Without this, a loop with a comparison is not vectorised.
  target_compile_options(moebit_cpu_${isa} PRIVATE -fno-trapping-math ${ARGN})
  target_sources(moebit_cpu INTERFACE $<TARGET_OBJECTS:moebit_cpu_${isa}>)
endfunction()

include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" MOEBIT_X86_KERNELS)
if(MOEBIT_X86_KERNELS)
  target_compile_definitions(moebit_cpu PRIVATE MOEBIT_X86_KERNELS)
  moebit_add_kernels(c -mprefer-vector-width=512)
  moebit_add_kernels(avx2 -mavx2 -mfma -mtune=haswell)
  moebit_add_kernels(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni -mfma
                     -mtune=icelake-server -mprefer-vector-width=512)
else()
  moebit_add_kernels(c)
endif()
