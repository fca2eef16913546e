nybble_library(bench
  SOURCES decode.cpp device_matrix.cpp moe.cpp moe_checker.cpp moe_shape.cpp routing.cpp
  USES engine)
