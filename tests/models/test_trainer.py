import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from capsule_models import recipes, trainer
from capsule_models.classifier import Classifier
from capsule_models.errors import ModelsError
from capsule_models.run import Run, read_tensors
from capsule_models.stepper import Diverged, Stepper
from capsule_models.task import Subject
from capsule_models.world import World

from .support import TINY, contents, flags, write_folder

CPU = World(torch.device("cpu"))
SHORT = {"steps": 6, "batch_size": 7, "log_every": 2, "eval_every": 4, "warmup": 0}


@pytest.fixture
def train(image_root):
    def run(model, out, resume=False, **settings):
        data = {"dataset": "folder", "data_dir": str(image_root)}
        settings = {**data, **SHORT, **TINY[model], **settings}
        return trainer.train(model, out, settings, resume=resume, world=CPU)

    return run


def weights(folder):
    return read_tensors(Run(folder).checkpoint)[0]


def test_capsnet_learns_the_digits(digits_run):
    last = Run(digits_run).read_metrics()[-1]
    assert last["epoch"] == 5
    assert last["test_accuracy"] > 0.9


@pytest.mark.parametrize("model", TINY)
def test_an_extended_run_equals_a_long_one(train, tmp_path, model):
    train(model, tmp_path / "long")
    train(model, tmp_path / "extended", steps=4)
    train(model, tmp_path / "extended", resume=True)
    assert contents(tmp_path / "extended") == contents(tmp_path / "long")
    train(model, tmp_path / "other", seed=1)
    assert Run(tmp_path / "other").read_metrics() != Run(tmp_path / "long").read_metrics()


# The config and the log; then three lines, each with two files; and a GAN's two sets of samples.
@pytest.mark.parametrize(("model", "files"), [("cnn", 2 + 3 * 3), ("capsule-gan", 2 + 3 * 3 + 4)])
def test_resume_after_a_kill_at_every_write(train, tmp_path, monkeypatch, model, files):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", -1)
    train(model, tmp_path / "whole")

    class Killed(BaseException):
        pass

    for moment in itertools.count():
        out, writes, replace, log = tmp_path / str(moment), itertools.count(), Path.replace, Run.log

        def dying_replace(partial, path, writes=writes, moment=moment, replace=replace):
            if next(writes) == moment:
                shutil.copy(partial, partial.with_name(".left.partial"))  # as SIGKILL leaves it
                raise Killed
            return replace(partial, path)

        def dying_log(run, line, writes=writes, moment=moment, log=log):
            if next(writes) == moment:
                with run.metrics.open("a") as file:
                    file.write('{"step": ')
                raise Killed
            log(run, line)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying_replace)
            patch.setattr(Run, "log", dying_log)
            try:
                train(model, out)
                break
            except Killed:
                pass
        train(model, out, resume=True)
        assert contents(out) == contents(tmp_path / "whole"), moment
    assert moment == files


def test_resume_after_sigkill(train, tmp_path, image_root):
    settings = {**SHORT, **TINY["cnn"], "steps": 10**6, "data_dir": image_root}
    command = [sys.executable, "-m", "capsule_models", "train", "cnn", "--dataset=folder"]
    run = Run(tmp_path / "killed")
    threads = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    command += ["--device=cpu", f"--out={run.folder}", *flags(settings)]
    with subprocess.Popen(command, env=threads, stdout=subprocess.DEVNULL) as process:
        try:
            while not run.checkpoint.exists():
                assert process.poll() is None
                time.sleep(0.01)
            with pytest.raises(ModelsError, match="another process"), run.claim(resume=True):
                pass
        finally:
            process.kill()
    steps = read_tensors(run.checkpoint)[1] + 8
    train("cnn", run.folder, resume=True, steps=steps)
    train("cnn", tmp_path / "whole", steps=steps)
    assert contents(run.folder) == contents(tmp_path / "whole")


def test_nothing_is_overwritten(train, tmp_path):
    out = tmp_path / "run"
    train("cnn", out)
    before = contents(out)
    other_images = write_folder(tmp_path / "images")
    next(other_images.glob("*/0.png")).unlink()
    for message, settings in {
        "already has a run": {},
        "its seed is 0, not 1": {"resume": True, "seed": 1},
        "past the 2 asked for": {"resume": True, "steps": 2},
        "not those that": {"resume": True, "data_dir": str(other_images)},
    }.items():
        with pytest.raises(ModelsError, match=message):
            train("cnn", out, **settings)
    with pytest.raises(ModelsError, match="its model is cnn, not capsnet"):
        trainer.train("capsnet", out, {}, resume=True)
    trainer.train("cnn", out, {}, resume=True, world=CPU)  # finished, and its settings are its own
    assert contents(out) == before

    Run(out).checkpoint.unlink()
    with pytest.raises(ModelsError, match=r"checkpoint\.safetensors is missing"):
        train("cnn", out, resume=True)
    with pytest.raises(ModelsError, match="neither a run nor empty"):
        train("cnn", tmp_path, resume=True)


