# These build programs of their own with the host's tools, and without this build's flags.
find_package(PkgConfig QUIET)
find_program(MOEBIT_TEST_CXX NAMES c++ g++ clang++)
if(CMAKE_C_COMPILER_ID STREQUAL Clang) # whose OpenMP runtime g++ would not link
  find_program(MOEBIT_TEST_CLANGXX clang++)
  set(MOEBIT_TEST_CXX ${MOEBIT_TEST_CLANGXX})
endif()
if(NOT MOEBIT_PLAIN_BUILD OR NOT MOEBIT_TOOLS OR NOT MOEBIT_TEST_CXX)
  return()
endif()

function(add_package_test name)
  add_test(NAME package_${name} COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/${name}.sh ${ARGN})
  set_property(TEST package_${name} PROPERTY ENVIRONMENT
    CC=${CMAKE_C_COMPILER} CXX=${MOEBIT_TEST_CXX} CMAKE=${CMAKE_COMMAND}
    CMAKE_GENERATOR=${CMAKE_GENERATOR} PKG_CONFIG=${PKG_CONFIG_EXECUTABLE})
  set_tests_properties(package_${name} PROPERTIES TIMEOUT 900)
endfunction()

add_package_test(subdirectory ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}
  -DMOEBIT_CUDA=${MOEBIT_CUDA} -DMOEBIT_OPENMP=${MOEBIT_OPENMP})
if(MOEBIT_INSTALL AND PKG_CONFIG_FOUND)
  add_package_test(installed ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${CMAKE_INSTALL_LIBDIR})
endif()
