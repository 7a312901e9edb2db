"""The smallNORB experiments of "Matrix Capsules with EM Routing", each ending in a table."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from capsule_models import trainer
from capsule_models.classifier import Classifier, accuracy
from capsule_models.errors import ModelsError
from capsule_models.recipes import RECIPES, configure
from capsule_models.run import Run
from capsule_models.tables import print_table
from capsule_models.world import World

_VARIED = ("iterations", "pose", "loss", "coordinates")
ABLATIONS = {  # the values of _VARIED -> the paper's test error
    (1, "matrix", "spread", True): 0.097,
    (2, "matrix", "spread", True): 0.022,
    (3, "matrix", "spread", True): 0.018,
    (5, "matrix", "spread", True): 0.039,
    (3, "vector", "spread", True): 0.029,
    (3, "matrix", "spread", False): 0.026,
    (3, "vector", "spread", False): 0.032,
    (3, "matrix", "margin", True): 0.032,
    (3, "matrix", "cross-entropy", True): 0.058,
}
VIEWPOINTS = {  # the paper's test error on familiar and on novel viewpoints
    "azimuth": {"cnn": (0.037, 0.2), "matrix-caps": (0.037, 0.135)},
    "elevation": {"cnn": (0.043, 0.178), "matrix-caps": (0.043, 0.123)},
}


def run_experiment(
    name: str, out: Path, settings: Mapping[str, Any], resume: bool, world: World
) -> None:
    """Each model trains as an ordinary run, in a folder of its own under `out`."""
    fixed = _VARIED if name == "ablations" else ("split",)
    if clashes := [key for key in fixed if key in settings]:
        raise ModelsError(f"the {name} experiment sets {', '.join(clashes)} itself")
    settings = {"dataset": "smallnorb", **settings}
    configure("matrix-caps", settings)  # refuse a bad setting before anything trains
    if name == "ablations":
        _ablations(out, settings, resume, world)
    else:
        _viewpoints(name, out, {**settings, "split": name}, resume, world)


def _ablations(out: Path, settings: dict[str, Any], resume: bool, world: World) -> None:
    rows = []
    for values, paper in ABLATIONS.items():
        iterations, pose, loss, coordinates = values
        folder = out / f"{iterations}-{pose}-{loss}{'' if coordinates else '-no-coordinates'}"
        variant = {**settings, **dict(zip(_VARIED, values, strict=True))}
        _, last = _train("matrix-caps", folder, variant, resume, world)
        errors = f"{1 - last['test_accuracy']:.1%}", f"{paper:.1%}"
        rows.append((iterations, pose, loss, "yes" if coordinates else "no", last["step"], *errors))
    if world.is_main:
        print_table((*_VARIED, "steps", "test error", "paper"), rows)


def _viewpoints(name: str, out: Path, settings: dict[str, Any], resume: bool, world: World) -> None:
    """As in the paper, the capsules stop once they equal the CNN on familiar viewpoints."""
    capsules_only = RECIPES["matrix-caps"].network.keys() | RECIPES["matrix-caps"].objective.keys()
    shared = {key: value for key, value in settings.items() if key not in capsules_only}
    runs = {"cnn": _train("cnn", out / "cnn", shared, resume, world)}
    goal = runs["cnn"][1]["test_accuracy"]

    def level(line: trainer.Line) -> bool:
        return line.get("test_accuracy", -1) >= goal

    runs["matrix-caps"] = _train("matrix-caps", out / "matrix-caps", settings, resume, world, level)
    data = trainer.load_data(runs["cnn"][0].config)
    assert data.novel is not None
    rows = []
    for model, (task, last) in runs.items():
        errors = 1 - last["test_accuracy"], 1 - accuracy(task.confusion(data.novel))
        rows.append((model, last["step"], *(f"{e:.1%}" for e in errors + VIEWPOINTS[name][model])))
    if world.is_main:
        if data.note:
            print(data.note)
        if not level(runs["matrix-caps"][1]):
            print("The capsules did not equal the CNN on familiar viewpoints within this budget.")
        errors_on = ("familiar error", "novel error", "paper: familiar", "paper: novel")
        print_table(("model", "steps", *errors_on), rows)


def _train(
    model: str,
    folder: Path,
    settings: Mapping[str, Any],
    resume: bool,
    world: World,
    until: Callable[[trainer.Line], bool] | None = None,
) -> tuple[Classifier, trainer.Line]:
    """The trained task, and the last line of its metrics."""
    if world.is_main:
        print(folder, flush=True)
    task = trainer.train(model, folder, settings, resume=resume, world=world, until=until)
    assert isinstance(task, Classifier)
    return task, world.from_main(Run(folder).read_metrics()[-1] if world.is_main else {})
