nybble_test(core SOURCES parallel_for_test.cpp USES core)
