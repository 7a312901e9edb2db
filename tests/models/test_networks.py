import pytest
import torch

from capsule_models import recipes
from capsule_models.parse_tree import parse
from capsule_models.task import Subject
from capsule_models.world import World
from capsule_ops.nn import use_reference

from .support import TINY


def build(model, dataset="smallnorb", **settings):
    channels, classes = (2, 5) if dataset == "smallnorb" else (1, 10)
    config = recipes.configure(model, {"dataset": dataset, **settings})
    subject = Subject(channels, [str(i) for i in range(classes)], 0)
    return recipes.build(config, subject, World(torch.device("cpu")))


def batch():
    images = torch.randn(3, 2, 32, 32, generator=torch.Generator().manual_seed(0))
    return {"images": images, "labels": torch.tensor([0, 3, 4])}


@pytest.mark.parametrize(
    ("model", "settings", "parameters"),
    [
        ("matrix-caps", {}, 68e3),
        ("matrix-caps", {"preset": "paper"}, 310e3),
        ("cnn", {}, 4.2e6),
        ("capsnet", {"dataset": "mnist", "preset": "paper"}, 6.8e6),
        ("capsnet", {"dataset": "mnist", "preset": "paper", "reconstruction": True}, 8.2e6),
    ],
)
def test_sizes_are_the_papers(model, settings, parameters):
    count = sum(p.numel() for p in build(model, **settings).model.parameters())
    assert count == pytest.approx(parameters, rel=0.03)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("capsnet", {"reconstruction": True}),
        ("matrix-caps", {"iterations": 3}),
        ("matrix-caps", {"pose": "vector", "loss": "margin", "coordinates": False}),
        ("matrix-caps", {"compete": "all", "class_gain": 0, "loss": "cross-entropy"}),
    ],
)
def test_loss_and_gradients_equal_the_references(model, settings):
    results = []
    for reference in (False, True):
        task = build(model, **TINY[model], **settings)
        use_reference(task.model.double(), reference)
        loss = task.loss({**batch(), "images": batch()["images"].double()}, 0)["loss"]
        results.append([loss, *torch.autograd.grad(loss, list(task.model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7)
    assert all(gradient.any() for gradient in results[0])


def test_each_ablation_changes_the_loss():
    changes = [{}, {"iterations": 1}, {"iterations": 5}, {"pose": "vector"}, {"coordinates": False}]
    changes += [{"loss": "margin"}, {"loss": "cross-entropy"}]
    tasks = [build("matrix-caps", **TINY["matrix-caps"], **change) for change in changes]
    assert len({task.loss(batch(), 0)["loss"].item() for task in tasks}) == len(changes)


@pytest.mark.parametrize(("dataset", "shape"), [("smallnorb", (2, 32, 32)), ("mnist", (1, 28, 28))])
def test_a_new_network_starts_unsaturated_and_rewards_mass(dataset, shape):
    network = build("matrix-caps", dataset).averaged
    pose, activation = network.hidden(network.parts(torch.randn(2, *shape)))
    scores = network.classes(pose, activation)[1]
    assert scores.min() > 0.1 and scores.max() < 0.9
    assert (network.classes(pose, activation * 1.5)[1] > scores).all()


def test_the_margin_rises_and_stays():
    task = build("matrix-caps", margin_steps=100)
    assert [task.margin(s) for s in (0, 50, 100, 999)] == pytest.approx([0.2, 0.55, 0.9, 0.9])


def test_the_decoder_sees_only_the_chosen_capsule():
    network = build("capsnet", reconstruction=True, **TINY["capsnet"]).model
    capsules = torch.randn(1, 5, 16, requires_grad=True)
    network.reconstruct(capsules, torch.tensor([3])).sum().backward()
    assert capsules.grad[0].any(1).tolist() == [False, False, False, True, False]


def test_crops_are_averaged():
    task = build("cnn", **TINY["cnn"])
    pixels = torch.randint(256, (2, 2, 48, 48)).byte()
    each = [task.averaged(view).softmax(1) for view in task.config.pipeline.views(pixels, 5)]
    torch.testing.assert_close(task.predict(pixels, 5), sum(each) / 5)


@pytest.mark.parametrize(
    ("model", "centres"),
    [
        ("capsnet", [range(6, 23, 4)]),
        ("matrix-caps", [range(2, 29, 2), range(4, 25, 4), range(8, 21, 4)]),
    ],
)
def test_a_parse_tree_shares_out_the_winner(model, centres):
    network, image = build(model, **TINY[model]).averaged, batch()["images"][:1]
    tree = parse(network, image)
    torch.testing.assert_close(tree.scores, network(image)[0])
    assert [level.centres.tolist() for level in tree.levels] == [list(c) for c in centres]
    above = torch.ones(1, 1)
    for level in reversed(tree.levels):
        torch.testing.assert_close(level.links.sum((2, 3)), above)
        above = level.share.sum(-1)
        torch.testing.assert_close(level.links.sum((0, 1)), above)


def test_a_parse_tree_follows_the_only_active_part():
    network = build("matrix-caps", **TINY["matrix-caps"], batch_norm=False).averaged
    only = torch.zeros(1, 14, 14, 2)
    only[0, 3, 9, 1] = 1
    network.primary.register_forward_hook(lambda module, args, out: (out[0], only))
    share = parse(network, batch()["images"][:1]).levels[0].share
    assert share.nonzero().tolist() == [[3, 9, 1]]
