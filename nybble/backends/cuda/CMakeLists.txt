# Kernel descriptions are in every build, so any machine can plan for a GPU.
nybble_library(cuda USES host SOURCES
  attention/catalogue.cpp
  catalogue.cpp
  delta/catalogue.cpp
  latent/attention_catalogue.cpp
  latent/index_catalogue.cpp
  linear/catalogue.cpp
  mhc/catalogue.cpp
  moe/catalogue.cpp
  product/cost.cpp
  product/gates.cpp
  quantize/catalogue.cpp
  rowwise/catalogue.cpp
  sampling/catalogue.cpp
  weights/layout.cpp)

if(NOT NYBBLE_HAS_CUDA)
  target_sources(nybble_cuda PRIVATE no_device.cpp)
  return()
endif()

target_compile_definitions(nybble_cuda PRIVATE NYBBLE_HAS_CUDA)
string(REPLACE ";" "," architectures "${CMAKE_CUDA_ARCHITECTURES}")
set_source_files_properties(catalogue.cpp PROPERTIES
  COMPILE_DEFINITIONS "NYBBLE_CUDA_BUILD=\"CUDA ${CMAKE_CUDA_COMPILER_VERSION}, for ${architectures}\"")
target_sources(nybble_cuda PRIVATE
  attention/decode.cu
  attention/drafts.cu
  attention/prefill.cu
  attention/splits.cu
  attention/warpgroups.cu
  attention/wide_warpgroups.cu
  delta/chunked.cu
  delta/recurrent.cu
  device.cu
  discovery.cu
  latent/attention_warpgroups.cu
  latent/attention_warps.cu
  latent/select.cu
  latent/store.cu
  limits.cu
  linear/native.cpp
  linear/norm_strip.cu
  linear/pipelined.cpp
  linear/split.cu
  linear/strip.cu
  linear/tiled.cu
  mhc/cluster.cu
  mhc/post.cu
  mhc/sinkhorn.cu
  mhc/split.cu
  moe/combine.cu
  moe/direct.cu
  moe/grouped.cu
  moe/native.cpp
  moe/pipelined.cpp
  moe/routing.cu
  native/product.cu
  pipeline/fp8_quantizer.cu
  pipeline/instances/bf16.cu
  pipeline/instances/fp16.cu
  pipeline/instances/fp8_weights.cu
  pipeline/instances/lookup_words.cu
  pipeline/instances/wide.cu
  pipeline/launchers.cu
  quantize/dequantize.cu
  quantize/quantize.cu
  quantize/silu_and_mul.cu
  rowwise/add_norm.cu
  rowwise/embedding.cu
  rowwise/join.cu
  rowwise/rope.cu
  sampling/adjust.cu
  sampling/drafting.cu
  sampling/logprobs.cu
  sampling/sample.cu
  weights/pack.cu)
