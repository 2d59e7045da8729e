find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_hint})
include(${PROJECT_SOURCE_DIR}/third_party/dlpack.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_core NO_EXTRAS ${sources})
target_link_libraries(_core PRIVATE optimcore optimcore_private)
target_include_directories(_core SYSTEM PRIVATE ${OPTIMCORE_DLPACK_INCLUDE_DIR})
target_compile_definitions(_core PRIVATE OPTIMCORE_VERSION="${PROJECT_VERSION}")
# Our CUDA runtime must not be confused with the ones that other libraries bring.
target_link_options(_core PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")
install(TARGETS _core DESTINATION optimcore)
