find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# nanobind falls back to the full ABI where Python has no stable one that it can use.
nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS bench.cpp engine.cpp layers.cpp module.cpp
                    export.cpp gil.cpp llguidance.cpp operations.cpp options.cpp plan.cpp ranks.cpp requests.cpp
                    selftest.cpp)
target_compile_options(_core PRIVATE ${NYBBLE_WARNINGS})
target_link_libraries(_core PRIVATE nybble_bench ${CMAKE_DL_LIBS})
install(TARGETS _core LIBRARY DESTINATION nybble)
