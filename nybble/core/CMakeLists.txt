nybble_library(core SOURCES byte_size.cpp device_description.cpp event_count.cpp parallel_for.cpp)
target_link_libraries(nybble_core PRIVATE Threads::Threads)
