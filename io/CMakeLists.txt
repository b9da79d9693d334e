add_library(moebit_io OBJECT
  checkpoint/folder.c
  checkpoint/form.c
  checkpoint/groups.c
  checkpoint/layer.c
  checkpoint/linear.c
  checkpoint/model.c
  checkpoint/module.c
  checkpoint/names.c
  checkpoint/scheme.c
  checkpoint/selection.c
  conventions.c
  error.c
  file.c
  json.c
  json_file.c
  output.c
  safetensors_read.c
  safetensors_write.c
  stored_type.c)
target_link_libraries(moebit_io PRIVATE moebit_tools_options)
