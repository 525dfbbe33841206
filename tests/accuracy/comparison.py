"""The accuracy gate for ill-conditioned inputs: a multiple of eager PyTorch's error in the same dtype."""

import torch

MAX_ERROR_RATIO = 3


def get_slice_errors(actual, expected, axes):
    """Return the relative error of each index along `axes`. No slice is measured against the size of the others."""
    other_axes = [axis for axis in range(expected.dim()) if axis not in axes]
    error, size = ((tensor.square().sum(other_axes)).sqrt() for tensor in (actual.double() - expected, expected))
    return torch.where(error == 0, 0, error / size)


def assert_near_eager_error(actual, eager, expected, axes):
    """Each slice is within `MAX_ERROR_RATIO` of eager's error on that slice, or of eager's median if that is larger."""
    errors, eager_errors = get_slice_errors(actual, expected, axes), get_slice_errors(eager, expected, axes)
    limits = MAX_ERROR_RATIO * eager_errors.clamp_min(eager_errors.median())
    worst = (errors - limits).flatten().nan_to_num(torch.inf).argmax()
    assert (errors <= limits).all(), (
        f"slice {worst}: error {errors.flatten()[worst]:.3g} > {limits.flatten()[worst]:.3g}"
    )
