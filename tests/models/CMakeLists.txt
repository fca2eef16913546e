nybble_test(models SOURCES mhc_fusion_test.cpp open_model_test.cpp USES models)
