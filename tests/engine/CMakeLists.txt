add_library(nybble_tiny_model STATIC tiny_model.cpp)
target_compile_options(nybble_tiny_model PRIVATE ${NYBBLE_WARNINGS} -O1)
target_link_libraries(nybble_tiny_model PUBLIC nybble_engine nybble_test_support GTest::gmock)
nybble_test(engine
  SOURCES batching_test.cpp deferring_device.cpp engine_test.cpp model_drafter_test.cpp offload_test.cpp
          ordering_test.cpp program_test.cpp recurrent_state_test.cpp refusal_test.cpp speculation_test.cpp step_metadata_test.cpp
  USES tiny_model)
