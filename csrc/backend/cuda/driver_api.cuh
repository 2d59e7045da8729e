// The CUDA driver's functions. It is not linked, so that the library loads where there is none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

namespace optimcore::detail::cuda {

/// Call it only after the runtime has found the driver.
template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

}  // namespace optimcore::detail::cuda
