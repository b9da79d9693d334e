if(MOEBIT_TOOLS)
  foreach(name import refusals)
    moebit_add_test(checkpoint_${name} SOURCES test_${name}.c tiny_model.c
      LIBRARIES test_cases test_oracle)
    target_compile_definitions(test_checkpoint_${name} PRIVATE
      MOEBIT_COMMAND="$<TARGET_FILE:moebit_cli>")
    add_dependencies(test_checkpoint_${name} moebit_cli)
  endforeach()
endif()
