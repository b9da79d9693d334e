add_library(test_support STATIC calls.c codes.c harness.c layer.c samples.c tensors.c)
target_include_directories(test_support SYSTEM PUBLIC ${CMOCKA_INCLUDE_DIR})
target_link_libraries(test_support PUBLIC moebit_static moebit_options ${CMOCKA_LIBRARY} m)
