nybble_library(formats SOURCES convert.cpp weight_format.cpp weight_matrix.cpp USES core)
# GCC vectorises the quantiser's selections only if it may ignore floating-point exception flags.
set_source_files_properties(convert.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
