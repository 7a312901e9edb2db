// What the CPU and CUDA modules both show to Python. They trust their caller, and stay private.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "problem.h"

namespace capsule {

namespace py = pybind11;

// Each module includes this file once.
void refuse(const char* why) { throw std::runtime_error(std::string("capsule_ops: ") + why); }

template <class T>
void read(py::handle from, T& to) {
  if constexpr (std::is_enum_v<T>) {
    to = T(from.cast<int>());
  } else {
    to = from.cast<T>();
  }
}

inline void read(py::handle from, void*& to) {
  to = reinterpret_cast<void*>(from.cast<std::uintptr_t>());
}

// A shorter tuple leaves the rest as they are.
template <class T, std::size_t Size>
void read(py::handle from, T (&to)[Size]) {
  auto items = from.cast<py::tuple>();
  if (items.size() > Size) throw py::value_error("too many entries for a kernel argument");
  for (std::size_t n = 0; n < items.size(); ++n) read(items[n], to[n]);
}

// From (address, address of the tangent, strides).
inline void read(py::handle from, View& to) {
  auto parts = from.cast<py::tuple>();
  read(parts[0], to.data), read(parts[1], to.tangent), read(parts[2], to.stride);
}

// Reads the entry of that name from the dict `fields` into `p`; a missing one stays zero.
#define CAPSULE_READ(name)                                               \
  static PyObject* const name##_key = PyUnicode_InternFromString(#name); \
  if (PyObject* value = PyDict_GetItem(fields.ptr(), name##_key)) read(value, p.name)

// Runs call(workspace) without the GIL, on memory that torch allocates: allocate(bytes) -> address.
void with_workspace(const py::function& allocate, auto call) {
  void* workspace;
  read(allocate(call(nullptr)), workspace);
  py::gil_scoped_release release;
  call(workspace);
}

// choose(target, problem) returns the RoutingEntry.
void bind_routing(py::module_& module, auto choose) {
  module.attr("interface") = kInterface;
  module.def("route", [choose](const std::string& target, const py::dict& fields, bool backward,
                               const py::function& allocate) {
    Problem p{};
    CAPSULE_READ(rule);
    CAPSULE_READ(over);
    std::vector<double> schedule;
    for (py::handle value : fields["schedule"]) schedule.push_back(value.cast<double>());
    p.schedule = schedule.data();
    p.iterations = schedule.size();
    CAPSULE_READ(float64);
    CAPSULE_READ(dual);
    CAPSULE_READ(rows);
    CAPSULE_READ(map);
    CAPSULE_READ(kernel);
    CAPSULE_READ(stride);
    CAPSULE_READ(padding);
    CAPSULE_READ(C);
    CAPSULE_READ(T);
    CAPSULE_READ(J);
    CAPSULE_READ(P);
    CAPSULE_READ(K);
    CAPSULE_READ(D);
    CAPSULE_READ(shared_votes);
    CAPSULE_READ(leaky);
    CAPSULE_READ(detach_votes);
    CAPSULE_READ(accumulate);
    CAPSULE_READ(initial_coupling);
    CAPSULE_READ(cosine);
    CAPSULE_READ(squash_output);
    CAPSULE_READ(offset);
    CAPSULE_READ(root_eps);
    CAPSULE_READ(eps);
    CAPSULE_READ(variance_floor);
    CAPSULE_READ(momentum);
    CAPSULE_READ(children);
    CAPSULE_READ(weight);
    CAPSULE_READ(activation);
    CAPSULE_READ(logits);
    CAPSULE_READ(coordinates);
    CAPSULE_READ(parameters);
    CAPSULE_READ(output);
    CAPSULE_READ(couplings);
    CAPSULE_READ(saved);
    CAPSULE_READ(saved_bytes);
    CAPSULE_READ(grad_output);
    CAPSULE_READ(grad_couplings);
    CAPSULE_READ(grad_children);
    CAPSULE_READ(grad_weight);
    CAPSULE_READ(grad_activation);
    CAPSULE_READ(grad_logits);
    CAPSULE_READ(grad_parameters);
    CAPSULE_READ(workers);
    CAPSULE_READ(room);
    CAPSULE_READ(device);
    CAPSULE_READ(stream);
    RoutingEntry* entry = choose(target, p);
    with_workspace(allocate, [&](void* workspace) { return entry(p, backward, workspace); });
  });
}

}  // namespace capsule
