"""The GANs' networks and losses, and their commands."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from capsule_models import recipes, trainer
from capsule_models.data import Images
from capsule_models.gan.critics import ROUTINGS, CapsuleCritic, ConvCritic
from capsule_models.gan.generator import Generator
from capsule_models.task import Subject
from capsule_models.world import World
from capsule_ops import margin_loss
from capsule_ops.kernels import backends
from capsule_ops.nn import use_reference

from ..ops.contract import Backend
from .support import TINY, cli, flags, write_celeba

CPU = World(torch.device("cpu"))
DIGITS = Subject(1, list("0123456789"), 0)


def build(model, **settings):
    return recipes.build(recipes.configure(model, settings), DIGITS, CPU)


def draw(task, count=6):
    size = task.config.pipeline.size
    pixels = torch.randint(256, (count, 1, size, size), dtype=torch.uint8)
    return task.draw(Images(pixels, torch.arange(count)), torch.Generator().manual_seed(0))


def parameters(module):
    return sum(p.numel() for p in module.parameters())


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("conditional", [False, True])
def test_the_critics_loss_and_gradients_equal_the_float64_references(
    monkeypatch, routing, conditional
):
    task = build("conditional-" * conditional + "capsule-gan", routing=routing, generator_width=2)
    critic, batch = task.model.critic, draw(task)
    with torch.no_grad():  # long enough votes that the couplings are far from even
        critic.primary.conv.weight.mul_(4)
        critic.realness.weight.mul_(3)
    exact = use_reference(copy.deepcopy(task.model).double())
    backend = Backend("cpu", backends.cpu)
    monkeypatch.setattr(backends, "cpu", backend.kernels)
    loss = task.critic_loss(batch, 0)["critic_loss"]
    gradients = torch.autograd.grad(loss, list(critic.parameters()))
    assert ("double backward" in backend.ran) == (routing != "literal")

    # The paper's loss, a sample at a time.
    backend.ran.clear()
    real, labels, objective = batch["real"].double(), batch["labels"], task.config.objective
    fake = exact.generator(batch["critic_noise"].double(), labels).detach()
    want = exact.critic(fake).mean() - exact.critic(real).mean()
    for x, y, mix in zip(real, fake, batch["mix"].double(), strict=True):
        between = (mix * x + (1 - mix) * y)[None].requires_grad_()
        (slope,) = torch.autograd.grad(exact.critic(between), between, create_graph=True)
        want = want + objective["penalty"] * (slope.norm() - 1) ** 2 / len(real)
    for images in (real, fake) if conditional else ():
        lengths = exact.critic.classes(exact.critic.features(images)).norm(dim=-1)
        want = want + objective["class_weight"] * margin_loss(lengths, labels)
    wanted = torch.autograd.grad(want, list(exact.critic.parameters()))
    assert not backend.ran
    assert loss.item() == pytest.approx(want.item(), rel=1e-4)
    for found, expected in zip(gradients, wanted, strict=True):
        assert (found - expected).abs().max() < 2e-4 * expected.abs().max()


@pytest.mark.parametrize("routing", ROUTINGS)
def test_only_the_literal_critic_does_not_route(routing):
    critic = CapsuleCritic(channels=4, primary_types=2, routing=routing)
    _, couplings = critic.realness(torch.randn(2, 72, 8) / 3, return_couplings=True)
    assert bool(couplings.std() > 1e-4) == (routing != "literal")


def test_the_generator_raises_the_score_and_draws_the_class():
    task = build("conditional-capsule-gan", **TINY["conditional-capsule-gan"])
    critic, batch = task.model.critic, draw(task)
    features = critic.features(task.model.generator(batch["generator_noise"], batch["labels"]))
    want = 10 * critic.class_loss(features, batch["labels"]) - critic.score(features).mean()
    torch.testing.assert_close(task.generator_loss(batch, 0)["generator_loss"], want)


def test_the_paper_preset_has_the_papers_sizes():
    players = build("conditional-capsule-gan", preset="paper").model
    assert players.critic.classes.weight.shape == (1152, 10, 8, 16)
    assert players.critic.realness.weight.shape == (1152, 1, 8, 16)
    assert players.generator.project.weight.shape == (1024 * 16, 110)
    kernels = [p.shape for p in players.generator.layers.parameters() if p.dim() == 4]
    assert kernels == [(1024, 512, 3, 3), (512, 256, 2, 2), (256, 128, 4, 4), (128, 1, 4, 4)]


@pytest.mark.parametrize("kind", ["", "conditional-"])
def test_the_small_critics_are_of_like_size(kind):
    capsules, cnn = (parameters(build(kind + m).model.critic) for m in ("capsule-gan", "wgan-gp"))
    assert cnn == pytest.approx(capsules, rel=0.05)


@settings(max_examples=15)
@given(size=st.integers(11, 90), channels=st.integers(1, 3))
def test_any_image_size(size, channels):
    images = Generator(channels, size, width=2, noise=5)(torch.randn(2, 5))
    assert images.shape == (2, channels, size, size)
    capsules = CapsuleCritic(channels, size, channels=2, primary_types=1, kernel=3)
    assert capsules(images).shape == ConvCritic(channels, size, channels=1)(images).shape == (2,)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A conditional GAN that has learnt the digits, and a plain one that has learnt nothing."""
    folder = tmp_path_factory.mktemp("gans")
    small = {"size": 16, "crop": 16, "generator_width": 8, "batch_size": 32}
    critic = {"channels": 16, "primary_types": 4, "kernel": 5}
    settings = {**small, **critic, "steps": 300, "eval_every": 200}
    trainer.train("conditional-capsule-gan", folder / "[b]$good", settings, world=CPU)
    trainer.train("wgan-gp", folder / "bad", {**TINY["wgan-gp"], "steps": 1}, world=CPU)
    return folder / "[b]$good", folder / "bad"


