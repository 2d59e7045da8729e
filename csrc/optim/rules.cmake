# Gives each rule of rules/list.h its own compile units: one for the host, one for each instruction
# set and one for CUDA. Editing a rule then rebuilds that rule alone.
set(rule_list ${CMAKE_CURRENT_LIST_DIR}/rules/list.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${rule_list})
file(READ ${rule_list} rule_text)
string(REGEX MATCHALL "X\\([A-Za-z0-9]+, [A-Z_]+\\)" rules "${rule_text}")

function(add_rule_unit backend header suffix)
  string(TOLOWER ${rule} file)
  set(path ${CMAKE_CURRENT_BINARY_DIR}/rules/${file}${suffix})
  file(CONFIGURE OUTPUT ${path} CONTENT [[
#include "optim/@header@"
#include "optim/rules/@file@.h"

namespace optimcore::detail {
OPTIMCORE_@backend@_@kind@(@rule@)
}
]] @ONLY)
  set(sources ${sources} ${path} PARENT_SCOPE)
endfunction()

foreach(entry ${rules})
  string(REGEX MATCH "X\\((.+), (.+)\\)" entry ${entry})
  set(rule ${CMAKE_MATCH_1})
  set(kind ${CMAKE_MATCH_2})
  if(kind STREQUAL OWN_STAGES)
    continue()
  endif()
  add_rule_unit(HOST rule_schema.h .cpp)
  add_rule_unit(CPU cpu/instantiate.h _simd.cpp)
  add_rule_unit(CUDA cuda/instantiate.cuh .cu)
endforeach()
