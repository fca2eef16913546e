nybble_library(cuda SOURCES kernels.cpp no_device.cpp USES plan)
