add_library(nybble_test_support STATIC devices.cpp host_matrix.cpp host_rows.cpp kv_cache.cpp paged_batch.cpp rig.cpp weights.cpp)
target_compile_options(nybble_test_support PRIVATE ${NYBBLE_WARNINGS} -O2)
target_link_libraries(nybble_test_support PUBLIC nybble_layers GTest::gtest)
