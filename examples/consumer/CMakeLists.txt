# A project of its own that uses moebit; see docs/how-to/install.md. Its sources are both C and C++.
cmake_minimum_required(VERSION 3.22)
set(LANGUAGE C CACHE STRING "C or CXX")
set(MOEBIT_SOURCE "" CACHE PATH "A copy of moebit to build, in place of an installed one")
project(consumer LANGUAGES ${LANGUAGE})

if(MOEBIT_SOURCE)
  add_subdirectory(${MOEBIT_SOURCE} moebit EXCLUDE_FROM_ALL)
else()
  find_package(moebit 1.1 REQUIRED COMPONENTS static) # the shared libraries need no component
endif()

set_source_files_properties(core.c tools.c PROPERTIES LANGUAGE ${LANGUAGE})
foreach(suffix "" _static)
  add_executable(core${suffix} core.c)
  target_link_libraries(core${suffix} PRIVATE moebit::moebit${suffix})
  if(TARGET moebit::moebit_tools)
    add_executable(tools${suffix} tools.c)
    target_link_libraries(tools${suffix} PRIVATE moebit::moebit_tools${suffix})
  endif()
endforeach()
