"""python -m avkernels."""

import argparse
import json

import pytest
import torch

import avkernels
from avkernels.cli import main, precompile
from avkernels.cli.models import SPEECH_ENCODERS, VAES
from avkernels.cli.samples import GRADIENT_SAMPLE_NAMES, SAMPLES
from avkernels.dispatch import compile_cache
from avkernels.dispatch.conv.im2col import should_use_im2col
from avkernels.ops.operator import override_config
from tests.fresh_process import run_command


def explain_calls(*argv):
    pytest.importorskip("cutlass.cute")
    parser = argparse.ArgumentParser()
    precompile.add_arguments(parser)
    return precompile.explain_calls(parser.parse_args(argv))


def list_fallbacks(explanations):
    return [call for call in explanations if call.backend != "hopper" and "has no Hopper kernel" not in call.reason]


def list_specs(*argv):
    explanations = explain_calls(*argv)
    assert not list_fallbacks(explanations)
    return {spec for explanation in explanations for spec in explanation.kernels}


def get_error_message(capsys, *argv):
    with pytest.raises(SystemExit, match="2"):
        main(["precompile", *argv])
    return capsys.readouterr().err


def test_report_describes_the_machine_and_checks_each_op():
    output = run_command("-m", "avkernels").stdout
    assert torch.__version__.partition("+")[0] in output and str(compile_cache.get_cache_directory()) in output
    assert output.count(" ok ") == len(SAMPLES) + len(GRADIENT_SAMPLE_NAMES) + 1
    assert output.endswith("All checks passed.\n")


def test_incorrect_result_fails_the_check(monkeypatch, capsys):
    outputs = iter([torch.ones(4), torch.full((4,), 2.0)])
    sample = SAMPLES["layout"]

    def conv3d_layout_transform(x, g):
        return next(outputs)

    wrong_sample = sample._replace(build=lambda *args: (conv3d_layout_transform, sample.build(*args)[1]))
    monkeypatch.setitem(SAMPLES, "layout", wrong_sample)
    assert main([]) == 1
    assert "Checks failed: conv3d_layout_transform\n" in capsys.readouterr().out


def test_cache_filled_with_no_gpu_is_hit_by_another_process(tmp_path, monkeypatch, caplog):
    pytest.importorskip("cutlass.cute")
    command = ["-m", "avkernels", "precompile", "--op", "anyres", "--shape", "2,2,2,336", "8,2,2,336"]
    result = run_command(*command, cwd=tmp_path, HOME=tmp_path, AVKERNELS_CACHE_DIR="~/cache", CUDA_VISIBLE_DEVICES="")
    assert "compiling" in result.stderr
    monkeypatch.setenv("AVKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    pixels = torch.empty(2, 672, 672, 3, dtype=torch.uint8, device="meta")
    assert avkernels.precompile(avkernels.any_res_image_split, pixels, [0.5] * 3, [0.5] * 3, 2, 2).kernels
    assert "compiling" not in caplog.text


def test_unwritable_cache_is_an_error(tmp_path, monkeypatch, capsys):
    pytest.importorskip("cutlass.cute")
    (tmp_path / "file").touch()
    monkeypatch.setenv("AVKERNELS_CACHE_DIR", str(tmp_path / "file/cache"))
    assert "cannot store the kernels" in get_error_message(capsys, "--op", "norm", "--shape", "1,96,2,8,8")


@pytest.mark.parametrize("target", ["H100", "H20"])
@pytest.mark.parametrize("op", SAMPLES)
def test_each_op_has_kernels_to_precompile(op, target):
    assert list_specs("--op", op, "--shape", ",".join(map(str, SAMPLES[op].shape)), "--target", target)


@pytest.mark.parametrize("arguments", ["--op conv --shape 1,64,32,3,16,16", "--model wan2.1 --shape 1,5,64,64"])
def test_gradients_add_the_backward_kernels(arguments):
    pytest.importorskip("diffusers")
    forward, training = (list_specs(*arguments.split(), *flag) for flag in ((), ("--gradients",)))
    assert forward < training
    assert "WeightGradSpec" in {type(spec).__name__ for spec in training - forward}


def test_processor_has_kernels_for_float32_and_the_requested_dtype():
    assert len(list_specs("--op", "processor")) == 2


@pytest.mark.parametrize("model", VAES)
def test_each_vae_has_kernels_to_precompile(model):
    pytest.importorskip("diffusers")
    with override_config(should_use_im2col, lambda *times: False):
        assert list_specs("--model", model, "--shape", "1,1,64,64")


def test_small_vae_call_leaves_the_hopper_kernels_only_for_im2col():
    pytest.importorskip("diffusers")
    fallbacks = list_fallbacks(explain_calls("--model", "ltx2", "--shape", "1,1,64,64"))
    assert fallbacks
    assert all("im2col" in call.reason for call in fallbacks)


@pytest.mark.parametrize("model", SPEECH_ENCODERS)
def test_each_speech_encoder_has_kernels_to_precompile(model):
    pytest.importorskip("transformers")
    assert list_specs("--model", model, "--shape", "2,100")


@pytest.mark.parametrize(
    "model_type",
    [
        *("granite_speech_plus", "granite_speech5_encoder", "gemma4_audio", "phi4_multimodal", "lasr_encoder"),
        *("cohere_asr_v2_encoder", "fastspeech2_conformer"),
    ],
)
def test_fused_layers_are_traced_through_their_encoder(model_type, tmp_path):
    if model_type not in pytest.importorskip("transformers").CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    specs = list_specs("--model", str(tmp_path), "--shape", "2,100")
    assert any("Linear" in type(spec).__name__ for spec in specs)


def test_model_directory_gives_its_own_sizes(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "parakeet_encoder", "hidden_size": 176}))
    specs = list_specs("--model", str(tmp_path), "--shape", "2,100")
    assert {spec.width for spec in specs if hasattr(spec, "width")} == {176}
    expected = {"AttentionSpec", "ConformerSpec", "LayerNormSpec", "LinearSpec", "SplitLinearSpec", "SubsamplingSpec"}
    assert {type(spec).__name__ for spec in specs} == expected


