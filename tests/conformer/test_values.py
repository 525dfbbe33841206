"""Results on every backend. Most tests share one width and tap count, and so one compiled kernel."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from avkernels import ConformerOptions, conformer_conv_module, explain
from tests.assertions import VIEWS, assert_same_bits, call_with_poisoned_memory
from tests.conformer.oracle import assert_close, check_conformer, compute_expected, make_inputs

WIDTH, TAPS = 128, 7
NO_RESIDUAL = ConformerOptions(residual=False)
CAUSAL = ConformerOptions(padding="causal", residual=False)


@pytest.fixture
def inputs(half, device):
    return make_inputs(3, 37, WIDTH, TAPS, half, device)


@pytest.mark.parametrize("shape", [(2, 137, 256, 15), (3, 64, 128, 7), (5, 33, 192, 31)])
def test_default_options(shape, half, device):
    check_conformer(make_inputs(*shape, half, device), options=NO_RESIDUAL)


@pytest.mark.parametrize("batch, frames", [(1, 1), (5, 1), (2, 3), (1, 64), (1, 65), (0, 5), (2, 0), (2, 130)])
def test_tiny_and_empty_inputs(batch, frames, half, device):
    check_conformer(make_inputs(batch, frames, WIDTH, TAPS, half, device))


def test_unaligned_widths(half, device):
    inputs = make_inputs(2, 21, 100, 4, half, device, inner=75)
    options = CAUSAL._replace(mid_norm="layer", activation="gelu")
    y = check_conformer(inputs, options=options)
    cache, chunks = y.new_zeros(2, 3, 75), []
    for chunk in inputs["x"].split(11, 1):
        output, cache = call_with_poisoned_memory(
            conformer_conv_module, **inputs | {"x": chunk}, cache=cache, options=options
        )
        chunks.append(output)
    assert_close(torch.cat(chunks, 1), compute_expected(**inputs, options=options))


def test_more_taps_than_frames_with_swoosh_in_float16(backend, device):
    inputs = make_inputs(2, 40, 144, 63, torch.float16, device, inner=176) | dict.fromkeys(["bn_w", "bn_b"])
    check_conformer(inputs, options=ConformerOptions(mid_norm="none", activation="swoosh_r", residual=False))


@pytest.mark.parametrize(
    "options",
    [
        {"pre_norm": "rms"},
        {"pre_norm": "none"},
        {"mid_norm": "layer", "mid_eps": 0.1},
        {"mid_norm": "rms", "padding": "causal"},
        {"padding": (1, 5)},
        {"padding": (0, 6)},
    ],
    ids=str,
)
def test_options(options, inputs):
    if options.get("pre_norm") == "none":
        inputs |= dict.fromkeys(["ln_w", "ln_b"])
    check_conformer(inputs, eps=0.05, dw_bias=inputs["b1"][:WIDTH], options=NO_RESIDUAL._replace(**options))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_random_shapes_strides_and_options(data, half, device):
    batch, frames = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 400 if device.type == "cuda" else 20))
    left = data.draw(st.integers(0, TAPS - 1))
    norms = {"pre_norm": st.sampled_from(["layer", "rms"]), "mid_norm": st.sampled_from(["affine", "layer"])}
    options = data.draw(st.fixed_dictionaries(norms | {"residual": st.booleans()}))
    inputs = make_inputs(batch, frames, WIDTH, TAPS, half, device)
    if lengths := data.draw(st.none() | st.lists(st.integers(1, frames), min_size=batch, max_size=batch)):
        inputs["lengths"] = torch.tensor(lengths, device=device)
    for name in inputs:
        if view := data.draw(st.sampled_from([None, None, *VIEWS]), label=name):
            inputs[name] = VIEWS[view](inputs[name])
    check_conformer(inputs, options=ConformerOptions(padding=(left, TAPS - 1 - left), **options))


def test_every_vector_is_optional(inputs):
    check_conformer(inputs | dict.fromkeys(["ln_w", "ln_b", "b1", "bn_w", "bn_b", "b2"]), options=NO_RESIDUAL)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, None])
def test_batch_norm_statistics_and_conv1d_weights(dtype, inputs, half):
    inputs = {name: t.to(dtype or half) if t.dim() == 1 else t for name, t in inputs.items()}
    inputs |= {"w1": inputs["w1"][..., None], "dw": inputs["dw"][:, None], "w2": inputs["w2"][..., None]}
    stats = inputs["b1"][WIDTH:], inputs["ln_w"].square()
    check_conformer(inputs, dw_bias=inputs["b1"][:WIDTH], bn_stats=stats, options=NO_RESIDUAL._replace(mid_eps=0.1))


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_every_argument(view, inputs, device):
    mask = torch.arange(3 * 37, device=device).view(3, 37) % 5 > 0
    check_conformer({name: VIEWS[view](tensor) for name, tensor in inputs.items()}, mask=mask.T.contiguous().T)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x[:, 3:30],
        lambda x: x[:, ::2],
        lambda x: x[:, 5:6],
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: torch.cat([x, x * torch.nan], 2)[..., :WIDTH],
    ],
    ids=["time-major", "time-slice", "every-other-frame", "one-frame", "expanded", "channel-slice"],
)
def test_views_of_x(view, inputs, device):
    check_conformer(inputs | {"x": view(inputs["x"])}, lengths=torch.tensor([37, 0, 9, 0, 20, 0], device=device)[::2])


@pytest.mark.parametrize("rows", ["large", "constant", "offset", "gates"])
def test_ill_conditioned_inputs(rows, inputs):
    x = inputs["x"]
    if rows == "gates":
        inputs["b1"][WIDTH:] = 100 * inputs["b1"][WIDTH:].sign()
    else:
        inputs["x"] = {"large": 300 * x.sign(), "constant": (100 * x[..., :1]).repeat(1, 1, WIDTH), "offset": x + 100}[
            rows
        ]
    check_conformer(inputs, options=NO_RESIDUAL)


@pytest.mark.parametrize("scale", [1e5, 1e-6])
def test_range_of_bfloat16(scale, inputs, half):
    if half != torch.bfloat16:
        pytest.skip("float16 does not hold these values")
    inputs |= dict.fromkeys(["ln_w", "ln_b", "b1", "bn_b", "b2"]) | {"x": inputs["x"] * scale}
    inputs["w1"][WIDTH:] /= max(scale, 1)  # keeps the gates where the result is well conditioned
    check_conformer(inputs, options=NO_RESIDUAL._replace(pre_norm="none"))


@pytest.mark.parametrize("fill", [0, 1e4, torch.nan])
@pytest.mark.parametrize("mask_dtype", [torch.int64, torch.int32, torch.bool])
def test_padding_does_not_affect_valid_frames(fill, mask_dtype, half, device):
    inputs, lengths = make_inputs(3, 70, 192, 31, half, device), torch.tensor([70, 40, 1], device=device)
    mask = torch.arange(70, device=device) < lengths[:, None]
    inputs["x"][~mask] = fill
    valid = {"mask": mask} if mask_dtype == torch.bool else {"lengths": lengths.to(mask_dtype)}
    y = call_with_poisoned_memory(conformer_conv_module, **inputs, **valid, options=NO_RESIDUAL)
    for utterance, length in enumerate(lengths.tolist()):
        utterance_inputs = inputs | {"x": inputs["x"][utterance, None, :length]}
        assert_close(y[utterance, None, :length], compute_expected(**utterance_inputs, options=NO_RESIDUAL))


def test_lengths_outside_the_frames_are_clamped(inputs, device):
    check_conformer(inputs, lengths=torch.tensor([2**40, 0, -3], device=device))


def test_nan_does_not_propagate_to_earlier_frames_or_other_utterances(inputs):
    finite_output = conformer_conv_module(**inputs, options=CAUSAL)
    inputs["x"][1, 33] = torch.nan
    y = conformer_conv_module(**inputs, options=CAUSAL)
    assert y[1, 33:].isnan().all()
    assert_same_bits(y[:, :33], finite_output[:, :33])
    assert_same_bits(y[::2], finite_output[::2])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_frame_affects_exactly_its_window(value, half, device):
    inputs = make_inputs(2, 300, WIDTH, TAPS, half, device)
    finite_output, affected = conformer_conv_module(**inputs), torch.zeros(2, 300, dtype=torch.bool, device=device)
    for utterance, frame in (0, 127), (0, 299), (1, 160):
        inputs["x"][utterance, frame, 5] = value
        affected[utterance, frame - 3 : frame + 4] = True
    y = conformer_conv_module(**inputs)
    assert y[affected].isnan().all()
    assert_same_bits(y[~affected], finite_output[~affected])


@pytest.mark.parametrize("chunks", [[1, 4, 32], [30, 0, 7], [1] * 8 + [29]], ids=str)
def test_streaming_matches_offline(chunks, inputs):
    cache, outputs = inputs["x"].new_zeros(3, TAPS - 1, WIDTH), []
    for chunk in inputs["x"].split(chunks, 1):
        y, cache = call_with_poisoned_memory(
            conformer_conv_module, **inputs | {"x": chunk.contiguous()}, cache=cache, options=CAUSAL
        )
        outputs.append(y)
    assert_close(torch.cat(outputs, 1), compute_expected(**inputs, options=CAUSAL))


def test_streams_advance_by_their_own_lengths(inputs, device):
    x, expected = inputs["x"], compute_expected(**inputs, options=CAUSAL)
    cache, consumed_frames = x.new_zeros(3, TAPS - 1, WIDTH), [0, 0, 0]
    for lengths in [12, 3, 8], [12, 0, 2], [12, 12, 12]:
        chunk = torch.full_like(x[:, :12], torch.nan)
        for stream, length in enumerate(lengths):
            chunk[stream, :length] = x[stream, consumed_frames[stream] : consumed_frames[stream] + length]
        keywords = {"lengths": torch.tensor(lengths, device=device), "cache": cache, "options": CAUSAL}
        y, cache = call_with_poisoned_memory(conformer_conv_module, **inputs | {"x": chunk}, **keywords)
        for stream, length in enumerate(lengths):
            assert_close(
                y[stream, :length], expected[stream, consumed_frames[stream] : consumed_frames[stream] + length]
            )
            consumed_frames[stream] += length


def test_cached_call_is_still_validated(inputs):
    check_conformer(inputs, options=ConformerOptions(padding=(2, 4)))
    check_conformer(inputs, options=ConformerOptions(padding=[4, 2]))
    with pytest.raises(ValueError, match="padding must be"):
        conformer_conv_module(**inputs, options=ConformerOptions(padding=(2, 5)))
    with pytest.raises(ValueError, match="b2 must have shape"):
        conformer_conv_module(**inputs | {"b2": inputs["b1"]}, options=ConformerOptions(padding=(2, 4)))


def test_changed_weights_are_used(inputs):
    check_conformer(inputs)
    for tensor in inputs.values():
        tensor.data.mul_(1.25)
    check_conformer(inputs)


def test_the_forced_backend_is_the_one_that_runs(backend, inputs):
    assert explain(conformer_conv_module, **inputs).backend == backend


@pytest.mark.hopper
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("view", ["offset-1", "transposed"])
def test_float32(view, backend, device):
    inputs, lengths = make_inputs(3, 137, WIDTH, TAPS, torch.float32, device), torch.tensor([137, 40, 1], device=device)
    check_conformer(inputs, lengths=lengths, options=NO_RESIDUAL)
    views = {name: VIEWS[view](tensor) for name, tensor in inputs.items()} | dict.fromkeys(["ln_w", "ln_b"])
    options = ConformerOptions(pre_norm="none", padding="causal", mid_norm="layer")
    y, cache = check_conformer(views, options=options), inputs["x"].new_zeros(3, TAPS - 1, WIDTH)
    for chunk, expected in zip(views["x"].split(70, 1), y.split(70, 1), strict=True):
        actual, cache = conformer_conv_module(**views | {"x": chunk}, cache=cache, options=options)
        assert_close(actual, expected)
