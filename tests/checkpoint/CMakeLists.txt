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
