// Multi-tensor apply and reductions on CUDA (backend/kernel.h).
#pragma once

#include "backend/cuda/tuning.h"
#include "backend/matrix.h"

namespace optimcore::detail::cuda {

template <class K>
void map(const K& kernel, const Pass<K::kOperands>& pass, bool backwards, void* stream);

template <class K>
void reduce(const K& kernel, const Pass<K::kOperands>& pass, const Sums& sums, void* stream);

template <class K>
void reduce_units(const K& kernel, const UnitPass& pass, void* stream);

template <class Loop>
void index_loop(const Loop& loop, const Pass<kPair>& pass, void* stream);

/// `totals` may be null, which makes their combination zero.
template <class D>
void decide(const D& decision, const double* totals, std::uint32_t entry_count, void* stream);

}  // namespace optimcore::detail::cuda
