"""`row_count` ends the sequence on the device."""

import pytest
import torch

from avkernels import ConformerOptions, conformer_conv_module
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory
from tests.conformer.oracle import compute_expected, make_inputs


@pytest.mark.parametrize("options", [ConformerOptions(), ConformerOptions(padding="causal", mid_norm="layer")])
def test_the_sequence_ends_at_row_count(options, half, device):
    capacity = 30001 if device.type == "cuda" else 70
    inputs = make_inputs(1, capacity, 128, 31, dtype=half, device=device)
    mask = torch.arange(capacity, device=device)[None] % 50 < 41
    for count in (capacity, capacity * 2 // 3, capacity // 10, 1):
        inputs["x"][:, count:] = torch.nan
        row_count = torch.tensor(count, dtype=torch.int32, device=device)
        actual = call_with_poisoned_memory(
            conformer_conv_module, **inputs, mask=mask, row_count=row_count, options=options
        )
        expected = compute_expected(**inputs | {"x": inputs["x"][:, :count]}, mask=mask[:, :count], options=options)
        assert_relative_error_within(actual[:, :count], expected, 1e-2)


def test_row_count_requires_one_sequence():
    with pytest.raises(ValueError, match="row_count requires B = 1"):
        conformer_conv_module(
            **make_inputs(2, 5, 16, 3, torch.float32, "cpu"), row_count=torch.tensor(3, dtype=torch.int32)
        )
