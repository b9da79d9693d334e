add_library(moebit_cpu OBJECT backend.c)
target_link_libraries(moebit_cpu PRIVATE moebit_options)
