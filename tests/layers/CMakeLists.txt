nybble_test(layers
  SOURCES activation_types_test.cpp fused_plan_test.cpp gpu_plan_test.cpp layers_test.cpp
  USES test_support)
