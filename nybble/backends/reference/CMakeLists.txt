nybble_library(reference SOURCES attention.cpp backend.cpp norm.cpp products.cpp sample.cpp weights.cpp USES host)
