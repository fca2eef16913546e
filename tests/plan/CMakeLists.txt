nybble_test(plan SOURCES planner_test.cpp USES plan)
