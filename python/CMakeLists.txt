# What scikit-build-core builds: the libraries, their headers and the command, inside the package.
cmake_minimum_required(VERSION 3.22)
project(moebit_python LANGUAGES C)

add_subdirectory(.. moebit)

# A wheel has no links, so each library is a file with the name that the loader asks for.
get_target_property(soversion moebit SOVERSION)
set_target_properties(moebit moebit_tools PROPERTIES VERSION ${soversion} INSTALL_RPATH "$ORIGIN")
set_target_properties(moebit_cli PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS moebit moebit_tools moebit_cli
  LIBRARY DESTINATION moebit/lib COMPONENT python NAMELINK_SKIP
  RUNTIME DESTINATION moebit/bin COMPONENT python)
install(DIRECTORY ../include DESTINATION moebit COMPONENT python)

# Carry what they link (Jansson, OpenMP's runtime) and its licence, but for what every Linux has.
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES
    LIBRARIES $<TARGET_FILE:moebit> $<TARGET_FILE:moebit_tools>
    EXECUTABLES $<TARGET_FILE:moebit_cli>
    RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|gcc_s|stdc[+][+]|moebit)[.]")
  foreach(library IN LISTS libraries)
    cmake_path(GET library FILENAME name)
    set(copy "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/moebit/lib/${name}")
    file(COPY_FILE "${library}" "${copy}")
    execute_process(COMMAND dpkg-query --search "*/${name}" OUTPUT_VARIABLE owners ERROR_QUIET)
    string(REGEX MATCH "^[^:]+" package "${owners}")
    if(EXISTS "/usr/share/doc/${package}/copyright")
      file(COPY_FILE "/usr/share/doc/${package}/copyright" "${copy}.LICENSE")
    else()
      message(WARNING "The wheel carries ${name}; add its licence before you pass the wheel on")
    endif()
  endforeach()
]] COMPONENT python)
