add_subdirectory(reference)
add_subdirectory(cpu)
add_subdirectory(cuda)
nybble_library(backends SOURCES backends.cpp USES reference cpu cuda)
