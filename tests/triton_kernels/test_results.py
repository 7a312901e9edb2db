"""The kernels against the float64 reference: under the interpreter, or on a GPU where present."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from capsule_ops import reference

# The interpreter computes with numpy, which warns of overflows that the kernels intend.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)

# Half precision may be off by the rounding of the result only, so it must compute in float32.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
dtypes = st.sampled_from(list(TOLERANCE))


def assert_matches(got, want, dtype, scale=None):
    assert got.is_contiguous() and got.dtype == dtype
    scale = scale or (want.abs().max().item() if want.numel() else 0)
    assert_close(got.double(), want, rtol=0, atol=TOLERANCE[dtype] * scale)


def strided(data, shape, dtype, device):
    """A contiguous, permuted, sliced and misaligned, or expanded tensor."""
    kind = data.draw(st.sampled_from(["contiguous", "permuted", "sliced", "expanded"]))
    x = torch.randn(*shape, 2, dtype=dtype, device=device)[..., 1]
    if kind == "permuted":
        order = data.draw(st.permutations(range(len(shape))))
        return x.permute(order).contiguous().movedim(tuple(range(len(shape))), order)
    if kind == "expanded":
        return x[..., :1].expand(shape)
    return x.contiguous() if kind == "contiguous" else x


def check_squash(kernels, x, grad, dim, offset=1.0, eps=0.0, scale=None):
    wide = x.to(torch.float64, copy=True).requires_grad_()
    want = reference.squash(wide, dim, offset=offset, eps=eps)
    assert_matches(kernels.squash_forward(x, dim, offset, eps), want.detach(), x.dtype)
    (want,) = torch.autograd.grad(want, wide, grad.double())
    assert_matches(kernels.squash_backward(grad, x, dim, offset, eps), want, x.dtype, scale)


def check_votes(kernels, pose, weight):
    want = reference.matrix_votes(pose.double(), weight.double())
    assert_matches(kernels.votes_forward(pose, weight), want, pose.dtype)


@seeded
@given(
    data=st.data(), dtype=dtypes, offset=st.sampled_from([1.0, 0.3]), eps=st.sampled_from([0, 0.1])
)
def test_squash_any_shape_and_strides(kernels, device, data, dtype, offset, eps):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 13]), min_size=1, max_size=4))
    x, grad = (strided(data, shape, dtype, device) for _ in range(2))
    dim = data.draw(st.integers(0, len(shape) - 1))
    check_squash(kernels, x, grad, dim, offset, eps, scale=grad.abs().max().item())


@pytest.mark.parametrize("offset, eps", [(1.0, 0.0), (0.0, 0.0), (0.0, 1e-7), (0.3, 0.1)])
@pytest.mark.parametrize("shape", [(600, 8), (2, 4500), (3, 5, 300), (2, 131, 33)])
def test_squash_over_many_tiles(kernels, device, shape, offset, eps):
    x, grad = torch.randn(2, *shape, dtype=torch.float64, device=device)
    x[0] = 0
    check_squash(kernels, x, grad, 1, offset, eps)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (3, 8, 0)])
def test_squash_empty(kernels, device, shape):
    x = torch.zeros(shape, device=device)
    check_squash(kernels, x, x, 1)


@pytest.mark.parametrize("last", [1, 4500], ids=["short", "long"])
@pytest.mark.parametrize(
    "dtype, size, offset",
    [
        (torch.float16, 100, 1.0),
        (torch.float32, 1e19, 1.0),
        (torch.bfloat16, 2.0**120, 1.0),
        (torch.float64, 1e300, 1.0),
        (torch.float32, 1e-30, 0.0),
    ],
)
def test_squash_range(kernels, device, dtype, size, offset, last):
    x = torch.zeros(last + 1, dtype=dtype, device=device)
    x[-2], x[-1] = 3 * size, 4 * size
    v = kernels.squash_forward(x, 0, offset, 0.0)
    assert v[-2:].tolist() == pytest.approx([0.6, 0.8], abs=TOLERANCE[dtype])
    check_squash(kernels, x, torch.ones_like(x), 0, offset)


def test_squash_gradient_survives_where_the_value_underflows(kernels, device):
    x = torch.tensor([3e-25, 4e-25], device=device)
    got = kernels.squash_backward(x.new_tensor([1, 0]), x, 0, 1.0, 0.0)
    assert (got.double() * 1e25).tolist() == pytest.approx([6.8, 2.4])  # of x |x|


@pytest.mark.parametrize("size", [8, 4500])
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_squash_nan_fills_its_vector_only(kernels, device, size, offset):
    x = torch.zeros(3, size, device=device)
    x[1, -1] = torch.nan
    forward = kernels.squash_forward(x, 1, offset, 0.0)
    for result in (forward, kernels.squash_backward(torch.ones_like(x), x, 1, offset, 0.0)):
        assert result[1].isnan().all() and not result[::2].any()


@seeded
@given(data=st.data(), dtype=dtypes, K=st.sampled_from([1, 4, 7, 8, 16, 37]))
def test_votes_any_shape_and_strides(kernels, device, data, dtype, K):
    N, repeats, T, P = data.draw(st.tuples(*[st.integers(1, 4)] * 4))
    J, D = data.draw(st.tuples(*[st.sampled_from([1, 3, 4, 16])] * 2))
    pose = strided(data, (N, repeats * T, P, K), dtype, device)
    check_votes(kernels, pose, strided(data, (T, J, K, D), dtype, device))


@pytest.mark.parametrize("K", [3, 20])
@pytest.mark.parametrize(
    "N, P, J, D", [(0, 1, 2, 4), (70, 1, 10, 16), (9, 4, 19, 4), (1, 67, 2, 67)]
)
def test_votes_over_many_tiles_or_none(kernels, device, N, P, J, K, D):
    check_votes(kernels, torch.randn(N, 4, P, K).to(device), torch.randn(2, J, K, D).to(device))


@pytest.mark.parametrize("K", [3, 20])
def test_votes_nan_reaches_what_depends_on_it_only(kernels, device, K):
    pose, weight = torch.ones(2, 2, 3, K, device=device), torch.ones(2, 3, K, 5, device=device)
    pose[1, 0, 2, 0] = weight[1, 1, 0, 4] = torch.nan
    want = torch.zeros(2, 2, 3, 3, 5, dtype=torch.bool, device=device)
    want[1, 0, :, 2] = want[:, 1, 1, :, 4] = True
    assert torch.equal(kernels.votes_forward(pose, weight).isnan(), want)


@pytest.mark.huge
def test_squash_offsets_past_32_bits(kernels, device):
    storage = torch.empty(2**31 + 8, dtype=torch.float16, device=device)
    for dim in (0, 1):
        x = storage.as_strided((3, 2), (2**30, 1)).normal_()
        check_squash(kernels, x, x, dim)


@gpu
@pytest.mark.huge
@pytest.mark.parametrize("K", [4, 16])
def test_votes_offsets_past_32_bits(kernels, K):
    pose = torch.zeros(2**17 + 1, 4, 1, K, dtype=torch.float16, device="cuda")
    pose[-1] = 1
    votes = kernels.votes_forward(pose, pose.new_ones(4, 256, K, 16))
    assert (votes[-1] == K).all() and not votes[:-1].any()


@gpu
def test_on_a_side_stream_of_a_gpu_that_is_not_current(kernels):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        x = torch.randn(70_000, 2, 4, 4, device=device)
        check_squash(kernels, x, x.flip(0), 3)
        check_votes(kernels, x, x[:2])
