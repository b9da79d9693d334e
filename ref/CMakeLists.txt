add_library(moebit_ref OBJECT backend.c elementwise.c gemm.c memory.c norm.c permute.c route.c)
target_link_libraries(moebit_ref PRIVATE moebit_options)
