# Defines GTest::gmock and GTest::gtest_main: the system's if it has both, or else a pinned download.
find_package(GTest CONFIG QUIET)
if(TARGET GTest::gmock)
  return()
elseif(TARGET GTest::gtest)
  message(FATAL_ERROR "The system's GoogleTest lacks GoogleMock: install it (on Debian, libgmock-dev).")
endif()

message(STATUS "nybble: downloading GoogleTest; install it (on Debian, libgmock-dev) to test offline")
include(FetchContent)
set(INSTALL_GTEST OFF CACHE BOOL "" FORCE)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/release-1.12.1.tar.gz
  URL_HASH SHA256=81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2
  SYSTEM)
FetchContent_MakeAvailable(googletest)
