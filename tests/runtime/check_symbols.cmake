# Code compiled for one instruction set may export only functions that carry its name. The linker
# could give any other to a caller on a CPU that lacks the instructions.
execute_process(COMMAND ${NM} --demangle --defined-only ${OBJECTS} OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]*" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "no functions were found in ${OBJECTS}")
endif()
list(FILTER functions EXCLUDE REGEX "cpu::(Isa\\)|baseline::|avx2::|avx512::)")
if(functions)
  message(FATAL_ERROR "shared between instruction sets: ${functions}")
endif()
