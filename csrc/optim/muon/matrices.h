// The matrices that one tensor holds, and how each is stored for its products.
#pragma once

#include <vector>

#include "distributed/placement.h"
#include "optim/rules/muon.h"

namespace optimcore::detail {

/// One matrix, as a box in its tensor. It keeps the tensor's rank, with 1 for each batch axis.
struct MatrixBox : Box {
  int row_axis;
  std::int64_t rows, columns;
  /// Its outputs are its rows, or its columns if the weight is `transposed`. They are counted
  /// through all of the tensor's matrices.
  std::int64_t first_output;
  /// NorMuon has a statistic for each column, so the columns must stay in row-major order.
  bool keeps_column_order;
};

/// `shape` must suit the options. An empty tensor has no matrices.
std::vector<MatrixBox> matrices_in(const Dims& shape, const Muon::Options& options);

/// A matrix in scratch memory. Transposing a matrix, or reordering its columns, does the same to
/// its orthogonalisation. So it is stored in its source's memory order, and copied as a whole.
struct StoredMatrix {
  bool is_transposed;
  std::int64_t rows, columns;  ///< As stored.

  static StoredMatrix for_source(const Tensor& source, const MatrixBox& box);

  /// `stack`, which holds only this matrix, as a tensor whose elements pair up with `source`'s.
  Tensor shaped_like(const Tensor& source, const MatrixBox& box, const Tensor& stack) const;
};

}  // namespace optimcore::detail