def test_pipeline_directory_under_home_gives_its_vae(tmp_path, monkeypatch):
    pytest.importorskip("diffusers")
    (tmp_path / "pipeline/vae").mkdir(parents=True)
    (tmp_path / "pipeline/config.json").write_text("{}")
    (tmp_path / "pipeline/vae/config.json").write_text(json.dumps(VAES["wan2.1"]))
    expected = list_specs("--model", "wan2.1", "--shape", "1,1,64,64")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert list_specs("--model", "~/pipeline", "--shape", "1,1,64,64") == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op conv", "needs --shape B,Cin,Cout,T,H,W"),
        ("--op conv --shape 1,8,8,0,4,4", "integers from 1 to"),
        ("--op conv --shape 1,8,8,a,4,4", "integers from 1 to"),
        ("--op conv --shape 1,8,8,4,4,99999999999999999999", "integers from 1 to"),
        ("--op conv --shape 1,8,8,100000,100000,100000", "exceeds the limit of 256 GiB"),
        ("--op layout --shape 1000000,1000000,1000000,1000000,1000000", "overflow"),
        ("--op conformer --shape 1,8,64,4", "even"),
        ("--model wan2.1", "needs --shape B,T,H,W"),
        ("--model wan2.1 --shape 1,1000001,480,832", "T <= 4097"),
        ("--model wan2.1 --shape 1,1,100000,64 --tiling", "H and W <= 16384"),
        ("--model wan2.1 --shape 100000,81,480,832", "B*T*H*W <="),
        ("--model wan2.2 --shape 1,5,50,50", "cannot encode a video of shape (1, 5, 50, 50)"),
        ("--model ltx --shape 1,1,50,50", "cannot encode a video of shape (1, 1, 50, 50)"),
        ("--model flux --shape 1,5,64,64", "T must be 1 for a model of images"),
        ("--model parakeet --shape 1,2,3", "takes --shape B,T"),
        ("--model parakeet --shape 100000,100000", "B*T <="),
        ("--model wan3", "one of wan2.1"),
    ],
)
def test_invalid_argument_error_names_the_cause(arguments, message, capsys):
    pytest.importorskip("diffusers")
    assert message in get_error_message(capsys, *arguments.split())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "is not valid JSON"),
        ("[]", "neither a diffusers VAE nor a transformers model"),
        ('{"_class_name": "AutoencoderOobleck"}', "accelerates no part of AutoencoderOobleck"),
        ('{"_class_name": "AutoencoderUnknown"}', "no attribute AutoencoderUnknown"),
        ('{"_class_name": "AutoencoderKLWan", "base_dim": null}', "TypeError"),
    ],
)
def test_invalid_config_error_names_the_cause(config, message, tmp_path, capsys):
    pytest.importorskip("diffusers")
    (tmp_path / "config.json").write_text(config)
    assert message in get_error_message(capsys, "--model", str(tmp_path), "--shape", "1,1,64,64")
