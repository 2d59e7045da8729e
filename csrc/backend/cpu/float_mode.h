// The thread's floating-point mode, set for a scope.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace optimcore::detail::cpu {

/// Rounds to nearest and raises no traps, whatever the caller has set, and puts that back after.
class FloatMode {
 public:
  explicit FloatMode(bool flush_subnormals = false) : saved_(get()) {
    set(flush_subnormals ? kStandard | kFlush : kStandard);
  }
  ~FloatMode() { set(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kStandard = 0x1F80;
  static constexpr std::uint64_t kFlush = 0x8040;  // Both results and inputs.
  static std::uint64_t get() { return _mm_getcsr(); }
  static void set(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr std::uint64_t kStandard = 0;
  static constexpr std::uint64_t kFlush = 1U << 24;
  static std::uint64_t get() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  std::uint64_t saved_;
};

}  // namespace optimcore::detail::cpu