@pytest.mark.parametrize(
    ("what", "spoil"),
    [
        ("loss", lambda loss: loss * torch.nan),
        ("gradient norm", lambda loss: (loss - loss.detach()).sqrt()),  # 0, with infinite slope
    ],
)
def test_divergence_keeps_the_last_good_checkpoint(train, tmp_path, monkeypatch, what, spoil):
    train("cnn", tmp_path / "good", steps=4)
    loss = Classifier.loss

    def failing(self, batch, step):
        figures = loss(self, batch, step)
        return {**figures, "loss": spoil(figures["loss"])} if step == 5 else figures

    monkeypatch.setattr(Classifier, "loss", failing)
    with pytest.raises(Diverged, match=f"the {what} is not finite .* at step 6.* keeps step 4"):
        train("cnn", tmp_path / "bad")
    for name in ("checkpoint.safetensors", "model.safetensors"):
        assert contents(tmp_path / "bad")[name] == contents(tmp_path / "good")[name]


@pytest.mark.parametrize("model", TINY)
def test_bf16_is_used_and_close(train, tmp_path, model):
    losses = []
    for precision in ("fp32", "bf16"):
        train(model, tmp_path / precision, precision=precision, steps=2)
        line = Run(tmp_path / precision).read_metrics()[-1]
        losses.append(line.get("loss") or line["critic_loss"])
    assert losses[0] != losses[1]
    assert losses[1] == pytest.approx(losses[0], rel=0.1)
    stored = weights(tmp_path / "bf16").values()
    assert {x.dtype for x in stored if x.is_floating_point()} == {torch.float32}


def test_an_epoch_shows_every_image_in_a_new_order():
    config = recipes.configure("cnn", {**TINY["cnn"], "batch_size": 100})
    data = trainer.load_data(config)
    stepper = Stepper(recipes.build(config, Subject.of(data), CPU), data.train)
    steps = stepper.steps_per_epoch
    first, second = (
        torch.cat([stepper.indices(e * steps + i) for i in range(steps)]) for e in (0, 1)
    )
    assert set(first.tolist()) == set(second.tolist()) == set(range(len(data.train)))
    assert not first.equal(second)


def test_weights_are_a_plain_state_dict(digits_run):
    network = trainer.load(digits_run, "cpu").averaged
    torch.testing.assert_close(load_file(Run(digits_run).weights), network.state_dict())


@pytest.mark.parametrize("name", ["config.json", "checkpoint.safetensors", "model.safetensors"])
def test_a_damaged_file_is_named(digits_run, tmp_path, name):
    out = shutil.copytree(digits_run, tmp_path / "run")
    (out / name).write_bytes((out / name).read_bytes()[:-9])
    with pytest.raises(ModelsError, match=name):
        trainer.load(out)
        trainer.train("capsnet", out, {}, resume=True)


def test_a_newer_format_is_refused(digits_run, tmp_path):
    run = Run(shutil.copytree(digits_run, tmp_path / "run"))
    run.config.write_text(json.dumps({**json.loads(run.config.read_text()), "format": 99}))
    with pytest.raises(ModelsError, match="format 99"):
        trainer.load(run.folder)


def torchrun(*args):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    env = {**os.environ, **loopback, "OMP_NUM_THREADS": "1"}
    subprocess.run([*launcher, *address, *map(str, args)], check=True, env=env, timeout=600)


def assert_same_run(one, two):
    torch.testing.assert_close(weights(two), weights(one), atol=2e-4, rtol=1e-3)
    for a, b in zip(Run(one).read_metrics(), Run(two).read_metrics(), strict=True):
        assert b == pytest.approx(a, rel=1e-3, abs=1e-5)


def test_two_processes_equal_one(train, tmp_path):
    """They resume a run of one process, and their shares of the batch of 7 are unequal."""
    train("capsnet", tmp_path / "one", reconstruction=True, steps=10)
    train("capsnet", tmp_path / "two", reconstruction=True, steps=4)
    command = "-m capsule_models train capsnet --device cpu --resume --steps 10 --out"
    torchrun(*command.split(), tmp_path / "two")
    assert_same_run(tmp_path / "one", tmp_path / "two")


@pytest.mark.parametrize("model", ["matrix-caps", "conditional-capsule-gan"])
def test_two_processes_share_their_batch_norm(train, tmp_path, model):
    """The GAN also has two optimisers, noise and a gradient penalty."""
    # Adam's first steps are the gradients' signs, which rounding can flip where they are near 0.
    train(model, tmp_path / "one", steps=2, learning_rate=1e-5)
    config = Run(tmp_path / "one").read_config()[0].settings()
    del config["model"], config["epochs"]
    given = {name: json.dumps(value) for name, value in config.items()}
    torchrun(
        "-m",
        "capsule_models",
        "train",
        model,
        "--device=cpu",
        "--out",
        tmp_path / "two",
        *flags(given),
    )
    for run in "one", "two":
        assert len(Run(tmp_path / run).read_metrics()) == 1
    one, two = (weights(tmp_path / run) for run in ("one", "two"))
    gradients = [name for name in one if name.endswith("exp_avg")]
    largest = max(one[name].abs().max() for name in gradients)
    for name in gradients:
        torch.testing.assert_close(two[name], one[name], atol=2e-3 * largest, rtol=1e-2, msg=name)
    torch.testing.assert_close(
        *(load_file(Run(tmp_path / run).weights) for run in ("one", "two")), atol=1e-3, rtol=1e-2
    )


def test_a_test_sample_is_the_same_for_every_seed():
    first, second = (
        trainer.load_data(recipes.configure("cnn", {"test_images": 50, "seed": seed})).test
        for seed in (0, 1)
    )
    assert len(first) == 50
    assert first.pixels.equal(second.pixels)
