file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(moebit_validate OBJECT ${sources})
target_link_libraries(moebit_validate PRIVATE moebit_tools_options)
