nybble_library(formats
  SOURCES convert.cpp fp8_weights.cpp kv_format.cpp latent_rows.cpp weight_format.cpp weight_matrix.cpp
  USES core)
