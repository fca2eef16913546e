nybble_library(parallel SOURCES communicator.cpp group.cpp host_communicator.cpp link.cpp USES backends)
target_link_libraries(nybble_parallel PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(NYBBLE_HAS_CUDA)
  target_sources(nybble_parallel PRIVATE gpu_communicator.cpp nccl.cpp)
  target_include_directories(nybble_parallel SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
else()
  target_sources(nybble_parallel PRIVATE no_gpus.cpp)
endif()
