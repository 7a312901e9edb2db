"""The paper's scores, from what a judge saw in a set of images."""

import math
import warnings
from dataclasses import dataclass
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A capsule has 16 entries, so the covariance of much fewer vectors than this is mostly noise.
FEWEST = 50


@dataclass(frozen=True)
class Verdicts:
    capsules: Tensor  # float64 [N, classes, 16]
    present: Tensor  # bool [N, classes]: the longest capsule, or for attributes those above 0.5

    @property
    def lengths(self) -> Tensor:
        return self.capsules.norm(dim=-1)

    def of_class(self, label: int) -> Tensor:
        """`[n, 16]`: this class's capsule in each image that shows the class."""
        return self.capsules[self.present[:, label], label]

    def __getitem__(self, index: Tensor) -> "Verdicts":
        return Verdicts(self.capsules[index], self.present[index])


def fit_temperature(lengths: Tensor, labels: Tensor) -> float:
    """The τ under which `softmax(lengths / τ)` gives `labels` the highest likelihood.

    Lengths lie between 0 and 1, so their plain softmax is nearly even however sure the judge is.
    The lower bound stops a judge with no errors from becoming sure of noise as well.
    """
    from scipy.optimize import minimize_scalar

    def loss(log_temperature: float) -> float:
        return float(F.cross_entropy(lengths / math.exp(log_temperature), labels))

    return math.exp(minimize_scalar(loss, bounds=(math.log(0.02), math.log(10))).x)


class _Given(nn.Identity):
    """torchmetrics' feature extractor, for features that are already at hand."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.num_features = size


def inception_score(logits: Tensor) -> float:
    """`exp E KL(p(y|x) ‖ p(y))` over the whole set `[N, classes]`."""
    from torchmetrics.image.inception import InceptionScore

    # It warns that it buffers its features, and that one split has no standard deviation.
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore", UserWarning)
        metric = InceptionScore(_Given(logits.shape[1]), splits=1, normalize=False)
        metric.update(logits.log_softmax(1).clamp_min(-100))  # a probability of 0 would give NaN
        return float(metric.compute()[0])


def modified_inception_score(logits: Tensor) -> float | None:
    """The mean over classes of `exp E KL(p(y|x) ‖ p(y|x'))`, for x and x' of that class.

    It is Gurumurthy et al.'s (2017), and 1 where a class's images are all alike.
    None if a class has too few images.
    """
    log_p, winners = logits.log_softmax(1), logits.argmax(1)
    scores = []
    for label in range(logits.shape[1]):
        members = log_p[winners == label]
        if len(members) < FEWEST:
            return None
        # KL is linear in log p(y|x'), so the mean over pairs needs only that one's mean.
        scores.append(float((members.exp() * (members - members.mean(0))).sum(1).mean().exp()))
    return fmean(scores)


def frechet_distance(real: Tensor, generated: Tensor) -> float | None:
    """FID between two sets of vectors `[n, 16]`; None if either has too few."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    if min(len(real), len(generated)) < FEWEST:
        return None
    metric = FrechetInceptionDistance(_Given(real.shape[1]), normalize=False)
    metric.update(real, real=True)
    metric.update(generated, real=False)
    return max(float(metric.compute()), 0.0)  # rounding can take a tiny distance below 0
