"""The default initial values start unsaturated, and networks learn from them."""

import pytest
import torch
import torch.nn.functional as F

from capsule_ops import nn


def capsules(*shape, dim=-1):
    return F.normalize(torch.randn(shape), dim=dim) / 2


def matrix_stack(channels, types, classes, first, last_kernel):
    return torch.nn.Sequential(
        torch.nn.Conv2d(1, channels, *first),
        torch.nn.ReLU(),
        nn.PrimaryMatrixCapsules(channels, types),
        nn.ConvMatrixCapsules(types, types, 3, 2),
        nn.ConvMatrixCapsules(types, types, last_kernel),
        nn.ClassMatrixCapsules(types, classes),
    )


def accuracy_on_digits(model, scores, loss, steps):
    """Accuracy on held-out digits; chance is 0.1."""
    images, labels = map(
        torch.as_tensor, pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    )
    images = ((images - images.mean()) / images.std()).float().view(-1, 1, 8, 8)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        batch = torch.randint(300, len(images), (32,))
        optimiser.zero_grad()
        loss(scores(model(images[batch])), labels[batch]).backward()
        optimiser.step()
    with torch.no_grad():
        return (scores(model(images[:300])).argmax(1) == labels[:300]).float().mean()


@pytest.mark.parametrize(
    "sizes, options",
    [
        ((1152, 8, 10, 16), {}),
        ((10, 8, 2, 4), {}),
        ((50, 64, 4, 64), {"in_types": 1}),
        ((1152, 8, 1, 16), {"leaky": True}),
        ((32, 8, 10, 16), {"softmax_over": "children"}),
    ],
)
def test_dense_outputs_neither_saturate_nor_vanish(sizes, options):
    lengths = nn.DenseCapsules(*sizes, **options)(capsules(8, *sizes[:2])).norm(dim=-1)
    assert 0.1 < lengths.mean() < 0.75


def test_convolutional_stack_keeps_its_scale():
    layers = [nn.ConvCapsules2d(4, 16, 4, 16, 3) for _ in range(3)]
    lengths = torch.nn.Sequential(*layers)(capsules(2, 4, 16, 9, 9, dim=2)).norm(dim=2)
    assert 0.1 < lengths.mean() < 0.9


def test_vector_network_learns():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(1, 16, 3),
        torch.nn.ReLU(),
        nn.PrimaryCapsules(16, 4, 8, 3),
        nn.DenseCapsules(64, 8, 10, 16),
    )
    assert accuracy_on_digits(model, nn.CapsuleLength(), nn.MarginLoss(), steps=80) > 0.85


def test_matrix_stack_starts_unsaturated_at_the_papers_width():
    model = matrix_stack(32, 32, classes=5, first=(5, 2), last_kernel=3)
    with torch.no_grad():
        x = model[:2](torch.randn(1, 1, 32, 32))
        for layer in model[2:]:
            x = layer(x)
            assert ((x[1] > 0.1) & (x[1] < 0.9)).float().mean() > 0.98, layer


def test_matrix_stack_learns_with_no_batch_norm():
    model = matrix_stack(16, 6, classes=10, first=(3, 1), last_kernel=2)
    assert accuracy_on_digits(model, lambda out: out[1], nn.SpreadLoss(), steps=150) > 0.6
