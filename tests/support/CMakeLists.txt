add_library(test_support STATIC calls.c codes.c device.c harness.c layer.c samples.c tensors.c)
target_include_directories(test_support SYSTEM PUBLIC ${CMOCKA_INCLUDE_DIR})
target_link_libraries(test_support PUBLIC moebit_static moebit_options ${CMOCKA_LIBRARY} m)

add_library(test_allocations OBJECT allocations.c)
target_compile_definitions(test_allocations PRIVATE _GNU_SOURCE)
target_link_libraries(test_allocations PUBLIC test_support)
foreach(name malloc calloc aligned_alloc realloc free strdup asprintf mmap64 munmap fopen64
             open_memstream opendir scandir64)
  target_link_options(test_allocations INTERFACE LINKER:--wrap=${name})
endforeach()

# Few machines have the locale, but many have its source (Debian: locales).
set(test_locales ${CMAKE_CURRENT_BINARY_DIR} PARENT_SCOPE)
set(locale ${CMAKE_CURRENT_BINARY_DIR}/tr_TR.ISO-8859-9)
if(NOT EXISTS ${locale}/LC_NUMERIC)
  execute_process(COMMAND localedef -i tr_TR -f ISO-8859-9 ${locale} OUTPUT_QUIET ERROR_QUIET)
endif()
