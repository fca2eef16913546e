nybble_library(ops SOURCES describe.cpp mhc.cpp moe.cpp quantize.cpp validate.cpp USES formats)
