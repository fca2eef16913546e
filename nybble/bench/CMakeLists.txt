nybble_library(bench
  SOURCES decode.cpp drafting.cpp fusion.cpp mhc.cpp moe.cpp moe_checker.cpp moe_shape.cpp offload.cpp
          profile.cpp quantize.cpp routing.cpp streams.cpp verify_step.cpp
  USES engine)
