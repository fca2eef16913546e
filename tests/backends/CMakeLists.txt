if(NOT TARGET nybble_test_support)
  add_subdirectory(../support ${PROJECT_BINARY_DIR}/tests/support)
endif()
nybble_test(backends
  SOURCES add_norm_test.cpp attention_test.cpp code_word_test.cpp cpu_test.cpp delta_rule_test.cpp device_test.cpp
          drafting_test.cpp embedding_test.cpp fetch_experts_test.cpp
          join_test.cpp float16_test.cpp fp8_test.cpp fp8_weights_test.cpp host_matrix_test.cpp linear_test.cpp mhc_test.cpp
          latent_attention_test.cpp moe_routing_test.cpp moe_test.cpp native_fp4_test.cpp normed_linear_test.cpp
          product_runs.cpp quantize_test.cpp real_shape_test.cpp
          rope_attention_test.cpp rope_test.cpp sample_test.cpp scales_test.cpp latent_store_test.cpp select_entries_test.cpp
  USES test_support)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(test_backends PRIVATE avx512_test.cpp)
endif()
if(TARGET nybble_cutlass)
  nybble_test(cutlass SOURCES cutlass_test.cu USES backends cutlass)
  set_target_properties(test_cutlass PROPERTIES CUDA_ARCHITECTURES 80-virtual)  # it has no kernels
endif()
