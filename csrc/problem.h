// What Python hands to a kernel: plain pointers, sizes and strides. Nothing here is checked.
#pragma once

#include <cstddef>
#include <cstdint>

namespace capsule {

using Index = std::int64_t;

// Raised with every change to this file or to the saved state's size, so that Python can refuse a
// stale binary and torch.compile a stale graph.
constexpr int kInterface = 4;

// The saved state holds a multiple of this many rows, so its size is the same on every device.
constexpr int kRowPadding = 16;

// A tensor, absent if `data` is null. Strides count elements; a tensor with rows has three row
// axes first. In a dual pass, `tangent` has the same strides, and is null for a tangent of 0.
struct View {
  void* data;
  void* tangent;
  Index stride[6];
};

enum class RuleName { dynamic, em };

// The axis of the softmax. `windows` is `parents`, joined across every row that holds the child.
enum class Over { parents, children, windows };

// A length that is linear in H, the number of entries in a vote.
struct Fields {
  int per_entry, extra;
};

// Each row is a window on a map of C children a position. A dense layer is the 1x1 window.
struct Problem {
  RuleName rule;
  bool float64;
  bool dual;  // outputs and gradients receive their tangents in place of their values

  Index rows[3];
  Index map[2];
  int kernel[2], stride[2], padding[2];
  int C, T, J, P, K, D;
  bool shared_votes;  // CPU only: the weight is [T, 1, K, D], so every parent gets the same vote

  int iterations;
  Over over;
  bool leaky, detach_votes, accumulate;
  double initial_coupling;  // negative: the first couplings come from the softmax
  bool cosine, squash_output;
  double offset, root_eps;  // of the squash
  double eps, variance_floor, momentum;
  const double* schedule;  // [iterations], on the host

  View children;     // [rows[0], *map, C, P*K], or with no weight the votes [*rows, C, J, P*D]
  View weight;       // [T, J, K, D]; for a GPU, contiguous and aligned to 16 bytes
  View activation;   // [rows[0], *map, C]
  View logits;       // [*rows, I, J]
  View coordinates;  // [I, P*D], constant
  View parameters;   // [J, Rule::kParameters]
  View output;       // [*rows, J, Rule::kOutputs]
  View couplings;    // [*rows, I, J]; a dual pass fills both its value and its tangent
  void* saved;       // written by forward for backward; with none, backward runs forward again
  std::size_t saved_bytes;

  // Each is shaped like its namesake, but grad_parameters, which has row axes. grad_weight has no
  // gaps. Those of children and activation start as zeros on a map, where windows may overlap or
  // leave gaps.
  View grad_output, grad_couplings;
  View grad_children, grad_weight, grad_activation, grad_logits, grad_parameters;

  int workers;  // threads, or multiprocessors
  Index room;   // the bytes in which a CPU may keep votes between sweeps
  int device;
  void* stream;
};

// Throws. It is compiled for the baseline only, as it needs the standard library.
[[noreturn]] void refuse(const char* why);

// With a null workspace an entry point only returns the bytes that it needs.
using RoutingEntry = std::size_t(const Problem&, bool backward, void* workspace);

// The stand-alone squash along the middle axis of contiguous tensors [outer, size, inner]. It fills
// `grad_x` if there is a `grad`, and `output` if that is there. With a `tangent` of x, both receive
// their tangents.
struct SquashProblem {
  int workers;
  Index outer;
  int size;
  Index inner;
  double offset, root_eps;
  void *x, *tangent, *grad, *grad_x, *output;
};

using SquashEntry = std::size_t(const SquashProblem&, void* workspace);

// The stand-alone votes [N, I, J, P, D], from pose [N, I, P, K] and weight [T, J, K, D].
struct VotesProblem {
  int workers;
  Index N, I, T, J, P, K, D;
  void *pose, *weight, *votes;  // contiguous
};

using VotesEntry = void(const VotesProblem&);

}  // namespace capsule
