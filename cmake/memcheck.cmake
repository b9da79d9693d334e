# Lets `ctest -T memcheck` run tests under Valgrind. An error or a leak fails the test.
find_program(MOEBIT_VALGRIND valgrind)
if(MOEBIT_VALGRIND)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/DartConfiguration.tcl CONTENT [[
SourceDirectory: ${PROJECT_SOURCE_DIR}
BuildDirectory: ${PROJECT_BINARY_DIR}
MemoryCheckCommand: ${MOEBIT_VALGRIND}
MemoryCheckCommandOptions: --quiet --error-exitcode=99 --leak-check=full --show-leak-kinds=definite,indirect --errors-for-leak-kinds=definite,indirect
]])
endif()
