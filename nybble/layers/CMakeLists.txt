nybble_library(layers SOURCES arena.cpp linear.cpp moe.cpp weight_stack.cpp USES backends)
