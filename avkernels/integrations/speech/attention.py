"""Run a host's self-attention on the fused ops, given the names of its layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.integrations.speech.stages import Stages
from avkernels.kernels.hopper.attention.config import MAX_HEAD_SIZE
from avkernels.nn.layer_check import get_child, get_tensor
from avkernels.ops.attention import run_attention


def check_head_size(head_size: int, wide_sizes: tuple[int, ...] = ()) -> str | None:
    return None if 0 < head_size <= MAX_HEAD_SIZE or head_size in wide_sizes else "has an unsupported head size"


class Visibility(NamedTuple):
    """The keys that each query attends to, as the fields of an AttentionCall. None is unlimited or absent."""

    left: int | None = None
    right: int | None = None
    chunk_size: int = 1
    lengths: Tensor | None = None
    key_mask: Tensor | None = None
    offsets: Tensor | None = None
    padding_weights: Tensor | None = None
    frame_count: int | None = None


class AttentionCache(NamedTuple):
    """How a stream's earlier frames join a chunk, along axis 1: as normalized inputs, or as keys and values."""

    join_inputs: Callable[[Tensor], Tensor] | None = None
    join_keys_and_values: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None


@dataclass(frozen=True)
class AttentionLayout:
    """The attribute names of an attention module. Scores are scaled by `head_size ** -0.5`.

    `get_distance_table(module)` returns None for projected position embeddings, or a (P, D) table that all heads
    share. `get_center(module)` returns the row of distance 0, or None for the middle of 2T - 1 rows.
    """

    head_size: str
    projections: tuple[str, str, str] = ("linear_q", "linear_k", "linear_v")
    output_projection: str = "linear_out"
    position_projection: str = "linear_pos"
    biases: tuple[str, str] = ("pos_bias_u", "pos_bias_v")
    get_distance_table: Callable[[Any], Tensor | None] = lambda module: None
    get_center: Callable[[Any], int | None] = lambda module: None

    def check_module(self, module: Any) -> str | None:
        return check_head_size(getattr(module, self.head_size))

    def run_module(
        self,
        stages: Stages,
        module: Any,
        x: Tensor,
        residual: Tensor,
        embeddings: Any,
        visibility: Visibility,
        cache: AttentionCache | None = None,
    ) -> Tensor:
        """Return `residual` plus the module's output. `embeddings` are (1, P, C)."""
        head_size, chunk_frames = getattr(module, self.head_size), x.shape[1]
        if cache is not None and cache.join_inputs is not None:
            x = cache.join_inputs(x)
        projected = stages.run_linear([get_child(module, name) for name in self.projections], x)
        query, key, value = projected.view(*x.shape[:2], 3, -1, head_size).unbind(2)
        if cache is not None and cache.join_keys_and_values is not None:
            key, value = cache.join_keys_and_values(key, value)
            query = torch.constant_pad_nd(query, (0, 0, 0, 0, key.shape[1] - chunk_frames, 0))
        positions, *biases = self._get_position_terms(stages, module, embeddings, query.shape[2:])
        tensors = query, key, value, positions, *biases, *visibility[3:7]
        y = run_attention(tensors, (visibility.frame_count, *visibility[:3], self.get_center(module), None)).flatten(2)
        y = y if cache is None else y[:, -chunk_frames:]
        return stages.run_linear([get_child(module, self.output_projection)], y, "none", residual)

    def _get_position_terms(self, stages: Stages, module: Any, embeddings: Any, head_shape: Any) -> list[Any]:
        """Return the op's positions, content_bias and position_bias."""
        table = self.get_distance_table(module)
        if table is not None:
            return [stages.cast_weight(table)[:, None].expand(-1, *head_shape), None, None]
        positions = stages.limit_rows(None).run_linear([get_child(module, self.position_projection)], embeddings)
        return [positions.view(-1, *head_shape), *[stages.cast_weight(get_tensor(module, n)) for n in self.biases]]
