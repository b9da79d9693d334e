cmake_minimum_required(VERSION 3.22)
project(moebit VERSION 1.1.0 LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

option(MOEBIT_CUDA "Build the CUDA backend if the Toolkit is found" ON)
option(MOEBIT_OPENMP "Use OpenMP if it is found" ON)
option(MOEBIT_TOOLS "Build the file readers, the validator and the command (needs Jansson)" ON)
option(MOEBIT_TESTS "Build the tests if cmocka and MPFR are found" ${PROJECT_IS_TOP_LEVEL})
option(MOEBIT_WERROR "Treat warnings as errors" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# What every target is compiled with. Contraction would fuse a multiply and an add and move bits.
add_library(moebit_options INTERFACE)
target_include_directories(moebit_options INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_options(moebit_options INTERFACE
  "$<$<COMPILE_LANGUAGE:C>:-ffp-contract=off;-fno-fast-math;-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Wstrict-prototypes;-Wmissing-prototypes>"
  "$<$<AND:$<COMPILE_LANGUAGE:C>,$<BOOL:${MOEBIT_WERROR}>>:-Werror>")

if(MOEBIT_CUDA AND NOT MOEBIT_SKIP_CUDA_ONCE)
  include(cuda/toolkit.cmake)
endif()
unset(MOEBIT_SKIP_CUDA_ONCE CACHE) # `make demo` sets it, and the next configuration must not see it

# Each part of the core is an object library, so that it is compiled once for both libraries.
set(core_parts common ref cpu comm)
if(MOEBIT_HAVE_CUDA)
  list(APPEND core_parts cuda)
endif()
add_library(moebit SHARED)
add_library(moebit_static STATIC)
foreach(part IN LISTS core_parts)
  add_subdirectory(${part})
  foreach(library moebit moebit_static)
    target_link_libraries(${library} PRIVATE moebit_${part})
  endforeach()
endforeach()
foreach(library moebit moebit_static)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME moebit LINKER_LANGUAGE C)
  add_library(moebit::${library} ALIAS ${library})
endforeach()
set_target_properties(moebit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

if(MOEBIT_TOOLS)
  include(cli/tools.cmake)
endif()

include(cmake/install.cmake)

if(MOEBIT_TESTS)
  enable_testing()
  include(cmake/memcheck.cmake)
  add_subdirectory(tests)
endif()

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(examples)
endif()
