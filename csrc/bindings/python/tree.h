// Nests of lists, tuples and dicts.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

namespace optimcore::bindings {

namespace py = pybind11;

using Leaves = std::vector<py::object>;

std::string type_name(py::handle object);

/// The structure of a tree, and its leaves in order. Anything but a container is a leaf.
class Tree {
 public:
  /// `label` starts error messages. An instance of `wrapper` stands for its `params`.
  Tree(py::handle root, std::string label, py::handle wrapper = {});

  const Leaves& leaves() const { return leaves_; }

  /// The leaves that are not None in a tree of the same structure, each after its position in this
  /// one. Dicts pair by key, lists with tuples, and a None stands for all the leaves under it.
  using Present = std::vector<std::pair<std::size_t, py::object>>;
  Present match(py::handle other, const std::string& label) const;

  /// Adds the entries of another list to the end of this one.
  void append(const Tree& list);

  /// A tree of this structure with other leaves, or the part of it under a node.
  py::object rebuild(const Leaves& leaves, std::size_t node = 0) const;

  /// The way to a leaf, such as `['encoder'][0]`.
  std::string path(std::size_t leaf) const { return node_path(leaf_nodes_.at(leaf)); }

  /// Each wrapper that was found, outer ones first, with the position of the one around it or -1.
  std::vector<std::pair<py::object, int>> wrappers;
  /// For each leaf, the position of the innermost wrapper around it, or -1.
  std::vector<int> membership;

 private:
  static constexpr std::size_t kNoParent = ~std::size_t{0};

  struct Node {
    std::size_t parent;
    std::size_t position;  ///< Among its parent's children.
    std::size_t children = 0;
    std::size_t end = 0;       ///< The first node that is not under this one.
    std::size_t leaf_end = 0;  ///< The first such leaf.
    py::object type;           ///< Null for a leaf.
    py::object keys;           ///< A list, for a dict.
  };

  void flatten(py::handle object, std::size_t parent, std::size_t position, int depth, int around);
  void match(std::size_t node, py::object other, const std::string& label, Present& out) const;
  std::string node_path(std::size_t node) const;

  std::string label_;
  py::handle wrapper_;
  std::vector<Node> nodes_;
  std::vector<std::size_t> leaf_nodes_;
  Leaves leaves_;
};

}  // namespace optimcore::bindings
