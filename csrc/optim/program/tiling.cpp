#include "optim/program/tiling.h"

#include "core/layout.h"

namespace optimcore::detail::program {

View View::of(std::int64_t matrices, std::int64_t rows, std::int64_t columns, int batch) {
  View view{matrices, rows, columns, reciprocal_of(rows), reciprocal_of(columns), 1, 1, 1, 1, 0, 0};
  if (view.size() == 0) return view;
  view.tile_columns = at_most(columns, batch);
  const int rows_that_fit = batch / view.tile_columns;
  view.batch_rows = at_most(rows, rows_that_fit);
  if (columns <= batch && rows <= rows_that_fit)
    view.tile_matrices = rows_that_fit / view.batch_rows;
  // Tall tiles leave few partial sums, but a small tensor needs more tiles to fill a GPU.
  const int batches = view.size() >= 1 << 23 ? 64 : view.size() >= 1 << 21 ? 32 : 16;
  view.tile_rows = view.batch_rows * batches;
  view.tiles_down = ceil_div(rows, view.tile_rows);
  view.tiles_across = ceil_div(columns, view.tile_columns);
  return view;
}

std::int64_t View::tile_count() const {
  return ceil_div(matrices, tile_matrices) * tiles_down * tiles_across;
}

}  // namespace optimcore::detail::program
