nybble_library(plan SOURCES cuda_build.cpp planner.cpp presets.cpp USES ops)
