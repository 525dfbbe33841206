"""The fine-tuning example and the benchmark."""

import runpy

import pytest

from perf import training_steps, vae_training
from tests.fresh_process import ROOT
from tests.integrations.conftest import force_fused_path_on_cpu  # noqa: F401 (a fixture for every test)


def test_fine_tuning_follows_the_loss_curve_of_stock(device, fused_methods):
    example = runpy.run_path(str(ROOT / "examples" / "finetune_vae.py"))
    expected, actual = example["main"](30 if device.type == "cuda" else 4)
    assert fused_methods
    assert actual == pytest.approx(expected, rel=2e-2 if device.type == "cuda" else 1e-4)
    assert device.type == "cpu" or sum(actual[-5:]) < 0.8 * sum(actual[:5])


def test_the_benchmark_reports_both_errors():
    stock, accelerated = vae_training.main(["--job", "tiny", "--trainable"])
    assert 0 < accelerated["error"] <= 1.5 * stock["error"]


def test_the_benchmark_of_steps_reports_each_case(capsys):
    cases = ["conv:1,8,8,2,4,4", "norm_conv:1,8,8,2,4,4", "conformer:2,5,16,3"]
    training_steps.main([*cases, "--without-hopper"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == cases
