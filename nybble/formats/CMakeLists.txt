nybble_library(formats SOURCES weight_format.cpp weight_matrix.cpp USES core)
