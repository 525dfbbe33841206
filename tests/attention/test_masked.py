"""Attention with a dense mask, and the scores that such a mask can hold, on every backend, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from avkernels.integrations.speech.masks import make_score_mask
from avkernels.ops.distance_scores import score_distances
from avkernels.ops.masked_attention import attend_with_mask
from tests.assertions import VIEWS, assert_relative_error_within, assert_same_bits, call_with_poisoned_memory
from tests.linear.test_rowwise import TOLERANCES, make_tensor  # noqa: F401 (a fixture)

HEADS = 2


def compute_attention(projected, head_size, mask=0, rotation=None, weights=None, epsilons=None):
    heads = list(projected.double().unflatten(2, (3, HEADS, head_size)).unbind(2))
    for index in range(2 if rotation else 0):
        h = (
            F.rms_norm(heads[index], (head_size,), weights[index].double(), epsilons[index])
            if weights
            else heads[index]
        )
        signs = torch.arange(head_size, device=h.device).ge(head_size // 2) * 2 - 1
        heads[index] = h * rotation[0][:, :, None] + signs * h.roll(head_size // 2, 3) * rotation[1][:, :, None]
    query, key, value = heads
    scores = torch.einsum("bihd,bjhd->bhij", query, key) / math.sqrt(head_size) + mask
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(3).nan_to_num(), value).flatten(2)


@pytest.mark.parametrize(
    ("frame_count", "head_size", "mask_shape"),
    [
        (1, 8, None),
        (70, 64, (2, 1, 1, 70)),
        (64, 160, (1, HEADS, 64, 64)),
        pytest.param(1001, 64, (2, 1, 1001, 1001), marks=pytest.mark.gpu),
        pytest.param(300, 192, None, marks=pytest.mark.gpu),
        *[pytest.param(70, size, (2, 1, 70, 70), marks=pytest.mark.gpu) for size in (12, 20, 44, 72, 128, 160, 192)],
    ],
    ids=str,
)
def test_masks(frame_count, head_size, mask_shape, make_tensor):  # noqa: F811
    x = make_tensor(2, frame_count, 3 * HEADS * head_size)
    mask = mask_shape and make_score_mask(
        make_tensor(*mask_shape).where(make_tensor(*mask_shape) < 1, -math.inf), x.dtype
    )
    actual = call_with_poisoned_memory(attend_with_mask, x, head_size, mask)
    expected = compute_attention(x, head_size, 0 if mask is None else mask)
    assert_relative_error_within(actual, expected, TOLERANCES[x.dtype])
    x[0] = math.nan
    assert_same_bits(attend_with_mask(x, head_size, mask)[1], actual[1])


@pytest.mark.parametrize(("view", "factor_batch", "has_norms"), [("cropped", 1, True), ("transposed", 2, False)])
def test_rotation_of_views(view, factor_batch, has_norms, make_tensor):  # noqa: F811
    x, mask, angles = make_tensor(2, 19, 3 * HEADS * 40), make_tensor(2, 1, 19, 19), make_tensor(factor_batch, 19, 40)
    rotation, weights = [angles.cos(), angles.sin()], [*make_tensor(2, 40)] if has_norms else None
    norms = ([*map(VIEWS[view], weights)], (0.5, 1e-6)) if has_norms else ()
    arguments = VIEWS[view](x), 40, VIEWS[view](mask), [*map(VIEWS[view], rotation)], *norms
    expected = compute_attention(x, 40, mask, rotation, weights, (0.5, 1e-6))
    assert_relative_error_within(
        call_with_poisoned_memory(attend_with_mask, *arguments), expected, 2 * TOLERANCES[x.dtype]
    )


def test_a_query_without_keys_gives_zeros_and_a_finite_mask_keeps_its_keys(make_tensor):  # noqa: F811
    x = make_tensor(2, 5, 3 * HEADS * 8)
    mask = x.new_tensor([-math.inf, -3e38], dtype=torch.float32).view(2, 1, 1, 1)
    actual = attend_with_mask(x, 8, mask)
    assert not actual[0].any()
    assert_relative_error_within(actual[1], x[1, :, 32:].double().mean(0).expand(5, -1), TOLERANCES[x.dtype])


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((35, 3, 2, 40), "cropped"),
        ((1, 66, 1, 8), "transposed"),
        pytest.param((9, 200, 8, 128), "offset-8", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_distance_scores(shape, view, make_tensor):  # noqa: F811
    query, table, is_padding = make_tensor(*shape), make_tensor(7, shape[3]), make_tensor(*shape[:2]) > 1
    rows = (make_tensor(shape[1], shape[1]) * 3).long() % 7
    actual = call_with_poisoned_memory(score_distances, (VIEWS[view](query), VIEWS[view](table), rows, is_padding))
    products = query.double().transpose(1, 2) @ table.double().T / math.sqrt(shape[3])
    is_hidden = is_padding[:, None, None].expand_as(actual)
    assert (actual[is_hidden] == torch.finfo(query.dtype).min).all()
    expected = products.gather(3, rows.expand_as(actual)).masked_fill(is_hidden, 0)
    assert_relative_error_within(actual.masked_fill(is_hidden, 0), expected, TOLERANCES[query.dtype])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((5,), "must hold queries, keys and values of head_size=5"),
        ((4, torch.ones(2, 3, 5, 5)), "mask must broadcast"),
        ((4, None, [torch.ones(3, 5, 4)] * 2), "1 or 2 utterances"),
        ((4, None, [torch.ones(1, 6, 4)] * 2), "cosines must have shape"),
        ((4, None, [torch.ones(1, 5, 4)] * 2, [torch.ones(4), torch.ones(8)]), "key_weight must have shape"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        attend_with_mask(torch.ones(2, 5, 24), *arguments)
