nybble_library(core SOURCES byte_size.cpp device_description.cpp parallel_for.cpp)
target_link_libraries(nybble_core PRIVATE OpenMP::OpenMP_CXX)
