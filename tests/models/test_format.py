"""Runs saved in each format must open in every later version. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from capsule_models import trainer
from capsule_models.gan import samples
from capsule_models.gan.task import GAN
from capsule_models.run import Run, read_tensors
from capsule_models.stepper import Stepper
from capsule_models.world import World

HERE = Path(__file__).parent
RUNS = sorted(path.parent for path in HERE.glob("format*/*/config.json"))
PIXELS = (torch.arange(2 * 14 * 14) ** 2 % 251).byte().view(2, 1, 14, 14)


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: str(folder.relative_to(HERE)))
def test_a_stored_run_gives_the_same_and_can_go_on(folder, tmp_path):
    task = trainer.load(folder, "cpu")
    expected = torch.tensor(json.loads((folder.parent / "scores.json").read_text())[folder.name])
    if isinstance(task, GAN):
        torch.testing.assert_close(
            task.sample(2).pixels[:, 0, 7] / 255, expected, rtol=0, atol=5e-3
        )
    else:
        torch.testing.assert_close(task.predict(PIXELS), expected, rtol=1e-3, atol=1e-5)

    state, step = read_tensors(Run(folder).checkpoint)
    stepper = Stepper(task, trainer.load_data(task.config).train)
    stepper.load_state(state)
    torch.testing.assert_close(stepper.state(), state, rtol=0, atol=0)
    copy = Run(shutil.copytree(folder, tmp_path / "run"))
    settings, world = {"steps": step + 1}, World(torch.device("cpu"))
    trainer.train(folder.name, copy.folder, settings, resume=True, world=world)
    assert copy.read_metrics()[:-1] == Run(folder).read_metrics()


def test_stored_samples_open():
    assert len(RUNS) == 6
    ((seen, pixels),) = samples.kept(Run(HERE / "format2" / "conditional-capsule-gan"))
    assert (seen, pixels.shape) == (480, (1000, 1, 14, 14))
