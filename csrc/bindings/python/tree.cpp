#include "bindings/python/tree.h"

#include <utility>

namespace optimcore::bindings {
namespace {

constexpr int kMaxDepth = 100;

bool is_sequence(py::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

std::size_t length(py::handle sequence) { return PySequence_Fast_GET_SIZE(sequence.ptr()); }

/// A list can shrink while it is walked, whenever Python code gets to run.
py::object entry(py::handle sequence, std::size_t index) {
  if (index >= length(sequence)) throw py::value_error("a list changed while it was being read");
  return py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(sequence.ptr(), index));
}

py::object keys_of(py::handle dict) { return py::list(py::iter(dict)); }

}  // namespace

std::string type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

Tree::Tree(py::handle root, std::string label, py::handle wrapper)
    : label_(std::move(label)), wrapper_(wrapper) {
  const std::size_t expected = is_sequence(root) ? length(root) : 0;
  nodes_.reserve(expected + 1);
  leaf_nodes_.reserve(expected);
  leaves_.reserve(expected);
  flatten(root, kNoParent, 0, 0);
}

void Tree::flatten(py::handle object, std::size_t parent, std::size_t position, int depth) {
  if (depth > kMaxDepth) {
    throw py::value_error(label_ + " contains itself, or nests more than " +
                          std::to_string(kMaxDepth) + " deep");
  }
  if (wrapper_ && py::isinstance(object, wrapper_)) {
    const std::size_t index = wrapped_.size();
    wrapped_.push_back({py::reinterpret_borrow<py::object>(object), leaves_.size(), 0});
    flatten(py::getattr(object, "params"), parent, position, depth + 1);
    wrapped_[index].end = leaves_.size();
    return;
  }
  const std::size_t node = nodes_.size();
  nodes_.emplace_back().parent = parent;
  nodes_[node].position = position;
  if (is_sequence(object) || PyDict_Check(object.ptr())) {
    const py::object keys = is_sequence(object) ? py::object() : keys_of(object);
    const std::size_t children = length(keys ? py::handle(keys) : object);
    nodes_[node].type = py::type::of(object);
    nodes_[node].keys = keys;
    nodes_[node].children = children;
    for (std::size_t i = 0; i < children; ++i) {
      flatten(keys ? py::object(object[entry(keys, i)]) : entry(object, i), node, i, depth + 1);
    }
  } else {
    leaf_nodes_.push_back(node);
    leaves_.push_back(py::reinterpret_borrow<py::object>(object));
  }
  nodes_[node].end = nodes_.size();
  nodes_[node].leaf_end = leaves_.size();
}

Leaves Tree::match(py::handle other, const std::string& label) const {
  Leaves leaves;
  leaves.reserve(leaves_.size());
  match(0, py::reinterpret_borrow<py::object>(other), label, leaves);
  return leaves;
}

void Tree::match(std::size_t node, py::object other, const std::string& label, Leaves& out) const {
  const Node& own = nodes_[node];
  const auto must = [&](const std::string& what) {
    return label + node_path(node) + " must " + what;
  };
  if (!own.type) return out.push_back(std::move(other));
  if (other.is_none() && node > 0) return out.resize(own.leaf_end, py::none());

  if (own.keys) {
    if (!PyDict_Check(other.ptr()))
      throw py::type_error(must("be a dict, got " + type_name(other)));
    for (const py::handle key : own.keys) {
      if (!other.contains(key))
        throw py::value_error(must("have the key " + std::string(py::repr(key))));
    }
    if (py::len(other) != own.children) {
      const py::object extra = py::set(other) - py::set(own.keys);
      throw py::value_error(must("not have the keys " + std::string(py::repr(extra))));
    }
  } else if (!is_sequence(other)) {
    throw py::type_error(must("be a list or tuple, got " + type_name(other)));
  } else if (length(other) != own.children) {
    throw py::value_error(must("have " + std::to_string(own.children) + " entries, got " +
                               std::to_string(length(other))));
  }
  for (std::size_t i = 0, child = node + 1; i < own.children; ++i, child = nodes_[child].end) {
    match(child, own.keys ? py::object(other[entry(own.keys, i)]) : entry(other, i), label, out);
  }
}

py::object Tree::rebuild(const Leaves& leaves) const { return rebuild(0, leaves); }

py::object Tree::rebuild(std::size_t node, const Leaves& leaves) const {
  const Node& own = nodes_[node];
  if (!own.type) return leaves.at(own.leaf_end - 1);
  py::list children;
  for (std::size_t child = node + 1; child < own.end; child = nodes_[child].end) {
    children.append(rebuild(child, leaves));
  }
  const auto* type = reinterpret_cast<PyTypeObject*>(own.type.ptr());
  if (own.keys) {
    // Other subclasses of dict may need arguments that only their authors know.
    const py::object dict = type == &PyODict_Type ? own.type() : py::dict();
    for (std::size_t i = 0; i < own.children; ++i) dict[entry(own.keys, i)] = children[i];
    return dict;
  }
  if ((type->tp_flags & Py_TPFLAGS_LIST_SUBCLASS) != 0) return children;
  return py::hasattr(own.type, "_make") ? own.type.attr("_make")(children) : py::tuple(children);
}

std::string Tree::path(std::size_t leaf) const { return node_path(leaf_nodes_.at(leaf)); }

std::string Tree::node_path(std::size_t node) const {
  const Node& own = nodes_[node];
  if (own.parent == kNoParent) return "";
  const py::object& keys = nodes_[own.parent].keys;
  const std::string key =
      keys ? std::string(py::repr(entry(keys, own.position))) : std::to_string(own.position);
  return node_path(own.parent) + "[" + key + "]";
}

}  // namespace optimcore::bindings
