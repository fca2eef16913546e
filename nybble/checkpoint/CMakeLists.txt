include(${PROJECT_SOURCE_DIR}/cmake/json.cmake)

nybble_library(checkpoint
  SOURCES config_files.cpp json.cpp kv_scales.cpp mapped_file.cpp module_rules.cpp name_regex.cpp
          quantization_scheme.cpp safetensors.cpp stored_weights.cpp tensor_store.cpp text.cpp
  USES formats)
target_link_libraries(nybble_checkpoint PRIVATE nlohmann_json::nlohmann_json)
