nybble_library(reference
  SOURCES attention.cpp backend.cpp mhc.cpp norm.cpp products.cpp quantize.cpp sample.cpp weights.cpp
  USES host)
