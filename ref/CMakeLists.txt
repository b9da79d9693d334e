file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(moebit_ref OBJECT ${sources})
target_link_libraries(moebit_ref PRIVATE moebit_options)
