nybble_library(program
  SOURCES activation_choice.cpp buffers.cpp executor.cpp executor_estimates.cpp expert_cache.cpp fusion.cpp
          products.cpp program.cpp program_plan.cpp shared_experts.cpp state_memory.cpp
  USES layers parallel state)
