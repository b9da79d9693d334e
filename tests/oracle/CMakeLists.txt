add_library(test_oracle STATIC
  activation.c dot.c finalize.c function.c known.c moe.c norm.c quantize.c route.c scales.c)
target_include_directories(test_oracle SYSTEM PUBLIC ${MPFR_INCLUDE_DIR} ${GMP_INCLUDE_DIR})
target_link_libraries(test_oracle PUBLIC test_support ${MPFR_LIBRARY} ${GMP_LIBRARY})
