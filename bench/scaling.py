"""Time and memory at ten times the rows, children and parents: `python -m bench.scaling`."""

from dataclasses import replace

import torch

from capsule_models.tables import print_table

from . import machine
from .case import Case
from .catalogue import CATALOGUE
from .workloads import Dense, Matrix, Workload


def measure(workload: Workload, batch: int, device: str) -> tuple[float, int]:
    case = Case(workload, "train", batch, device)
    step = case.step(case.call("ours"))
    peak = machine.peak_memory(step, device)[0]
    return min(machine.seconds(step, device) for _ in range(3)), peak


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dense, matrix = CATALOGUE["capsnet"], CATALOGUE["em-conv1"]
    assert isinstance(dense, Dense) and isinstance(matrix, Matrix)
    I, J, K, D = dense.sizes
    rows = []
    for usual, children, parents in (
        (dense, replace(dense, sizes=(10 * I, J, K, D)), replace(dense, sizes=(I, 10 * J, K, D))),
        (
            matrix,
            replace(matrix, types=10 * matrix.types),
            replace(matrix, parents=10 * matrix.parents),
        ),
    ):
        batch = (device == "cpu" and usual.cpu_batch) or usual.batch
        seconds, peak = measure(usual, batch, device)
        larger = (usual, 10 * batch), (children, batch), (parents, batch)
        found = (measure(*case, device) for case in larger)
        rows.append((usual.name, *(f"{t / seconds:.1f}×, {m / peak:.1f}×" for t, m in found)))
    print("Time and peak memory (gradients included) of forward + backward, over the usual size's")
    print_table(("workload", "10× rows", "10× children", "10× parents"), rows)


if __name__ == "__main__":
    main()
