nybble_test(verify SOURCES selftest_test.cpp USES engine test_support)
