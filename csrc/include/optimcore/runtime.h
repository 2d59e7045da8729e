// What this build can use on this machine.
#pragma once

#include <string>
#include <vector>

namespace optimcore {

/// Sets the number of CPU threads for calls from any thread. Throws ValueError unless it is
/// between 1 and 1024.
void set_num_threads(int count);

/// The number of CPU threads. Until one is set it is OpenMP's, but at most a container's CPU limit
/// unless OMP_NUM_THREADS is set. It is always 1 in a child forked after this library was loaded.
int get_num_threads();

/// "baseline", "avx2" or "avx512": the best that the CPU has, or the one that the environment
/// variable OPTIMCORE_CPU_ISA names. Throws ValueError if that is unknown or unsupported.
const char* cpu_isa();

struct CudaStatus {
  std::vector<std::string> devices;  ///< Each GPU's name and compute capability.
  std::string problem;               ///< Why there is none.
};

CudaStatus cuda_status();
bool cuda_available();

}  // namespace optimcore
