nybble_library(plan SOURCES planner.cpp presets.cpp USES ops)
