#include "core/unit_list.h"

#include <bit>

namespace optimcore::detail {
namespace {

/// Tiles grow until no unit has more segments than this, as few threads combine them.
constexpr std::int64_t kMostSegments = 1024;
/// The elements of a tile whose shape is free.
constexpr std::int64_t kTileElements = 16384;

struct Tiling {
  std::int64_t rows, columns;
  std::int64_t team = 1;
};

Tiling tile_for_cpu(const Matrix& m) {
  const std::int64_t columns = std::max<std::int64_t>(m.columns, 1);
  if (m.by_column) {
    const std::int64_t width = std::min<std::int64_t>(columns, kLanewiseTotals);
    // Tall enough that the partial totals are small beside the data.
    return {std::max<std::int64_t>(128, 4 * kTileElements / width), width};
  }
  if (columns < kShortRow) return {kLanewiseTotals / columns, columns};
  return {ceil_div(kTileElements / 2, columns), kTileElements};
}

Tiling tile_for_cuda(const Matrix& m, bool dense) {
  const std::int64_t width = dense && m.columns % cuda::kVector == 0 ? cuda::kVector : 1;
  const std::uint64_t accesses = std::max<std::int64_t>(m.columns / width, 1);
  if (m.by_column) {
    // Few rows leave nothing for threads to combine. Many are shared among the block's warps.
    const std::uint64_t most = m.rows <= 64 ? cuda::kThreads : 32;
    const auto team = static_cast<std::int64_t>(std::min(std::bit_ceil(accesses), most));
    return {std::max<std::int64_t>(64, cuda::kThreads / team * 32), team * width, team};
  }
  // Each thread should have a few accesses to make, before the team has to combine its totals.
  const auto wanted =
      static_cast<std::int64_t>(std::bit_floor(std::max<std::uint64_t>(accesses / 4, 1)));
  const std::int64_t team =
      wanted >= 2 * cuda::kThreads ? cuda::kThreads : std::min<std::int64_t>(wanted, 32);
  const std::int64_t teams = cuda::kThreads / team;
  const std::int64_t rounds = kTileElements / 2 / teams / std::max<std::int64_t>(m.columns, 1);
  return {teams * std::clamp<std::int64_t>(rounds, 1, 4), kTileElements, team};
}

}  // namespace

std::int64_t tiles_of(const Matrix& m) {
  if (m.units() == 0) return 0;
  return m.tiles_across * (m.by_column ? m.segments : ceil_div(m.rows, m.tile_rows));
}

void UnitList::add(const TensorList<kPair>::Operands& operands, const AxisOrder& order, Place size,
                   bool by_column) {
  work.add(operands, order);
  Matrix& m = matrices.emplace_back();
  m.rows = size.row;
  m.columns = size.column;
  m.reciprocal = reciprocal_of(m.columns);
  m.by_column = by_column;

  Tiling tile =
      operands[0]->device.is_cuda() ? tile_for_cuda(m, work.entries.back().dense) : tile_for_cpu(m);
  const std::int64_t length = by_column ? m.rows : m.columns;
  std::int64_t& along = by_column ? tile.rows : tile.columns;
  while (along * kMostSegments < length) along *= 2;
  m.tile_rows = static_cast<std::int32_t>(tile.rows);
  m.tile_columns = static_cast<std::int32_t>(tile.columns);
  m.tiles_across = m.columns > tile.columns ? ceil_div(m.columns, tile.columns) : 1;
  m.segments = length > along ? ceil_div(length, along) : 1;
  m.team_shift = std::countr_zero(static_cast<std::uint64_t>(tile.team));
  m.first_unit = units;
  m.first_partial = partials;
  units += m.units();
  if (m.segments > 1) partials += m.units() * m.segments;
}

}  // namespace optimcore::detail
