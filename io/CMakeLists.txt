file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(moebit_io OBJECT ${sources})
target_link_libraries(moebit_io PRIVATE moebit_tools_options)
