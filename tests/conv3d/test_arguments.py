"""Bad input raises an error that names the argument, before any launch."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from avkernels import causal_conv3d
from avkernels.dispatch.plan import Plan
from tests.conv3d.calls import SMALL, make_call


def make_bfloat16_tensor(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "^x must be a torch.Tensor; got list"),
        ({"x": make_bfloat16_tensor(32, 3, 5, 7)}, ValueError, r"^x must have shape \(B, Cin, T, H, W\)"),
        ({"x": make_bfloat16_tensor(1, 32, 3, 5, 7).byte()}, TypeError, "^x must have dtype torch.bfloat16 or"),
        ({"x": make_bfloat16_tensor(1, 32, 3, 5, 7).to_sparse()}, TypeError, "^x must be a dense tensor"),
        (
            {"x": make_bfloat16_tensor(1, 0, 3, 5, 7), "weight": make_bfloat16_tensor(32, 0, 3, 3, 3)},
            ValueError,
            "^x must have at least one channel",
        ),
        ({"weight": None}, TypeError, "^weight must be a torch.Tensor"),
        ({"weight": make_bfloat16_tensor(32, 16, 3, 3, 3)}, ValueError, r"^weight must have shape \(Cout, 32, "),
        ({"weight": make_bfloat16_tensor(32, 32, 2, 3, 3)}, ValueError, "^weight must have shape .*3 or 1, 3, 3"),
        ({"weight": make_bfloat16_tensor(32, 32, 3, 5, 5)}, ValueError, "^weight must have shape .*3 or 1, 3, 3"),
        ({"weight": make_bfloat16_tensor(32, 32, 3, 3)}, ValueError, "^weight must have shape"),
        (
            {"weight": make_bfloat16_tensor(32, 32, 3, 3, 3).float()},
            TypeError,
            "^weight must have dtype torch.bfloat16; got",
        ),
        ({"weight": make_bfloat16_tensor(32, 32, 3, 3, 3, device="meta")}, ValueError, "^weight must be on (cpu|cuda)"),
        ({"bias": make_bfloat16_tensor(31)}, ValueError, r"^bias must have shape \(32\)"),
        ({"bias": make_bfloat16_tensor(32).half()}, TypeError, "^bias must have dtype torch.bfloat16"),
        ({"bias": make_bfloat16_tensor(32, device="meta")}, ValueError, "^bias must be on (cpu|cuda)"),
        ({"cache": make_bfloat16_tensor(1, 32, 3, 5, 7)}, ValueError, "^cache must hold 1 or 2 frames"),
        ({"cache": make_bfloat16_tensor(1, 32, 0, 5, 7)}, ValueError, "^cache must hold 1 or 2 frames"),
        (
            {"cache": make_bfloat16_tensor(1, 32, 2, 5, 8)},
            ValueError,
            r"^cache must have shape \(1, 32, 1 or 2, 5, 7\)",
        ),
        (
            {"cache": make_bfloat16_tensor(1, 32, 2, 5, 7), "upsample": "space_time"},
            ValueError,
            "^cache must be None with upsample",
        ),
        (
            {"residual": make_bfloat16_tensor(1, 32, 1, 5, 7)},
            ValueError,
            r"^residual must have shape \(1, 32, 3, 5, 7\)",
        ),
        (
            {"residual": make_bfloat16_tensor(1, 32, 3, 5, 7), "upsample": "space"},
            ValueError,
            r"^residual .* \(1, 32, 3, 10, 14\)",
        ),
        ({"time_pad": "reflect"}, ValueError, "^time_pad must be one of 'zeros', 'replicate'"),
        ({"space_pad": "circular"}, ValueError, "^space_pad must be one of"),
        (
            {"space_pad": "reflect", "x": make_bfloat16_tensor(1, 32, 3, 1, 7)},
            ValueError,
            "^space_pad='reflect' needs H and W",
        ),
        ({"causal": "no"}, ValueError, "^causal must be one of True, False"),
        ({"upsample": 2}, ValueError, "^upsample must be one of"),
        ({"algorithm": "fft"}, ValueError, "^algorithm must be one of"),
        (
            {"algorithm": "winograd", "weight": make_bfloat16_tensor(32, 32, 1, 3, 3)},
            ValueError,
            "^algorithm='winograd'.*depth 3",
        ),
    ],
)
def test_bad_input(changes, error, message, device, monkeypatch):
    call = make_call(SMALL, torch.bfloat16, device)
    causal_conv3d(**call)  # its cached launcher must not serve the next call
    monkeypatch.setattr(Plan, "load_launcher", lambda *args: pytest.fail("the call reached a backend"))
    with pytest.raises(error, match=message):
        causal_conv3d(**call | tree_map_only(torch.Tensor, lambda t: t if t.is_meta else t.to(device), changes))
