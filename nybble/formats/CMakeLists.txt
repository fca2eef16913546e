nybble_library(formats
  SOURCES convert.cpp fp8_weights.cpp kv_format.cpp weight_format.cpp weight_matrix.cpp
  USES core)
