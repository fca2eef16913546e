nybble_test(checkpoint SOURCES json_test.cpp quantization_scheme_test.cpp safetensors_test.cpp USES checkpoint)
