#include "backend/cpu/isa.h"

#include <array>
#include <cstdlib>
#include <string>

#include "optimcore/errors.h"
#include "optimcore/runtime.h"

namespace optimcore {
namespace {

using detail::cpu::Isa;

constexpr std::array kNames = {"baseline", "avx2", "avx512"};

Isa best_isa() {
#ifdef OPTIMCORE_WITH_AVX
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

Isa choose_isa() {
  const Isa best = best_isa();
  const char* variable = std::getenv("OPTIMCORE_CPU_ISA");
  const std::string wanted = variable != nullptr ? variable : "";
  if (wanted.empty()) return best;
  std::string supported;
  for (int level = 0; level <= static_cast<int>(best); ++level) {
    if (wanted == kNames[level]) return static_cast<Isa>(level);
    supported += (level > 0 ? ", " : "") + std::string(kNames[level]);
  }
  throw ValueError("OPTIMCORE_CPU_ISA must be one that this CPU supports (" + supported +
                   "), got '" + wanted + "'");
}

}  // namespace

Isa detail::cpu::current_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

const char* cpu_isa() { return kNames[static_cast<int>(detail::cpu::current_isa())]; }

}  // namespace optimcore
