#include "bindings/python/tree.h"

#include <algorithm>
#include <span>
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

/// The first index from `from` on whose entry is not None, or else one that is past the end.
std::size_t next_present(py::handle sequence, std::size_t from) {
  PyObject** items = PySequence_Fast_ITEMS(sequence.ptr());
  const auto is_present = [](PyObject* item) { return item != Py_None; };
  return std::find_if(items + from, items + std::max(from, length(sequence)), is_present) - items;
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
  flatten(root, kNoParent, 0, 0, -1);
}

void Tree::flatten(py::handle object, std::size_t parent, std::size_t position, int depth,
                   int around) {
  if (depth > kMaxDepth) {
    throw py::value_error(label_ + " contains itself, or nests more than " +
                          std::to_string(kMaxDepth) + " deep");
  }
  if (wrapper_ && py::isinstance(object, wrapper_)) {
    const auto index = static_cast<int>(wrappers.size());
    wrappers.emplace_back(py::reinterpret_borrow<py::object>(object), around);
    return flatten(py::getattr(object, "params"), parent, position, depth + 1, index);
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
      flatten(keys ? py::object(object[entry(keys, i)]) : entry(object, i), node, i, depth + 1,
              around);
    }
  } else {
    leaf_nodes_.push_back(node);
    if (wrapper_) membership.push_back(around);
    leaves_.push_back(py::reinterpret_borrow<py::object>(object));
  }
  nodes_[node].end = nodes_.size();
  nodes_[node].leaf_end = leaves_.size();
}

void Tree::append(const Tree& list) {
  const std::size_t shift = nodes_.size() - 1;
  for (Node node : std::span(list.nodes_).subspan(1)) {
    if (node.parent == 0) node.position += nodes_[0].children;
    if (node.parent != 0) node.parent += shift;
    node.end += shift;
    node.leaf_end += leaves_.size();
    nodes_.push_back(std::move(node));
  }
  for (const std::size_t node : list.leaf_nodes_) leaf_nodes_.push_back(node + shift);
  leaves_.insert(leaves_.end(), list.leaves_.begin(), list.leaves_.end());
  nodes_[0].children += list.nodes_[0].children;
  nodes_[0].end = nodes_.size();
  nodes_[0].leaf_end = leaves_.size();
}

Tree::Present Tree::match(py::handle other, const std::string& label) const {
  Present present;
  if (nodes_[0].type || !other.is_none())
    match(0, py::reinterpret_borrow<py::object>(other), label, present);
  return present;
}

void Tree::match(std::size_t node, py::object other, const std::string& label, Present& out) const {
  const Node& own = nodes_[node];
  const auto must = [&](const std::string& what) {
    return label + node_path(node) + " must " + what;
  };
  if (!own.type) return void(out.emplace_back(own.leaf_end - 1, std::move(other)));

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
  const bool flat_list = !own.keys && own.end == node + 1 + own.children;
  for (std::size_t i = 0, child = node + 1; i < own.children; ++i, child = nodes_[child].end) {
    if (flat_list) {
      i = next_present(other, i);
      if (i >= own.children) return;
      child = node + 1 + i;
    }
    py::object part = own.keys ? py::object(other[entry(own.keys, i)]) : entry(other, i);
    if (!part.is_none()) match(child, std::move(part), label, out);
  }
}

py::object Tree::rebuild(const Leaves& leaves, std::size_t node) const {
  const Node& own = nodes_[node];
  if (!own.type) return leaves.at(own.leaf_end - 1);
  py::list children;
  for (std::size_t child = node + 1; child < own.end; child = nodes_[child].end) {
    children.append(rebuild(leaves, child));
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

std::string Tree::node_path(std::size_t node) const {
  const Node& own = nodes_[node];
  if (own.parent == kNoParent) return "";
  const py::object& keys = nodes_[own.parent].keys;
  const std::string key =
      keys ? std::string(py::repr(entry(keys, own.position))) : std::to_string(own.position);
  return node_path(own.parent) + "[" + key + "]";
}

}  // namespace optimcore::bindings
