"""Runs saved in format 1 must open in every later version. Never regenerate them."""

import json
from pathlib import Path

import pytest
import torch

from capsule_models import trainer
from capsule_models.data import Images
from capsule_models.run import Run, read_tensors
from capsule_models.stepper import Stepper

STORED = Path(__file__).parent / "format1"
PIXELS = (torch.arange(2 * 14 * 14) ** 2 % 251).byte().view(2, 1, 14, 14)


@pytest.mark.parametrize("model", ["capsnet", "matrix-caps", "cnn"])
def test_a_stored_run_predicts_the_same_and_can_go_on(model):
    task = trainer.load(STORED / model, "cpu")
    expected = torch.tensor(json.loads((STORED / "scores.json").read_text())[model])
    torch.testing.assert_close(task.predict(PIXELS), expected, rtol=1e-3, atol=1e-5)

    state, step = read_tensors(Run(STORED / model).checkpoint)
    stepper = Stepper(task, Images(PIXELS, torch.tensor([0, 1])))
    stepper.load_state(state)
    torch.testing.assert_close(stepper.state(), state, rtol=0, atol=0)
    assert stepper(step)["loss"] > 0
