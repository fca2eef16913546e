# A project of its own, because libFuzzer needs clang and every source instrumented. `run` drives it.
cmake_minimum_required(VERSION 3.25)
project(nybble_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
cmake_path(SET ROOT NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
include(${ROOT}/cmake/json.cmake)
find_program(NYBBLE_CCACHE ccache)
if(NYBBLE_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${NYBBLE_CCACHE})
endif()

set(SANITIZERS -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_compile_options(-O1 -gline-tables-only -ffunction-sections -D_GLIBCXX_ASSERTIONS ${SANITIZERS})
# The readers never pack or convert a matrix, so dropping unused functions spares building the back ends.
# Without start-stop-gc, the coverage tables would keep every function alive.
add_link_options(-Wl,--gc-sections,-z,start-stop-gc ${SANITIZERS})

file(GLOB SOURCES CONFIGURE_DEPENDS
     ${ROOT}/nybble/checkpoint/*.cpp ${ROOT}/nybble/models/*.cpp ${ROOT}/nybble/models/families/*.cpp
     ${ROOT}/nybble/models/blocks/*.cpp ${ROOT}/nybble/models/drafters/*.cpp ${ROOT}/nybble/models/outline/*.cpp
     ${ROOT}/nybble/core/byte_size.cpp ${ROOT}/nybble/ops/latent.cpp
     ${ROOT}/nybble/formats/*weight*.cpp ${ROOT}/nybble/formats/kv_format.cpp ${ROOT}/nybble/ops/attention.cpp
     ${ROOT}/nybble/layers/weight_stack.cpp ${ROOT}/nybble/program/fusion.cpp ${ROOT}/nybble/program/products.cpp
     ${ROOT}/nybble/program/program.cpp)
add_library(readers STATIC ${SOURCES})
target_include_directories(readers PUBLIC ${ROOT})
target_link_libraries(readers PRIVATE nlohmann_json::nlohmann_json)

foreach(target model safetensors)
  add_executable(${target}_fuzzer ${target}_fuzzer.cpp)
  target_link_libraries(${target}_fuzzer PRIVATE readers)
endforeach()
