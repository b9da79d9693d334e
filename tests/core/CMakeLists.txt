foreach(name
    balance block dequantize dot errors finalize function invariance layout memory moe norm quantize route
    scales shards stages weights)
  moebit_add_test(core_${name} SOURCES test_${name}.c LIBRARIES test_oracle)
endforeach()

target_link_libraries(test_core_memory PRIVATE test_allocations)

# The test changes the floating-point state of the threads that the library will use.
if(MOEBIT_OPENMP)
  find_package(OpenMP COMPONENTS C)
  target_link_libraries(test_core_invariance PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_C>)
endif()

find_package(ZLIB)
if(ZLIB_FOUND AND MOEBIT_TOOLS)
  moebit_add_test(core_approx SOURCES test_approx.c
    LIBRARIES test_support moebit_tools_static ZLIB::ZLIB)
else()
  message(STATUS "moebit: no test of the approximate instructions, which needs zlib and Jansson")
endif()

# Each public header compiles alone. The C++ program also links, against the shared library.
file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
  ${PROJECT_SOURCE_DIR}/include/moebit/*.h)
set(suffixes c)
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  list(APPEND suffixes cpp)
endif()
foreach(suffix IN LISTS suffixes)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/headers)
  set(sources ${folder}/main.${suffix})
  file(CONFIGURE OUTPUT ${sources} CONTENT
    "#include <moebit/moebit.h>\nint main(void) { return *moebit_version() == 0; }\n")
  foreach(header IN LISTS headers)
    file(CONFIGURE OUTPUT ${folder}/${header}.${suffix} CONTENT
      "#include <${header}>\n#include <${header}>\n")
    list(APPEND sources ${folder}/${header}.${suffix})
  endforeach()
  add_executable(test_headers_${suffix} ${sources})
  target_compile_options(test_headers_${suffix} PRIVATE -Wall -Wextra -Wpedantic -Werror)
  target_link_libraries(test_headers_${suffix} PRIVATE moebit)
  set_target_properties(test_headers_${suffix} PROPERTIES CXX_STANDARD 11 CXX_EXTENSIONS OFF)
  add_test(NAME headers_${suffix} COMMAND test_headers_${suffix})
endforeach()
