// csrc/distributed/placement.h, for optimcore/_placement.py.
#include "distributed/placement.h"

#include <pybind11/stl.h>

#include "bindings/python/bind.h"
#include "bindings/python/call.h"

namespace optimcore::bindings {

void bind_placement(py::module_& module) {
  using namespace detail;
  using Shape = const std::vector<std::int64_t>&;
  py::class_<MeshCut>(module, "MeshCut").def(py::init<int, int, std::int64_t>());
  py::class_<RankGroup>(module, "RankGroup").def(py::init<std::int64_t, int, int>());
  py::class_<Placement>(module, "Placement")
      .def(py::init([](Shape shape, std::vector<MeshCut> cuts, RankGroup shards, RankGroup copies) {
        return Placement::of(Dims(shape), std::move(cuts), shards, copies);
      }));
  module.def("shard_of", [](Shape shape, const std::vector<MeshCut>& cuts, int rank) {
    const Shard shard = Shard::of(Dims(shape), cuts, rank);
    std::vector<std::array<py::tuple, 3>> blocks;
    blocks.reserve(shard.blocks.size());
    for (const auto& [here, there] : shard.blocks)
      blocks.push_back({to_tuple(here.offset), to_tuple(there.offset), to_tuple(here.shape)});
    return std::pair(to_tuple(shard.shape), blocks);
  });
}

}  // namespace optimcore::bindings
