nybble_library(ops SOURCES attention.cpp describe.cpp mhc.cpp moe.cpp quantize.cpp validate.cpp USES formats)
