nybble_library(ops
  SOURCES attention.cpp delta_rule.cpp describe.cpp drafting.cpp fetch_experts.cpp join.cpp latent.cpp mhc.cpp moe.cpp
          quantize.cpp validate.cpp
  USES formats)
