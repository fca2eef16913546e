nybble_test(scheduling
  SOURCES draft_policy_test.cpp drafting_test.cpp engine_loop_test.cpp fake_runner.cpp mask_pacer_test.cpp
          mask_writer_test.cpp prompt_lookup_test.cpp random_workload_test.cpp scheduler_test.cpp
  USES scheduling)

# The loop's tests under ThreadSanitizer, which must compile the library's sources too. It is built only when
# named, because not every machine has the sanitizer's runtime.
foreach(layer state scheduling)
  get_target_property(sources nybble_${layer} SOURCES)
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/nybble/${layer}/)
  list(APPEND library_sources ${sources})
endforeach()
add_executable(test_threads EXCLUDE_FROM_ALL engine_loop_test.cpp fake_runner.cpp ${library_sources})
set_target_properties(test_threads PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_compile_options(test_threads PRIVATE -fsanitize=thread -O1 -g1)
target_link_options(test_threads PRIVATE -fsanitize=thread)
target_link_libraries(test_threads PRIVATE nybble_ops GTest::gmock GTest::gtest_main)
