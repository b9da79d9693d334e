find_path(CMOCKA_INCLUDE_DIR cmocka.h)
find_library(CMOCKA_LIBRARY cmocka)
find_path(MPFR_INCLUDE_DIR mpfr.h)
find_library(MPFR_LIBRARY mpfr)
find_path(GMP_INCLUDE_DIR gmp.h)
find_library(GMP_LIBRARY gmp)
if(NOT (CMOCKA_INCLUDE_DIR AND CMOCKA_LIBRARY AND MPFR_INCLUDE_DIR AND MPFR_LIBRARY
        AND GMP_INCLUDE_DIR AND GMP_LIBRARY))
  message(STATUS "moebit: no tests, since cmocka or MPFR is missing (libcmocka-dev, libmpfr-dev)")
  return()
endif()

# Whether the host can run this build's programs as they are, and link its libraries.
if(NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_C_FLAGS MATCHES "-fsanitize|coverage")
  set(MOEBIT_PLAIN_BUILD ON)
endif()

# The tests' time goes to the library and to MPFR, so optimising them further only slows the build.
add_compile_options($<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:C>>:-O1>)

# moebit_add_test(NAME SOURCES file... [LIBRARIES target...] [ARGS argument...])
#
# Builds the cmocka program test_NAME against the static core and registers it as NAME. It runs in
# its build folder, with MOEBIT_TEST_DIR defined as the path of tests/. Exit status 77 is a skip.
function(moebit_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES;ARGS")
  add_executable(test_${name} ${test_SOURCES})
  target_include_directories(test_${name} SYSTEM PRIVATE ${CMOCKA_INCLUDE_DIR})
  target_compile_definitions(test_${name} PRIVATE MOEBIT_TEST_DIR="${PROJECT_SOURCE_DIR}/tests")
  target_link_libraries(test_${name} PRIVATE
    ${test_LIBRARIES} moebit_static moebit_options ${CMOCKA_LIBRARY} m)
  add_test(NAME ${name} COMMAND test_${name} ${test_ARGS})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
endfunction()

# moebit_add_gpu_command_test(NAME argument...) runs the command, and skips only for lack of a GPU.
function(moebit_add_gpu_command_test name)
  add_test(NAME ${name} COMMAND sh ${PROJECT_SOURCE_DIR}/tests/support/skip.sh
    ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:moebit_cli> ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

foreach(part
    support oracle core checkpoint cpu case cli comm cuda probe package generate search judge
    failures limits frozen old_x86)
  add_subdirectory(${part})
endforeach()
if(MOEBIT_TOOLS)
  add_subdirectory(../fuzz ${PROJECT_BINARY_DIR}/fuzz)
endif()

# Short runs of the longest tests, for the builds that are several times slower.
if(MOEBIT_TOOLS AND NOT MOEBIT_PLAIN_BUILD)
  add_test(NAME brief_selftest COMMAND moebit_cli selftest --backend cpu --rounds 15)
  add_test(NAME brief_judge_mutations COMMAND test_judge_mutations 500 26 0) # each fault once
endif()
