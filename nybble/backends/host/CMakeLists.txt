nybble_library(host
  SOURCES adjusted_logits.cpp available_memory.cpp drafting.cpp expert_rows.cpp fetch_experts.cpp host_device.cpp
          routing.cpp
  USES plan)
