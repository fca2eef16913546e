# Sets NYBBLE_HAS_CUDA, and enables the language if it is true.
set(NYBBLE_HAS_CUDA OFF)
if(NYBBLE_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(NYBBLE_HAS_CUDA ON)
  endif()
elseif(NYBBLE_CUDA)
  set(NYBBLE_HAS_CUDA ON)
endif()

if(NOT NYBBLE_HAS_CUDA)
  message(STATUS "nybble: building without CUDA")
  return()
endif()

# sm_80 code runs on all of sm_8x, and its PTX on GPUs after Hopper. plan/cuda_build.cpp assumes the same list.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "GPU architectures to compile for")
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  message(FATAL_ERROR "nybble needs CUDA 12.0 or later, and nvcc is ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "Set NYBBLE_CUDA=OFF to build for the CPU alone.")
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake knows nvcc's flag only from 3.25.2
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
string(APPEND CMAKE_CUDA_FLAGS " --expt-relaxed-constexpr")
