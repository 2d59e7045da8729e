// The two ways to multiply on CUDA. Each works on the current device, once it is prepared there.
#pragma once

#include "products/products.h"

namespace optimcore::detail::cuda {

/// False unless the device is a Hopper GPU.
bool prepare_hopper();
/// For float16. One launch serves several products, whatever their shapes.
void multiply_on_hopper(std::span<const Product> products, void* stream);
/// That passes on those of which two of the three sides are at most 16.
bool is_thin(const Product& product);
void multiply_thin_on_hopper(const Product& product, void* stream);

/// Throws DeviceError, in the name of `operation`, if cuBLAS cannot be loaded.
void prepare_cublas(const char* operation);
void multiply_with_cublas(const Product& product, void* stream);
/// Fills each square, row-major matrix's part above its strips of columns from the part below.
void mirror(const Tensor& stack, std::int64_t strip, void* stream);

}  // namespace optimcore::detail::cuda
