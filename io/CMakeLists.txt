file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(moebit_io OBJECT ${sources})
target_link_libraries(moebit_io PRIVATE moebit_tools_options)

# The families of checkpoints are compiled in: the file's bytes, and the names of its rows.
set(families ${CMAKE_CURRENT_SOURCE_DIR}/checkpoint/families.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${families})
file(READ ${families} family_bytes HEX)
string(REGEX REPLACE "(..)" "0x\\1," family_bytes "${family_bytes}")
file(READ ${families} family_names)
string(REGEX MATCHALL "\n  \"[^\"]+\"" family_names "${family_names}")
string(REGEX REPLACE "\n" "" family_names "${family_names}")
string(REPLACE ";" "," family_names "${family_names}")
file(CONFIGURE OUTPUT families.h CONTENT [[
static const char family_text[] = {@family_bytes@};
static const char *const family_names[] = {@family_names@};
]] @ONLY)
target_include_directories(moebit_io PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
