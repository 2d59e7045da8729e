// Choosing an instruction set at run time.
#pragma once

#include <cstdint>
#include <type_traits>

namespace optimcore::detail::cpu {

enum class Isa : std::uint8_t { baseline, avx2, avx512 };

/// Throws ValueError if the environment asks for one that this CPU lacks.
Isa current_isa();

/// Returns `pick(isa)`, where `isa` is the current instruction set as a compile-time constant.
template <class Pick>
auto for_current_isa(Pick pick) {
#ifdef OPTIMCORE_WITH_AVX
  const Isa isa = current_isa();
  if (isa == Isa::avx512) return pick(std::integral_constant<Isa, Isa::avx512>{});
  if (isa == Isa::avx2) return pick(std::integral_constant<Isa, Isa::avx2>{});
#endif
  return pick(std::integral_constant<Isa, Isa::baseline>{});
}

}  // namespace optimcore::detail::cpu
