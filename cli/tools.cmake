# The library moebit_tools (io/ and validate/) and the command.
find_path(JANSSON_INCLUDE_DIR jansson.h)
find_library(JANSSON_LIBRARY jansson)
# With the archive, the command runs on machines that lack Jansson.
find_library(JANSSON_ARCHIVE NAMES ${CMAKE_STATIC_LIBRARY_PREFIX}jansson${CMAKE_STATIC_LIBRARY_SUFFIX} jansson)
if(NOT JANSSON_INCLUDE_DIR OR NOT JANSSON_LIBRARY)
  message(FATAL_ERROR "Jansson was not found. Install it (Debian, Ubuntu: libjansson-dev), "
                      "or build the core alone with -DMOEBIT_TOOLS=OFF.")
endif()

add_library(moebit_tools_options INTERFACE)
target_link_libraries(moebit_tools_options INTERFACE moebit_options)
target_include_directories(moebit_tools_options SYSTEM INTERFACE ${JANSSON_INCLUDE_DIR})
target_compile_definitions(moebit_tools_options INTERFACE _GNU_SOURCE _FILE_OFFSET_BITS=64)

add_subdirectory(io)
add_subdirectory(validate)
add_library(moebit_tools SHARED)
add_library(moebit_tools_static STATIC)
target_link_libraries(moebit_tools PUBLIC moebit PRIVATE ${JANSSON_LIBRARY})
target_link_libraries(moebit_tools_static PUBLIC moebit_static PRIVATE ${JANSSON_ARCHIVE})
foreach(library moebit_tools moebit_tools_static)
  target_link_libraries(${library} PRIVATE moebit_io moebit_validate m)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME moebit_tools LINKER_LANGUAGE C)
  add_library(moebit::${library} ALIAS ${library})
endforeach()
set_target_properties(moebit_tools PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

add_subdirectory(bench)
add_subdirectory(cli)
