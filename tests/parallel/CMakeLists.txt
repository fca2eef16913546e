nybble_test(parallel SOURCES communicator_test.cpp USES parallel)
