# Lets `ctest -T memcheck` run tests under Valgrind. It logs errors and leaks, and nothing else.
find_program(MOEBIT_VALGRIND valgrind)
if(MOEBIT_VALGRIND)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/DartConfiguration.tcl CONTENT [[
SourceDirectory: ${PROJECT_SOURCE_DIR}
BuildDirectory: ${PROJECT_BINARY_DIR}
MemoryCheckCommand: ${MOEBIT_VALGRIND}
MemoryCheckCommandOptions: --quiet --leak-check=full --show-leak-kinds=definite,indirect
]])
endif()
