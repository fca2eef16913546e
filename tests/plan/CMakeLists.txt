nybble_test(plan SOURCES cuda_build_test.cpp planner_test.cpp USES plan)
