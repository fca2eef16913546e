# Defines nybble_cutlass, if this build can use CUTLASS's headers: those in NYBBLE_CUTLASS_DIR, or else those of
# PyPI's nvidia-cutlass, which pyproject.toml lists as a build requirement.
set(NYBBLE_CUTLASS_DIR "" CACHE STRING "The folder that holds CUTLASS's include folder, or OFF to build without it")
if(NOT NYBBLE_HAS_CUDA OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  return()
endif()

set(cutlass_folder "${NYBBLE_CUTLASS_DIR}")
if(cutlass_folder STREQUAL "")
  find_package(Python QUIET COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)  # as json.cmake does
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as util; print(*util.find_spec('cutlass_library').submodule_search_locations)"
    OUTPUT_VARIABLE cutlass_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  string(APPEND cutlass_folder /source)
endif()

set(cutlass_version 0)
if(EXISTS "${cutlass_folder}/include/cutlass/version.h")
  file(STRINGS "${cutlass_folder}/include/cutlass/version.h" cutlass_lines REGEX "^#define CUTLASS_(MAJOR|MINOR) ")
  string(REGEX MATCHALL "[0-9]+" cutlass_numbers "${cutlass_lines}")
  list(JOIN cutlass_numbers . cutlass_version)
endif()
if(cutlass_version VERSION_LESS 4.2)
  if(NYBBLE_CUTLASS_DIR)
    message(FATAL_ERROR "NYBBLE_CUTLASS_DIR is ${cutlass_folder}, which has no include folder of CUTLASS 4.2 or later")
  endif()
  message(STATUS "nybble: building without CUTLASS 4.2's headers, so sm_100 to sm_110 get no native FP4 products. "
                 "`pip install --no-deps nvidia-cutlass==4.2.0.0` provides them.")
  return()
endif()
add_library(nybble_cutlass INTERFACE IMPORTED)
target_include_directories(nybble_cutlass INTERFACE "${cutlass_folder}/include")

# Its licence asks that binaries carry its notice.
file(GLOB cutlass_licence "${cutlass_folder}/LICENSE.txt" "${cutlass_folder}/../../nvidia_cutlass-*.dist-info/licenses/LICENSE.txt")
if(SKBUILD)
  install(FILES ${cutlass_licence} DESTINATION "${SKBUILD_METADATA_DIR}/licenses/cutlass")
endif()
