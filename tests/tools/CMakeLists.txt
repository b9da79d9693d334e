if(NOT MOEBIT_TOOLS)
  return()
endif()

add_library(test_cases STATIC cases.c)
target_link_libraries(test_cases PUBLIC moebit_tools_static test_support moebit_tools_options)
target_compile_definitions(test_cases PRIVATE MOEBIT_TEST_DIR="${PROJECT_SOURCE_DIR}/tests")

foreach(name case check file generate host_state layer selftest)
  moebit_add_test(tools_${name} SOURCES test_${name}.c LIBRARIES test_cases)
endforeach()
find_package(Threads REQUIRED)
if(MOEBIT_OPENMP)
  find_package(OpenMP COMPONENTS C)
endif()
target_link_libraries(test_tools_host_state PRIVATE
  Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_C>)
set_tests_properties(tools_host_state PROPERTIES
  ENVIRONMENT "LOCPATH=${test_locales};OMP_WAIT_POLICY=passive")

moebit_add_test(tools_command SOURCES test_command.c LIBRARIES test_cases
  ARGS $<TARGET_FILE:moebit_cli>)
add_dependencies(test_tools_command moebit_cli)

# Other people's recordings keep their own licences, and so lie outside the tree.
set(MOEBIT_OUTSIDE_CASES ${PROJECT_SOURCE_DIR}/../shared/outside CACHE PATH
  "A folder of further cases, checked if it exists")

# A backend that cannot be opened is a skip. One that opens and refuses a case is a failure.
function(add_backend_test name backend)
  add_test(NAME ${name}_${backend} COMMAND moebit_cli ${ARGN} --backend ${backend})
  # Threads that spin between thousands of tiny calls would starve the tests that run beside them.
  set_tests_properties(${name}_${backend} PROPERTIES TIMEOUT 900 ENVIRONMENT OMP_WAIT_POLICY=passive)
  if(backend STREQUAL cuda)
    set_tests_properties(${name}_cuda PROPERTIES SKIP_REGULAR_EXPRESSION "^moebit: context: ")
  endif()
endfunction()

foreach(backend ref cpu cuda)
  add_backend_test(vectors ${backend} check ${PROJECT_SOURCE_DIR}/tests/vectors)
  if(EXISTS ${MOEBIT_OUTSIDE_CASES})
    add_backend_test(outside ${backend} check ${MOEBIT_OUTSIDE_CASES})
  endif()
endforeach()
add_backend_test(selftest cpu selftest)
add_backend_test(selftest cuda selftest)
