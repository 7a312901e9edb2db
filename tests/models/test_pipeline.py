from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from capsule_models.data import PIPELINES, Pipeline
from capsule_models.data.pipeline import CROPS

PIXELS = torch.randint(256, (40, 2, 12, 12), generator=torch.Generator().manual_seed(0)).byte()


def augment(pipeline, pixels=PIXELS, seed=0):
    return pipeline.augment(pixels, torch.Generator().manual_seed(seed))


def offsets(crops):
    """Where each 8×8 crop lies in its image; it must be an exact window."""
    windows = (PIXELS / 255).unfold(2, 8, 1).unfold(3, 8, 1)  # [N, C, 5, 5, 8, 8]
    found = ((windows - crops[:, :, None, None]).abs().amax((1, 4, 5)) < 1e-5).nonzero()
    assert found[:, 0].tolist() == list(range(len(PIXELS)))
    return {(y - 2, x - 2) for _, y, x in found.tolist()}


def test_both_eyes_get_the_same_random_crop():
    found = offsets(augment(Pipeline(12, 8, shift=2)))
    assert {y for y, _ in found} == {x for _, x in found} == {-2, -1, 0, 1, 2}


def test_evaluation_crops_are_distinct_and_centred():
    for crops in CROPS:
        found = [offsets(view).pop() for view in Pipeline(12, 8, shift=4).views(PIXELS, crops)]
        assert len(set(found)) == crops
        assert torch.tensor(found).sum(0).tolist() == [0, 0]


def test_a_mirror_swaps_the_eyes_but_not_the_colours():
    for pixels, axes in ((PIXELS, (1, 3)), (PIXELS[:, [0, 1, 1]], (3,))):
        images = augment(Pipeline(12, 12, mirror=True), pixels) * 255
        same, mirrored = (
            (images - x).abs().amax((1, 2, 3)) < 0.01 for x in (pixels, pixels.flip(axes))
        )
        assert (same ^ mirrored).all() and same.any() and mirrored.any()


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**31), spread=st.sampled_from([1, 256]), channels=st.integers(1, 3))
def test_standardised_crops_have_mean_0_and_variance_at_most_1(seed, spread, channels):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(spread, (4, channels, 48, 48), generator=generator).byte()
    images = augment(replace(PIPELINES["smallnorb"], erase=0), pixels, seed).flatten(1)
    assert images.mean(1).abs().max() < 1e-3
    assert (images.square().mean(1) - int(spread > 1)).abs().max() < 1e-3


def test_the_high_pass_removes_shading_and_keeps_edges():
    ramp = torch.arange(32).expand(1, 1, 32, 32) * 4
    step = (ramp >= 64) * 128
    shading, edge = (
        Pipeline(32, 32, high_pass=2.0).views(x.byte())[0][0, 0, 0] for x in (ramp, step)
    )
    assert shading[8:24].abs().max() < 1e-4
    assert edge[15] < -0.15 < 0.15 < edge[16]


def test_training_erases_one_square_from_both_eyes():
    pipeline, white = Pipeline(12, 12, erase=4), torch.full_like(PIXELS, 255)
    blank = augment(pipeline, white) == 0
    assert blank[:, 0].equal(blank[:, 1])
    assert blank[:, 0].sum((1, 2)).max() == 16
    assert blank[:, 0].any(0).float().mean() > 0.8
    assert pipeline.views(white)[0].min() > 0.99
