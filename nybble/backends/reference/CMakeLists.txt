nybble_library(reference
  SOURCES attention.cpp backend.cpp delta_rule.cpp latent.cpp mhc.cpp norm.cpp products.cpp quantize.cpp sample.cpp weights.cpp
  USES host)
