# A project of its own. Point CMAKE_PREFIX_PATH at an installed optimcore, or OPTIMCORE_SOURCE at
# its source.
cmake_minimum_required(VERSION 3.26)
project(train LANGUAGES CXX)

if(OPTIMCORE_SOURCE)
  add_subdirectory(${OPTIMCORE_SOURCE} optimcore)
else()
  find_package(optimcore 0.1 REQUIRED)
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE optimcore::optimcore)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_link_libraries(train PRIVATE CUDA::cudart_static)
  target_compile_definitions(train PRIVATE WITH_CUDA)
endif()
