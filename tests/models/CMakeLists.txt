nybble_test(models SOURCES open_model_test.cpp USES models)
