# The examples are built and loaded without this build's flags.
find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT MOEBIT_TOOLS OR NOT Python3_FOUND OR NOT MOEBIT_PLAIN_BUILD)
  return()
endif()

# The Python blocks need PyTorch, and run with the package's tests.
add_test(NAME docs_manual COMMAND Python3::Interpreter -B -m pytest -q -rs -p no:cacheprovider
  -k "not test_python" ${CMAKE_CURRENT_SOURCE_DIR}/test_manual.py)
set_tests_properties(docs_manual PROPERTIES TIMEOUT 900
  SKIP_REGULAR_EXPRESSION "No module named '?pytest"
  ENVIRONMENT "MOEBIT_BUILD_DIR=${PROJECT_BINARY_DIR};CC=${CMAKE_C_COMPILER};OMP_NUM_THREADS=1")
