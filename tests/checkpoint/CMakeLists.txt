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
target_link_libraries(test_checkpoint_memory PRIVATE test_allocations)
set_tests_properties(checkpoint_host_state PROPERTIES ENVIRONMENT LOCPATH=${test_locales})
