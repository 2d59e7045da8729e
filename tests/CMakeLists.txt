include(${PROJECT_SOURCE_DIR}/third_party/doctest.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(optimcore_tests ${sources})
# It holds doctest's own code, which is left out if another file has included the header first.
set_source_files_properties(support/device.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(optimcore_tests PRIVATE optimcore::optimcore optimcore_private)
target_include_directories(optimcore_tests SYSTEM PRIVATE ${doctest_include})
target_include_directories(optimcore_tests PRIVATE support)
if(OPTIMCORE_WITH_CUDA)
  target_link_libraries(optimcore_tests PRIVATE CUDA::cudart_static)
endif()

foreach(isa baseline avx2 avx512)
  add_test(NAME cpu_${isa} COMMAND optimcore_tests cpu)
  set_tests_properties(cpu_${isa} PROPERTIES ENVIRONMENT OPTIMCORE_CPU_ISA=${isa} SKIP_RETURN_CODE 77)
  if(TARGET optimcore_${isa})
    add_test(NAME symbols_${isa}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:optimcore_${isa}>"
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/runtime/check_symbols.cmake)
  endif()
endforeach()
add_test(NAME cuda COMMAND optimcore_tests cuda)
set_tests_properties(cuda PROPERTIES SKIP_RETURN_CODE 77)

# The manual's C++ page is one program, once all but its code is turned into comments.
set(page ${PROJECT_SOURCE_DIR}/docs/cpp.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
string(REPLACE "```cpp" "*/" text "${text}")
string(REPLACE "```\n" "/*\n" text "${text}")
file(GENERATE OUTPUT manual.cpp CONTENT "/*${text}*/\n")
add_executable(manual ${CMAKE_CURRENT_BINARY_DIR}/manual.cpp)
target_link_libraries(manual PRIVATE optimcore::optimcore)
add_test(NAME manual COMMAND manual)
