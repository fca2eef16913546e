nybble_library(ops SOURCES describe.cpp moe.cpp validate.cpp USES formats)
