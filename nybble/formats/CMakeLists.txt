nybble_library(formats
  SOURCES convert.cpp fp8_weights.cpp kv_format.cpp latent_rows.cpp weight_format.cpp weight_matrix.cpp
  USES core)
# Nothing reads the floating-point exception flags, and keeping them would leave the encoders' loops scalar.
set_source_files_properties(convert.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
