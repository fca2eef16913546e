add_executable(bench_attention attention.cpp)
target_compile_options(bench_attention PRIVATE ${NYBBLE_WARNINGS})
target_link_libraries(bench_attention PRIVATE nybble_verify)
