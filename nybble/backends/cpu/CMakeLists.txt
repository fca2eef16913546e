nybble_library(cpu SOURCES no_device.cpp weights.cpp USES host)
