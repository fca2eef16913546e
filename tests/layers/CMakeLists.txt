nybble_test(layers SOURCES gpu_plan_test.cpp layers_test.cpp USES test_support)
