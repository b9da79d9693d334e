if(NOT MOEBIT_TOOLS)
  return()
endif()

foreach(name kinds shrink strict)
  moebit_add_test(inputs_${name} SOURCES test_${name}.c LIBRARIES test_cases)
endforeach()
add_test(NAME inputs_commands
  COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/commands.sh $<TARGET_FILE:moebit_cli>)
