add_library(moebit_io OBJECT
  error.c
  file.c
  json.c
  output.c
  safetensors_read.c
  safetensors_write.c
  stored_type.c)
target_link_libraries(moebit_io PRIVATE moebit_tools_options)
