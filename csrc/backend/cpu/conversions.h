// Conversions between 8-bit or 16-bit storage and 32-bit lanes.
#pragma once

#include "backend/cpu/lanes.h"

namespace optimcore::detail::cpu::OPTIMCORE_ISA {

/// As many 16-bit values as there are float lanes.
struct Shorts {
  using Native = Register<std::uint16_t, kRegisterBytes / 2>::type;
  Native v;
};

OPTIMCORE_DEVICE_INLINE Shorts low_halves(Bits x) {
  return {__builtin_convertvector(x.v, Shorts::Native)};
}

/// As many bytes.
struct Bytes {
  using Native = Register<std::uint8_t, kRegisterBytes / 4>::type;
  Native v;
};

// The compilers' own conversions between bytes and words go one lane at a time.
OPTIMCORE_DEVICE_INLINE Bits zero_extend(Bytes x) {
#if defined(__AVX2__)
  __m128i whole{};
  std::memcpy(&whole, &x, sizeof x);
  return __builtin_bit_cast(Bits, OPTIMCORE_X86(cvtepu8_epi32)(whole));
#elif defined(__x86_64__)
  const __m128i whole = _mm_cvtsi32_si128(__builtin_bit_cast(int, x));
  return __builtin_bit_cast(Bits,
                            _mm_unpacklo_epi16(_mm_unpacklo_epi8(whole, __m128i{}), __m128i{}));
#else
  return Bits::of(__builtin_convertvector(x.v, Bits::Native));
#endif
}

/// Each lane must be below 256.
OPTIMCORE_DEVICE_INLINE Bytes low_bytes(Bits x) {
#if defined(__AVX512F__)
  return __builtin_bit_cast(Bytes, _mm512_cvtepi32_epi8(__builtin_bit_cast(__m512i, x)));
#elif defined(__x86_64__)
  constexpr int kParts = kRegisterBytes / 16;
  __m128i parts[kParts];
  std::memcpy(parts, &x, sizeof x);
  const __m128i packed = _mm_packus_epi16(_mm_packs_epi32(parts[0], parts[kParts - 1]), __m128i{});
  Bytes bytes;
  std::memcpy(&bytes, &packed, sizeof bytes);
  return bytes;
#else
  return {__builtin_convertvector(x.v, Bytes::Native)};
#endif
}

OPTIMCORE_DEVICE_INLINE std::uint32_t largest(Bits x) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_epu32(__builtin_bit_cast(__m512i, x));
#else
  std::uint32_t most = 0;
  OPTIMCORE_UNROLL
  for (int lane = 0; lane < Bits::kCount; ++lane) most = x.v[lane] > most ? x.v[lane] : most;
  return most;
#endif
}

#if defined(__AVX2__)

using PackedInts = Register<long long, kRegisterBytes / 2>::type;

OPTIMCORE_DEVICE_INLINE Bits zero_extend(Shorts x) {
  return __builtin_bit_cast(Bits, OPTIMCORE_X86(cvtepu16_epi32)(__builtin_bit_cast(PackedInts, x)));
}
OPTIMCORE_DEVICE_INLINE Floats from_half(Shorts x) {
  return Floats::of(OPTIMCORE_X86(cvtph_ps)(__builtin_bit_cast(PackedInts, x)));
}
OPTIMCORE_DEVICE_INLINE Shorts to_half(Floats x) {
  return __builtin_bit_cast(Shorts, OPTIMCORE_X86(cvtps_ph)(x.v, _MM_FROUND_TO_NEAREST_INT));
}

#else

OPTIMCORE_DEVICE_INLINE Bits zero_extend(Shorts x) {
  return Bits::of(__builtin_convertvector(x.v, Bits::Native));
}

// Neither conversion forms a subnormal float, so both work while those are flushed.
inline constexpr std::uint32_t kRebias = (127U - 15U) << 23;
inline constexpr std::uint32_t kLeastNormalHalf = kRebias + (1U << 23);

OPTIMCORE_DEVICE_INLINE Floats from_half(Shorts x) {
  const Bits half = zero_extend(x);
  const Bits exponent = half & 0x7C00U;
  const Bits normal = ((half & 0x7FFFU) << 13) + kRebias;
  // A subnormal is the same fraction under the least normal exponent, less the implied one.
  const Bits tiny = as_bits(as_floats(normal + (1U << 23)) - as_floats(Bits(kLeastNormalHalf)));
  const Bits size = select(exponent == 0x7C00U, normal + kRebias, normal);
  return as_floats(select(exponent == 0U, tiny, size) | ((half & 0x8000U) << 16));
}

OPTIMCORE_DEVICE_INLINE Shorts to_half(Floats x) {
  const Floats size = abs(x);
  const Bits bits = as_bits(size);
  const Bits normal = (bits - kRebias + 0xFFFU + ((bits >> 13) & 1U)) >> 13;
  // Beside 0.5 a float's last place is a subnormal half's, so the addition does the rounding.
  const Bits tiny = as_bits(size + 0.5F) - as_bits(Floats(0.5F));
  const Bits huge = select(size > 0.0F, Bits(0x7C00U), Bits(0x7E00U));
  const Bits half = select(size < 0x1p-14F, tiny, select(size < 0x1p16F, normal, huge));
  return low_halves(half | ((as_bits(x) >> 16) & 0x8000U));
}

#endif

OPTIMCORE_DEVICE_INLINE Floats round_to_half(Floats x) { return from_half(to_half(x)); }

}  // namespace optimcore::detail::cpu::OPTIMCORE_ISA
