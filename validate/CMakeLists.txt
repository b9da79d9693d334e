add_library(moebit_validate OBJECT
  shapes.c
  text.c)
target_link_libraries(moebit_validate PRIVATE moebit_tools_options)
