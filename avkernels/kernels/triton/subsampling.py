"""A subsampling stage. A program computes a block of consecutive (frame, bin) positions of one utterance.

The fused kernel computes the first convolution at each of the depthwise convolution's nine taps, as a matrix product
whose tenth term is the bias. That is 2.25 times its multiplications, and its output never reaches memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.problems.subsampling import SubsamplingCall
from avkernels.kernels.triton.conformer_norm import apply_activation

# Positions and channels. On sm100 the nine products share 512 columns of tensor memory, with one for each position.
_FUSED_BLOCK, _DEPTHWISE_BLOCK = (32, 64), (16, 128)


def subsample_frames(call: SubsamplingCall) -> Tensor:
    y, is_fused = call.x.new_empty(call.get_output_shape()), call.first_weight is not None
    (batch, frames, bins, channels), block = y.shape, _FUSED_BLOCK if is_fused else _DEPTHWISE_BLOCK
    _subsampling_kernel[(batch * triton.cdiv(frames * bins, block[0]),)](
        *(None if tensor is None else tensor.contiguous() for tensor in call[:6]),
        y,
        call.x.shape[1],
        call.get_hidden_size()[0],
        frames,
        call.x.shape[2],
        call.get_hidden_size()[1],
        bins,
        channels,
        call.padding,
        call.activation,
        *block,
    )
    return y


@triton.jit
def _load_patches(x, frame, bin, is_visible, input_frames, INPUT_BINS: tl.constexpr, PADDING: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return a (16, positions) matrix: the 3x3 inputs of each hidden position, a 1, and zeros. Invisible ones are 0."""
    tap = tl.arange(0, 16)[:, None]
    row, column = 2 * frame[None, :] - PADDING + tap // 3, 2 * bin[None, :] - PADDING + tap % 3
    is_inside = (tap < 9) & (row >= 0) & (row < input_frames) & (column >= 0) & (column < INPUT_BINS)
    patches = tl.load(x + row * INPUT_BINS + column, is_inside & is_visible[None, :], 0.0)
    return tl.where((tap == 9) & is_visible[None, :], 1.0, patches).to(patches.dtype)


@triton.jit(do_not_specialize=["input_frames", "hidden_frames", "frames"])
def _subsampling_kernel(  # type: ignore[no-untyped-def]
    x,
    weight,
    bias,
    first_weight,
    first_bias,
    lengths,
    y,
    input_frames,
    hidden_frames,
    frames,
    INPUT_BINS: tl.constexpr,
    HIDDEN_BINS: tl.constexpr,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    block_count = tl.cdiv(frames * BINS, BLOCK_POSITIONS)
    batch = (tl.program_id(0) // block_count).to(tl.int64)
    position = tl.program_id(0) % block_count * BLOCK_POSITIONS + tl.arange(0, BLOCK_POSITIONS)
    first_frame, first_bin, length = position // BINS * 2 - PADDING, position % BINS * 2 - PADDING, hidden_frames
    if lengths is not None:
        length = tl.maximum(tl.minimum(tl.load(lengths + batch), hidden_frames), 0).to(tl.int32)
    is_float32: tl.constexpr = x.dtype.element_ty == tl.float32
    precision: tl.constexpr = "tf32x3" if is_float32 else "tf32"  # 16 bits ignore it
    operands = ()
    for tap in tl.static_range(9):
        frame, bin = first_frame + tap // 3, first_bin + tap % 3
        is_visible = (frame >= 0) & (frame < length) & (bin >= 0) & (bin < HIDDEN_BINS)
        if first_weight is None:
            operand = (x + ((batch * input_frames + frame) * INPUT_BINS + bin) * CHANNELS, is_visible)
        else:
            utterance = x + batch * input_frames * INPUT_BINS
            operand = _load_patches(utterance, frame, bin, is_visible, input_frames, INPUT_BINS, PADDING)
        operands += (operand,)  # type: ignore[assignment]
    for start in tl.range(0, CHANNELS, BLOCK_CHANNELS, num_stages=1):
        channel = start + tl.arange(0, BLOCK_CHANNELS)[:, None]
        is_real = channel < CHANNELS
        total = tl.zeros((BLOCK_CHANNELS, BLOCK_POSITIONS), tl.float32) + tl.load(bias + channel, is_real, 0.0)
        if first_weight is not None:
            column = tl.arange(0, 16)[None, :]
            filters = tl.load(first_weight + channel * 9 + column, is_real & (column < 9), 0.0)
            filters = tl.where(column == 9, tl.load(first_bias + channel, is_real, 0.0), filters)
        for tap in tl.static_range(9):
            if first_weight is None:
                hidden = tl.load(operands[tap][0][None, :] + channel, is_real & operands[tap][1][None, :], 0.0)
            else:
                hidden = apply_activation(
                    tl.dot(filters, operands[tap], input_precision=precision), ACTIVATION, is_float32
                )[0]
            total += hidden.to(tl.float32) * tl.load(weight + channel * 9 + tap, is_real, 0.0).to(tl.float32)
        targets = y + (batch * frames * BINS + position[None, :]) * CHANNELS + channel
        tl.store(targets, total.to(y.dtype.element_ty), is_real & (position < frames * BINS)[None, :])
