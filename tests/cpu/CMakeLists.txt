add_library(test_variants STATIC variants.c)
target_link_libraries(test_variants PUBLIC test_support)
target_compile_definitions(test_variants PRIVATE _DEFAULT_SOURCE)

foreach(name context gemm layer nvfp4 packed stages)
  moebit_add_test(cpu_${name} SOURCES test_${name}.c LIBRARIES test_variants moebit_openmp)
endforeach()

if(MOEBIT_TOOLS)
  moebit_add_test(cpu_bench SOURCES test_bench.c LIBRARIES test_support moebit_bench)
endif()
