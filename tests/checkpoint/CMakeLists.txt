if(NOT MOEBIT_TOOLS)
  return()
endif()

foreach(name import refusals memory host_state)
  moebit_add_test(checkpoint_${name} SOURCES test_${name}.c tiny_model.c
    LIBRARIES test_cases test_oracle)
  target_compile_definitions(test_checkpoint_${name} PRIVATE
    MOEBIT_COMMAND="$<TARGET_FILE:moebit_cli>")
  add_dependencies(test_checkpoint_${name} moebit_cli)
endforeach()
foreach(allocator malloc calloc realloc aligned_alloc free)
  target_link_options(test_checkpoint_memory PRIVATE LINKER:--wrap=${allocator})
endforeach()

# Few machines have the locale, but many have its source (Debian: locales).
set(locale tr_TR.ISO-8859-9)
if(NOT EXISTS ${CMAKE_CURRENT_BINARY_DIR}/${locale}/LC_NUMERIC)
  execute_process(COMMAND localedef -i tr_TR -f ISO-8859-9 ${CMAKE_CURRENT_BINARY_DIR}/${locale}
    OUTPUT_QUIET ERROR_QUIET)
endif()
set_tests_properties(checkpoint_host_state PROPERTIES
  ENVIRONMENT LOCPATH=${CMAKE_CURRENT_BINARY_DIR})

# These run the command from pytest. Each is a skip without the packages that it imports.
find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(Python3_FOUND AND NOT CMAKE_CROSSCOMPILING)
  string(REGEX MATCH "sanitize" sanitized "${CMAKE_C_FLAGS}")
  foreach(name forms limits lint prepared real_tools variations)
    add_test(NAME checkpoint_${name} COMMAND Python3::Interpreter -B -m pytest -q -rs
      -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
    set_tests_properties(checkpoint_${name} PROPERTIES LABELS python TIMEOUT 900 SKIP_RETURN_CODE 5
      SKIP_REGULAR_EXPRESSION "No module named '?(pytest|numpy|ml_dtypes)"
      ENVIRONMENT "MOEBIT_COMMAND=$<TARGET_FILE:moebit_cli>;MOEBIT_SANITIZED=${sanitized};OMP_NUM_THREADS=1")
  endforeach()
endif()
