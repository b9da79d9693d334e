if(NOT MOEBIT_TOOLS)
  return()
endif()

add_library(test_cases STATIC cases.c)
target_link_libraries(test_cases PUBLIC moebit_tools_static test_support moebit_tools_options)
target_compile_definitions(test_cases PRIVATE MOEBIT_TEST_DIR="${PROJECT_SOURCE_DIR}/tests")

foreach(name case check file host_state inputs layer selftest)
  moebit_add_test(case_${name} SOURCES test_${name}.c LIBRARIES test_cases)
endforeach()
find_package(Threads REQUIRED)
if(MOEBIT_OPENMP)
  find_package(OpenMP COMPONENTS C)
endif()
target_link_libraries(test_case_host_state PRIVATE
  Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_C>)
set_tests_properties(case_host_state PROPERTIES
  ENVIRONMENT "LOCPATH=${test_locales};OMP_WAIT_POLICY=passive")
