find_package(OpenMP REQUIRED COMPONENTS CXX)

# What everything that includes private headers is compiled with. No multiply and add are fused
# unless the source says so: every loop over one formula must give the same bits.
add_library(optimcore_private INTERFACE)
target_include_directories(optimcore_private INTERFACE . include)
target_compile_definitions(optimcore_private INTERFACE OPTIMCORE_WITH_CUDA=${OPTIMCORE_WITH_CUDA})
target_compile_options(optimcore_private INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${OPTIMCORE_WERROR}>>:-Werror>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  # It flags any function that takes a temporary and returns a reference, even to a static.
  target_compile_options(optimcore_private INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-reference>)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
list(FILTER sources EXCLUDE REGEX "/csrc/bindings/")
include(optim/rules.cmake)
set(cuda_sources ${sources})
set(simd_sources ${sources})
list(FILTER cuda_sources INCLUDE REGEX "\\.cu$")
list(FILTER simd_sources INCLUDE REGEX "_simd\\.cpp$")
list(REMOVE_ITEM sources ${cuda_sources} ${simd_sources})
set_source_files_properties(${cuda_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set(hopper_sources ${cuda_sources})
list(FILTER hopper_sources INCLUDE REGEX "_sm90a\\.cu$")
list(REMOVE_ITEM cuda_sources ${hopper_sources})

if(OPTIMCORE_PYTHON)
  set(BUILD_SHARED_LIBS OFF)
endif()
add_library(optimcore ${sources})
add_library(optimcore::optimcore ALIAS optimcore)
target_compile_features(optimcore PUBLIC cxx_std_20)
target_include_directories(optimcore PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(optimcore PRIVATE $<BUILD_INTERFACE:optimcore_private> OpenMP::OpenMP_CXX
                                        ${CMAKE_DL_LIBS})

function(add_instruction_set name)
  add_library(optimcore_${name} OBJECT ${simd_sources})
  target_link_libraries(optimcore_${name} PRIVATE optimcore_private)
  target_compile_definitions(optimcore_${name} PRIVATE OPTIMCORE_ISA=${name})
  # Optimised in every configuration, so that no shared inline function is emitted here.
  target_compile_options(optimcore_${name} PRIVATE -O2 ${ARGN})
  target_sources(optimcore PRIVATE $<TARGET_OBJECTS:optimcore_${name}>)
endfunction()

# Sanitized loops take minutes to optimise, so there is one set of them, as written.
add_instruction_set(baseline $<$<BOOL:${OPTIMCORE_SANITIZE}>:-O0>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT OPTIMCORE_SANITIZE)
  target_compile_definitions(optimcore_private INTERFACE OPTIMCORE_WITH_AVX)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about the undefined values inside its own AVX-512 intrinsics.
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
                      "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
endif()

if(OPTIMCORE_WITH_CUDA)
  # Instructions that only Hopper has need a target of their own, whatever else is built for.
  add_library(optimcore_hopper OBJECT ${hopper_sources})
  target_link_libraries(optimcore_hopper PRIVATE optimcore_private)
  target_compile_options(optimcore_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  set_target_properties(optimcore_hopper PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF)

  target_sources(optimcore PRIVATE ${cuda_sources} $<TARGET_OBJECTS:optimcore_hopper>)
  set_target_properties(optimcore PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None
                                             CUDA_RESOLVE_DEVICE_SYMBOLS OFF LINKER_LANGUAGE CXX)
  target_link_libraries(optimcore PRIVATE CUDA::cudart_static)
  # The interpreter's switch should be one jump. Older compilers compare, which is slower.
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    set_source_files_properties(optim/program/cuda/kernels.cu PROPERTIES COMPILE_OPTIONS --jump-table-density=20)
  endif()
  # float32 division and square root are good to 2 ulp, and have no slow path for tiny values.
  target_compile_options(optimcore_private INTERFACE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false;--prec-div=false;--prec-sqrt=false;-Xfatbin=-compress-all>")
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME cpp)
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/optimcore)
get_target_property(library_type optimcore TYPE)
configure_file(optimcoreConfig.cmake.in optimcoreConfig.cmake @ONLY)
write_basic_package_version_file(optimcoreConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS optimcore EXPORT optimcoreTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT optimcoreTargets NAMESPACE optimcore:: DESTINATION ${package})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/optimcoreConfig.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/optimcoreConfigVersion.cmake DESTINATION ${package})
