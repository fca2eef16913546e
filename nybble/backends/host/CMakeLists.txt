nybble_library(host SOURCES available_memory.cpp host_device.cpp routing.cpp USES plan)
