if(NOT MOEBIT_TOOLS)
  return()
endif()

moebit_add_test(search_shrink SOURCES test_shrink.c LIBRARIES test_cases)
add_test(NAME search_commands
  COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/commands.sh $<TARGET_FILE:moebit_cli>)
