if(NOT MOEBIT_TOOLS)
  return()
endif()

moebit_add_test(cli_command SOURCES test_command.c LIBRARIES test_cases
  ARGS $<TARGET_FILE:moebit_cli>)
add_dependencies(test_cli_command moebit_cli)

# Other people's recordings keep their own licences, and so lie outside the tree.
set(MOEBIT_OUTSIDE_CASES "$ENV{MOEBIT_OUTSIDE_CASES}" CACHE PATH "A folder of further cases to check")

function(add_backend_test name backend)
  if(backend STREQUAL cuda)
    moebit_add_gpu_command_test(${name}_cuda ${ARGN} --backend cuda)
  else()
    add_test(NAME ${name}_${backend} COMMAND moebit_cli ${ARGN} --backend ${backend})
  endif()
  # Threads that spin between thousands of tiny calls would starve the tests that run beside them.
  set_tests_properties(${name}_${backend} PROPERTIES TIMEOUT 900 ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

# Checkpoints there are no cases; the Python tests read them.
file(GLOB outside_cases "${MOEBIT_OUTSIDE_CASES}/*")
list(FILTER outside_cases EXCLUDE REGEX "/checkpoints$|[.]md$")

foreach(backend ref cpu cuda)
  add_backend_test(vectors ${backend} check ${PROJECT_SOURCE_DIR}/tests/vectors)
  if(MOEBIT_OUTSIDE_CASES)
    add_backend_test(outside ${backend} check ${outside_cases})
  endif()
endforeach()
add_backend_test(selftest cpu selftest)
add_backend_test(selftest cuda selftest)
