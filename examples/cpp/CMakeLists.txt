cmake_minimum_required(VERSION 3.25)
project(moe_example LANGUAGES CXX)

find_package(nybble REQUIRED)
add_executable(moe_example moe.cpp)
target_link_libraries(moe_example PRIVATE nybble::layers)
