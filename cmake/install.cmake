# The C++ package: nybble::layers, nybble::verify and what they need, for find_package(nybble).
include(GNUInstallDirs)

set(component COMPONENT cpp)
if(SKBUILD)  # the wheel holds only the extension module
  list(APPEND component EXCLUDE_FROM_ALL)
endif()

set(targets core formats ops plan host reference cpu cuda backends layers verify)
foreach(name ${targets})
  set_target_properties(nybble_${name} PROPERTIES EXPORT_NAME ${name})
endforeach()
list(TRANSFORM targets PREPEND nybble_)
target_compile_features(nybble_layers INTERFACE cxx_std_20)
# Building nybble_layers must make all that is installed. CMake allows this cycle among static libraries.
add_dependencies(nybble_layers nybble_verify)
install(TARGETS ${targets} EXPORT nybble ARCHIVE ${component} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

# The back ends' own headers stay private.
set(headers ${CMAKE_INSTALL_INCLUDEDIR}/nybble)
install(DIRECTORY nybble/core nybble/formats nybble/ops nybble/plan nybble/layers DESTINATION ${headers}
        ${component} FILES_MATCHING PATTERN "*.h" PATTERN "event_count.h" EXCLUDE PATTERN "checker.h" EXCLUDE
        PATTERN "comma_separated.h" EXCLUDE)
install(FILES nybble/backends/backends.h nybble/backends/device.h DESTINATION ${headers}/backends ${component})
install(FILES nybble/verify/first_use.h DESTINATION ${headers}/verify ${component})

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
configure_file(cmake/nybble-config.cmake.in nybble-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/nybble-config.cmake DESTINATION ${package} ${component})
install(EXPORT nybble NAMESPACE nybble:: FILE nybble-targets.cmake DESTINATION ${package} ${component})
