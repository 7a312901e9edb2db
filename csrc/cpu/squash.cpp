// The stand-alone squash. Compiled once for each CAPSULE_TARGET and CAPSULE_SCALAR.
#include "rules/squash.h"

#include "cpu/runs.h"
#include "cpu/threads.h"
#include "engine/job.h"

namespace capsule::CAPSULE_TARGET {

template <class Scalar>
std::size_t squash(const SquashProblem& p, void* workspace) {
  constexpr int L = CAPSULE_VECTOR_BYTES / sizeof(Scalar);
  using N = Lanes<Scalar, L>;
  const Index groups = ceil_div(p.rows[0] * p.rows[1] * p.rows[2], L);
  const int workers = groups * L * p.size < 1 << 15 ? 1 : least<Index>(p.workers, groups);
  const Index each = 2 * Index(p.size) + 8;  // the spare ones part two threads' cache lines
  Arena arena{workspace};
  N* scratch = arena.take<N>(workers * each);
  if (!workspace) return arena.used;

  in_parallel(workers, groups, [&](Index g, int worker) {
    const Rows<L> rows(p.rows, g);
    N *x = scratch + worker * each, *grad = x + p.size;
    auto read = [&](const View& view, N* to) {
      read_run(static_cast<const Scalar*>(view.data), rows.in(view), Run{0, view.stride[3], p.size},
               [to](int h, N value) { to[h] = value; });
    };
    auto entry = [x](int h) { return x[h]; };
    read(p.x, x);
    const Scaling<N> scaling = squashing<N>(p.size, entry, p.offset, p.root_eps);
    if (p.grad.data) {
      read(p.grad, grad);
      scaling.adjoint(
          p.size, entry, [grad](int h) { return grad[h]; }, [x](int h, N d) { x[h] = d; });
    } else {
      for (int h = 0; h < p.size; ++h) x[h] = scaling(x[h]);
    }
    write_run(static_cast<Scalar*>(p.result.data), rows.real_in(p.result),
              Run{0, p.result.stride[3], p.size}, false, entry);
  });
  return arena.used;
}

template SquashEntry squash<CAPSULE_SCALAR>;

}  // namespace capsule::CAPSULE_TARGET
