add_library(moebit_io OBJECT
  checkpoint.c
  checkpoint_import.c
  checkpoint_layer.c
  checkpoint_model.c
  checkpoint_names.c
  checkpoint_weights.c
  error.c
  file.c
  json.c
  output.c
  safetensors_read.c
  safetensors_write.c
  stored_type.c)
target_link_libraries(moebit_io PRIVATE moebit_tools_options)
