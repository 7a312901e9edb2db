"""The GAN scores, against their definitions."""

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from capsule_models.gan.scores import (
    FEWEST,
    fit_temperature,
    frechet_distance,
    inception_score,
    modified_inception_score,
)

seeds = st.integers(0, 1000).map(lambda seed: torch.Generator().manual_seed(seed))


def divergence(p, q):
    return (p * (p / q).log()).sum(-1)


@settings(max_examples=10)
@given(seeds, st.integers(2, 4), st.floats(0.1, 5))
def test_both_inception_scores(generator, classes, sharpness):
    logits = sharpness * torch.randn(120 * classes, classes, generator=generator).double()
    p = logits.softmax(1)
    assert inception_score(logits) == pytest.approx(divergence(p, p.mean(0)).mean().exp().item())
    groups = [p[p.argmax(1) == label] for label in range(classes)]
    each = [divergence(group[:, None], group).mean().exp() for group in groups]
    assert modified_inception_score(logits) == pytest.approx(np.mean(each))


def test_perfect_images_score_the_classes_that_they_cover():
    logits = 1000 * torch.eye(10, dtype=torch.float64).repeat(FEWEST, 1)
    assert inception_score(logits) == pytest.approx(10)
    assert inception_score(logits[::2]) == pytest.approx(5)
    assert modified_inception_score(logits[::2]) is None


@settings(max_examples=10)
@given(seeds)
def test_frechet_distance(generator):
    x, y = (
        torch.randn(n, 16, generator=generator).double()
        @ torch.randn(16, 16, generator=generator).double()
        + shift
        for n, shift in ((200, 0), (FEWEST, 1))
    )
    a, b = x.T.cov().numpy(), y.T.cov().numpy()
    want = (x.mean(0) - y.mean(0)).square().sum() + np.trace(
        a + b - 2 * scipy.linalg.sqrtm(a @ b).real
    )
    assert frechet_distance(x, y) == pytest.approx(want.item())
    assert 0 <= frechet_distance(x, x) < 1e-6
    repeated = np.trace(a) + (x.mean(0) - x[0]).square().sum().item()
    assert frechet_distance(x, x[:1].repeat(FEWEST, 1)) == pytest.approx(repeated, rel=1e-4)
    assert frechet_distance(x, y[1:]) is frechet_distance(x[:0], y) is None


def test_the_temperature_is_the_one_that_made_the_labels():
    lengths = torch.rand(20_000, 10, dtype=torch.float64)
    labels = (lengths / 0.1).softmax(1).multinomial(1)[:, 0]
    assert fit_temperature(lengths, labels) == pytest.approx(0.1, rel=0.05)
