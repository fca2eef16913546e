# Kernel descriptions are in every build, so any machine can plan for a GPU.
nybble_library(cuda USES host SOURCES
  attention/catalogue.cpp
  attention/prompt_shape.cpp
  catalogue.cpp
  delta/catalogue.cpp
  latent/attention_catalogue.cpp
  latent/index_catalogue.cpp
  linear/catalogue.cpp
  mhc/catalogue.cpp
  moe/catalogue.cpp
  offload/catalogue.cpp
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
  delta/chunked.cu
  delta/recurrent.cu
  device.cu
  discovery.cu
  fp8/block_quantizer.cu
  fp8/product.cu
  latent/attention_warpgroups.cu
  latent/attention_warps.cu
  latent/select.cu
  latent/store.cu
  limits.cu
  linear/native.cpp
  linear/boxed.cu
  linear/bundle.cu
  linear/norm_strip.cu
  linear/pipelined.cpp
  linear/split.cu
  linear/spread.cu
  linear/strip.cu
  linear/tiled.cu
  linear/tiled_fp8.cpp
  mhc/cluster.cu
  mhc/post.cu
  mhc/sinkhorn.cu
  mhc/split.cu
  moe/combine.cu
  moe/direct.cu
  moe/grouped.cu
  moe/grouped_fp8.cpp
  moe/native.cpp
  moe/pipelined.cpp
  moe/routing.cu
  moe/spread.cu
  moe/streamed.cu
  native/product.cu
  offload/fetch.cu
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
  tensor_map.cu
  weights/pack.cu)

# So that two of these kernels share a multiprocessor. Launch bounds would also limit their threads.
set_source_files_properties(linear/spread.cu moe/spread.cu PROPERTIES COMPILE_OPTIONS -maxrregcount=56)

# Ada runs sm_80 code, which cannot hold FP8 products. plan/cuda_build.cpp assumes this.
if(architectures MATCHES "(^|,)8[067]|all-major|native" AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.4)
  set_source_files_properties(fp8/product.cu PROPERTIES
    COMPILE_OPTIONS "--generate-code=arch=compute_89,code=[compute_89,sm_89]")
endif()

set_source_files_properties(discovery.cu PROPERTIES
  COMPILE_DEFINITIONS "NYBBLE_FOUND_CUTLASS=$<TARGET_EXISTS:nybble_cutlass>")
if(NOT TARGET nybble_cutlass)
  return()
endif()

# CUTLASS is slow to compile, so each file is built only for the GPUs that match PATTERN. NAME is a target if any do.
function(nybble_cutlass_objects name pattern)
  set(targets ${CMAKE_CUDA_ARCHITECTURES})
  list(FILTER targets INCLUDE REGEX "${pattern}")
  if(targets)
    add_library(${name} OBJECT ${ARGN})
    set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${targets}")
    target_link_libraries(${name} PRIVATE nybble_host nybble_cutlass)
    target_sources(nybble_cuda PRIVATE $<TARGET_OBJECTS:${name}>)
  endif()
endfunction()

nybble_cutlass_objects(nybble_tcgen05 "^(90|1[01][0-9][af])" tcgen05/groups.cu tcgen05/rows.cu)
nybble_cutlass_objects(nybble_tcgen05_gemm "^1[01][0-9][af]" tcgen05/gemm.cu)
if(TARGET nybble_tcgen05)
  target_sources(nybble_cuda PRIVATE linear/tcgen05.cpp moe/tcgen05.cpp)
  set_source_files_properties(linear/catalogue.cpp moe/catalogue.cpp PROPERTIES COMPILE_DEFINITIONS NYBBLE_HAS_TCGEN05)
endif()
if(TARGET nybble_tcgen05_gemm)
  target_compile_definitions(nybble_tcgen05 PRIVATE NYBBLE_HAS_CUTLASS_GEMM)
  target_compile_options(nybble_tcgen05_gemm PRIVATE --threads=2)  # it starts last, and takes minutes for each GPU
endif()
