set(NYBBLE_WARNINGS -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(NYBBLE_WARNINGS_AS_ERRORS)
  list(APPEND NYBBLE_WARNINGS -Werror)
endif()

# nybble_library(NAME SOURCES files... USES layers...) defines the static library nybble_NAME.
function(nybble_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  add_library(nybble_${name} STATIC ${ARG_SOURCES})
  target_include_directories(nybble_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_compile_options(nybble_${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${NYBBLE_WARNINGS}>")
  list(TRANSFORM ARG_USES PREPEND nybble_)
  target_link_libraries(nybble_${name} PUBLIC ${ARG_USES})
endfunction()
