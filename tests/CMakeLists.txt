include(${PROJECT_SOURCE_DIR}/cmake/googletest.cmake)

# nybble_test(NAME SOURCES files... USES layers...) defines the program test_NAME in the build's tests folder.
function(nybble_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  add_executable(test_${name} ${ARG_SOURCES})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_compile_options(test_${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${NYBBLE_WARNINGS};-O1>")
  list(TRANSFORM ARG_USES PREPEND nybble_)
  target_link_libraries(test_${name} PRIVATE ${ARG_USES} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

foreach(layer core formats plan backends parallel layers verify checkpoint models scheduling engine bench)
  add_subdirectory(${layer})
endforeach()
