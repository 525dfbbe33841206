"""Host source that differs from the tested releases. An edited copy of the installed file is such a release."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch

from avkernels import accelerate
from avkernels.integrations import comparison
from avkernels.integrations.hosts.tested_sources import DIGESTS_BY_RELEASE
from avkernels.integrations.registry import load_patches
from tests.assertions import assert_relative_error_within
from tests.integrations.record_sources import get_release, import_class, list_argument_digests, list_compared_methods
from tests.vae.models import decode, diffusers, make_latents
from tests.vae.mutation_subjects import build_tiled_vae

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")
WAN = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan")


@pytest.fixture
def load_edited_wan(tmp_path, monkeypatch):
    """Return a function that gives a stock and a second VAE, from the source with one regular expression replaced."""
    assert diffusers.AutoencoderKLWan is WAN.AutoencoderKLWan  # or the lazy import would keep the edited class

    def load_models(pattern, replacement):
        source, count = re.subn(pattern, replacement, Path(WAN.__file__).read_text())
        assert count
        (path := tmp_path / "wan.py").write_text(source)
        spec = importlib.util.spec_from_file_location(WAN.__name__, path)
        monkeypatch.setitem(sys.modules, WAN.__name__, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        monkeypatch.setattr(diffusers, "AutoencoderKLWan", module.AutoencoderKLWan)
        models = build_tiled_vae("wan21"), build_tiled_vae("wan21")
        for vae in models:
            vae.decoder.conv_out.weight.data.mul_(8)  # past the clamp
        return models

    return load_models


def test_a_release_without_the_tiled_clamp_keeps_only_its_tiling_loop(load_edited_wan, fused_methods):
    stock, vae = load_edited_wan(r"dec = torch\.clamp\(dec, .*", "pass")
    assert "tiled_decode differs from the tested releases" in str(accelerate(vae))
    fused_methods.clear()
    expected = decode(stock, make_latents(2, 5, 5))
    assert expected.abs().max() > 1.5
    assert_relative_error_within(decode(vae, make_latents(2, 5, 5)), expected, 2e-5)
    assert {name for _, name in fused_methods} == {"forward"}


def test_other_arithmetic_keeps_the_original_code(load_edited_wan, fused_methods):
    stock, vae = load_edited_wan(r"return x \+ h\b", "return x + 0.99 * h")
    assert not accelerate(vae).replaced
    fused_methods.clear()
    assert torch.equal(decode(vae, make_latents()), decode(stock, make_latents()))
    assert not fused_methods


def test_a_new_attribute_keeps_the_blocks_that_use_it(load_edited_wan):
    stock, vae = load_edited_wan(r"return x \+ h\b", "return x + h * (2 if self.training else 1)")
    assert "unknown attribute training" in str(accelerate(vae))
    for model in (stock, vae):
        model.decoder.mid_block.resnets[0].training = True
    assert_relative_error_within(decode(vae, make_latents()), decode(stock, make_latents()), 2e-5)


def test_a_new_keyword_goes_to_the_original(load_edited_wan):
    stock, vae = load_edited_wan(r"(def _decode\(self, [^)]*)\)([^:]*:\n)", r"\1, gain=1)\2        z = z * gain\n")
    accelerate(vae)
    with torch.no_grad():
        assert_relative_error_within(
            vae._decode(make_latents(), gain=2).sample, stock._decode(make_latents(), gain=2).sample, 2e-5
        )


def test_equivalent_source_is_compared_once_without_side_effects(load_edited_wan, fused_methods, monkeypatch):
    stock, vae = load_edited_wan(r"return x \+ h\b", "return h + x")
    compared, compare_method = [], comparison.compare_method
    monkeypatch.setattr(comparison, "compare_method", lambda *args: compared.append(args[:2]) or compare_method(*args))
    hook_calls, rng_state = [], torch.get_rng_state()
    hook = vae.decoder.register_forward_hook(lambda *args: hook_calls.append(args))
    with hook, torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        accelerate(vae)
    assert len(accelerate(vae).replaced) == 3
    fused_methods.clear()
    assert_relative_error_within(decode(vae, make_latents()), decode(stock, make_latents()), 2e-5)
    assert fused_methods and not hook_calls and torch.equal(torch.get_rng_state(), rng_state)
    assert len(compared) == len(set(compared)) == 6


@pytest.mark.parametrize(
    ("target", "name"),
    [(patch.target, name) for patch, name in list_compared_methods()],
    ids=lambda text: text.split(".")[-1],
)
def test_samples_pass_and_recorded_digests_are_current(target, name):
    pytest.importorskip(target.rpartition(".")[0])
    patch = load_patches()[target]
    digests = comparison.compare_method(patch, name, import_class(target))
    assert digests or target.startswith("torch.")
    if recorded := DIGESTS_BY_RELEASE.get(get_release(patch)):
        digests |= list_argument_digests(patch)
        assert digests <= set(recorded.split()), "run python -m tests.integrations.record_sources"
