nybble_library(formats SOURCES convert.cpp weight_format.cpp weight_matrix.cpp USES core)
