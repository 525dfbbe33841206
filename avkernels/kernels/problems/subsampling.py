"""One strided stage of the FastConformer's subsampling stack."""

from typing import NamedTuple

from torch import Tensor


class SubsamplingCall(NamedTuple):
    """A 3x3 depthwise convolution with stride 2 over (B, T, F, C), giving a contiguous tensor in the same order.

    With `first_weight`, x is (B, T, F, 1), and first goes through that 3x3 convolution with stride 2 and `activation`.
    Both axes get `padding` zeros in front and one behind. The depthwise convolution reads zeros from frame
    `lengths[b]` of its input on.
    """

    x: Tensor
    weight: Tensor  # (C, 1, 3, 3), like `first_weight`
    bias: Tensor
    first_weight: Tensor | None
    first_bias: Tensor | None
    lengths: Tensor | None
    padding: int
    activation: str = "relu"

    def get_hidden_size(self) -> tuple[int, int]:
        """Return (T, F) of the depthwise convolution's input."""
        frames, bins = self.x.shape[1:3]
        if self.first_weight is None:
            return frames, bins
        return get_strided_size(frames, self.padding), get_strided_size(bins, self.padding)

    def get_output_shape(self) -> tuple[int, ...]:
        sizes = [get_strided_size(size, self.padding) for size in self.get_hidden_size()]
        return self.x.shape[0], *sizes, self.weight.shape[0]


def get_strided_size[Size: (int, Tensor)](size: Size, padding: int) -> Size:
    return (size + padding) // 2
