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

add_library(moebit_cpu OBJECT backend.c)
target_link_libraries(moebit_cpu PRIVATE moebit_options moebit_openmp)