def test_evaluate_side_by_side(runs, digits_run, tmp_path, capsys):
    command = "evaluate", *runs, "--judge", digits_run, "--count", 1000, "--out", tmp_path
    capsys.readouterr()
    assert cli(*command, "--json") == 0
    good, bad, real, memorised = map(json.loads, capsys.readouterr().out.splitlines())
    assert good["class_accuracy"] > 0.7
    assert good["inception_score"] > 5 > 2 > bad["inception_score"]
    assert [seen for seen, _ in good["history"]] == [32 * n for n in (32, 64, 128, 200, 300)]
    assert good["history"][0][1] < good["history"][-1][1]
    assert bad["class_accuracy"] is bad["mean_fid"] is bad["modified_inception_score"] is None
    assert real["class_accuracy"] > 0.9
    assert real["mean_fid"] is None  # 36 test digits a class
    assert memorised["modified_inception_score"] == pytest.approx(1)
    assert memorised["mean_fid"] > 0.01

    assert cli(*command) == 0
    printed = capsys.readouterr().out
    assert str(runs[0]) in printed
    assert "too few (0)" in printed
    assert "nan" not in printed.replace(str(tmp_path), "")
    assert Image.open(tmp_path / "evaluation.png").width > 500


def test_sample(runs, tmp_path):
    def sample(*options):
        assert cli("sample", runs[0], "--out", tmp_path / "grid.png", *options) == 0
        return np.asarray(Image.open(tmp_path / "grid.png")).astype(int)

    grid = sample()
    assert grid.shape == (182, 182, 3)
    assert (grid == np.asarray(Image.open(runs[0] / "samples" / "0000300.png"))).all()
    assert abs(grid - sample("--seed", 1)).max() > 50
    sevens = sample("--class", 7, "--count", 20)
    assert sevens.shape == (38, 182, 3)
    difference = abs(sevens - grid[:38])[:, 1:-1].reshape(38, 10, -1).max((0, 2))
    assert (difference <= 1).tolist() == [label == 7 for label in range(10)]
    assert cli("plot", runs[0], "--out", tmp_path) == 0
    assert (tmp_path / "curves.png").exists()


def test_saved_batch_norm_fits_the_averaged_weights(runs):
    generator = trainer.load(runs[0], "cpu").averaged.generator
    inputs = torch.randn(2000, generator.noise), torch.arange(2000) % 10
    assert (generator(*inputs) - generator.train()(*inputs)).abs().mean() < 0.02


def test_wrong_uses_are_named(runs, digits_run, image_root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    photos = "--dataset", "folder", "--data-dir", image_root, "--steps", 1
    assert cli("train", "wgan-gp", *photos, "--out", "photos", *flags(TINY["wgan-gp"])) == 0
    one_class = "--dataset", "folder", "--data-dir", next(image_root.iterdir())
    for message, command in {
        "train capsnet --dataset digits": ("evaluate", runs[0]),
        "a judge is a capsnet": ("evaluate", runs[0], "--judge", runs[1]),
        "differ in data set": ("evaluate", runs[0], "photos", "--judge", digits_run),
        "which is not a GAN": ("evaluate", runs[0], digits_run, "--judge", digits_run),
        "only GANs share a table": ("evaluate", digits_run, digits_run),
        "holds a capsnet": ("sample", digits_run),
        "needs a conditional GAN": ("sample", runs[1], "--class", 1),
        "--class must be one of 0, 1": ("sample", runs[0], "--class", "cat"),
        "must name a .png": ("sample", runs[0], "--out", runs[0] / "model.safetensors"),
        "not a classifier": ("predict", runs[0], "seven.png"),
        "only one class; use capsule-gan": ("train", "conditional-capsule-gan", *one_class),
        "beta1 must be from 0 to below 1": ("train", "wgan-gp", "--set", "beta1=1"),
    }.items():
        assert cli(*command) == 1
        assert message in capsys.readouterr().err


def test_celeba_from_training_to_its_multi_label_judge(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    labelled = write_celeba(tmp_path / "labelled", 130)
    faces = shutil.copytree(labelled / "celeba" / "img_align_celeba", tmp_path / "faces")
    data = "--dataset", "celeba", "--batch-size", 16, "--data-dir"
    assert cli("train", "capsnet", *data, labelled, "--steps", 60, *flags(TINY["capsnet"])) == 0
    narrow = flags({"generator_width": 2, "channels": 2, "primary_types": 1})
    assert cli("train", "capsule-gan", *data, faces, "--steps", 1, *narrow) == 0
    judge, gan = "runs/capsnet-celeba", "runs/capsule-gan-celeba"
    assert trainer.load(gan, "cpu").sample(1).pixels.shape == (1, 3, 64, 64)

    def printed(*command):
        capsys.readouterr()
        assert cli(*command, "--json") == 0
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    assert printed("evaluate", judge)[0]["accuracies"] == [1, 1]
    found = printed("predict", judge, faces / "000001.jpg", faces / "000002.jpg")
    assert [line["classes"] for line in found] == [["Always"], ["Bright", "Always"]]
    generated, real = printed("evaluate", gan, "--count", 60)
    assert real["counts"] == [3, 6]
    assert generated["inception_score"] is None
    assert generated["fid"][1] > 0
    assert cli("evaluate", gan, "--count", 60) == cli("evaluate", judge) == cli("plot", judge) == 0
    assert cli("train", "conditional-wgan-gp", *data, labelled) == 1
    assert "have attributes" in capsys.readouterr().err
