"""The padding, upsampling and stride options of a conv, shared by all backends."""

from collections.abc import Sequence
from typing import NamedTuple

TIME_PADS = ("zeros", "replicate")
SPACE_PADS = ("zeros", "replicate", "reflect")
UPSAMPLES = (None, "space", "space_time")


class ConvOptions(NamedTuple):
    """The input is preceded by the cache, then upsampled, then padded.

    Output frame t reads frames t - history(depth) + tap of the upsampled input, where frames -1 and -2 are the cache's.
    Replicate padding repeats the earliest frame there is, and the last. Upsampled frame u is input frame (u + 1) // 2.
    With `anticausal`, which the input gradient uses, an output frame reads only itself and later frames.
    A stride keeps every second output, from the first on. It excludes upsampling, a cache and a residual.
    """

    time_pad: str = "zeros"
    space_pad: str = "zeros"
    causal: bool = True
    upsample: str | None = None
    anticausal: bool = False
    time_stride: int = 1
    space_stride: int = 1
    leading_padding: int = 1  # rows above and columns left of the frame; 0 only with zeros and a space stride of 2

    def count_history_frames(self, depth: int) -> int:
        """Return the number of earlier frames that an output frame reads."""
        return 0 if self.anticausal else depth - 1 if self.causal else depth // 2

    def get_output_shape(self, x_shape: Sequence[int], out_channels: int) -> tuple[int, int, int, int, int]:
        batch, _, frames, height, width = x_shape
        if self.upsample == "space_time" and frames > 0:
            frames = 2 * frames - 1
        scale = 2 if self.upsample else 1
        height, width = ((scale * size + self.leading_padding - 2) // self.space_stride + 1 for size in (height, width))
        return batch, out_channels, (frames - 1) // self.time_stride + 1, height, width
