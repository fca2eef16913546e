if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  nybble_library(cpu SOURCES no_device.cpp weights.cpp USES host)
  return()
endif()

# Only these files may hold AVX2 or AVX-512 code, so that the library loads on any x86-64 processor.
set(avx2_sources avx2/attention.cpp avx2/cached_rows.cpp avx2/codes.cpp avx2/delta_rule.cpp
                 avx2/float_products.cpp avx2/fp4_products.cpp avx2/limits.cpp avx2/rows.cpp)
set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
set(avx512_sources avx512/fp4_products.cpp avx512/limits.cpp)
# GCC 12 warns about the undefined vectors in its own AVX-512 headers.
set_source_files_properties(${avx512_sources} PROPERTIES COMPILE_OPTIONS
  "-mavx512bw;-mavx512vnni;-mfma;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")

nybble_library(cpu
  SOURCES add_norm.cpp attention.cpp backend.cpp delta_rule.cpp embedding.cpp join.cpp latent_attention.cpp latent_store.cpp
          linear.cpp mhc.cpp moe.cpp panels.cpp quantize.cpp rope.cpp sample.cpp select_entries.cpp weights.cpp
          ${avx2_sources} ${avx512_sources}
  USES host)
