set(sources convert_test.cpp fp4_block_test.cpp kv_format_test.cpp latent_rows_test.cpp minifloat_test.cpp
            weight_matrix_test.cpp)
if(NYBBLE_HAS_CUDA)
  list(APPEND sources device_test.cu)
  # Fused sums would round differently from the host's, and could then choose the other of two equal scales.
  set_source_files_properties(device_test.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
endif()
nybble_test(formats SOURCES ${sources} USES formats)
