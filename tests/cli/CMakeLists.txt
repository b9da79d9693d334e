if(NOT MOEBIT_TOOLS)
  return()
endif()

moebit_add_test(cli_command SOURCES test_command.c LIBRARIES test_cases
  ARGS $<TARGET_FILE:moebit_cli>)
add_dependencies(test_cli_command moebit_cli)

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
