"""Hold an op's kernels against its plain PyTorch back end."""

import torch
from hypothesis import strategies as st

FLOATS = st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16])
INDICES = st.sampled_from([torch.int32, torch.int64])
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def strided(tensor):
    """The same values, with gaps between them."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def assert_same_as_torch(op, arguments, backend):
    """The result, and the gradient of each float argument."""
    inputs = [a.requires_grad_() for a in arguments if torch.is_tensor(a) and a.is_floating_point()]
    expected, actual = (op(*arguments, backend=name) for name in ("torch", backend.name))
    gradient = strided(torch.randn_like(expected))
    tolerance = _TOLERANCES[expected.dtype]
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, inputs, gradient)],
        [expected, *torch.autograd.grad(expected, inputs, gradient)],
        rtol=tolerance,
        atol=tolerance,
    )
