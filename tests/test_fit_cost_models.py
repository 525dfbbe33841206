"""The cost model fit, on synthetic timings from perturbed constants. Needs no GPU."""

import math
import random

import pytest

from perf import fit_cost_models as fit
from perf.configs import make_config_row
from perf.report import write_json

pytest.importorskip("cutlass.cute")


def write_synthetic_timings(path, name, count, config_limit=8):
    """Return the constants that generated the timings."""
    model, rng, rows = fit.COST_MODELS[name], random.Random(0), []
    constants = fit.scale_constants(model.get_constants(), iter(lambda: math.exp(rng.uniform(-0.4, 0.4)), None))
    for problem in fit.sample_selection_problems(name, 0, count, "H100"):
        arguments, configs = fit.record_selection(name, problem, "H100")
        rows.append(make_config_row(model.op, problem, name))
        with model.override_constants(constants):
            for config in rng.sample(configs, min(len(configs), config_limit)):
                microseconds = model.estimate_microseconds(config, arguments) + 3.0 * model.is_in_cycles
                rows[-1].seconds_by_config[repr(config)] = 1e-6 * microseconds
    write_json(path, None, rows)
    return constants


@pytest.mark.parametrize("name", ["norm", "norm_conv", "conformer"])
def test_fit_recovers_perturbed_constants(tmp_path, name):
    model, path = fit.COST_MODELS[name], tmp_path / "timings.json"
    original, expected = model.get_constants(), write_synthetic_timings(path, name, 30)
    actual = fit.fit_constants(model, fit.load_selections(path, name, "H100"))
    assert dict(fit.flatten_constants(actual)) == pytest.approx(dict(fit.flatten_constants(expected)), rel=0.02)
    assert original and model.get_constants() == original


@pytest.mark.parametrize("name", ["conv", "cudnn", "anyres"])
def test_fit_reproduces_timings_where_constants_are_underdetermined(tmp_path, name):
    model, path = fit.COST_MODELS[name], tmp_path / "timings.json"
    write_synthetic_timings(path, name, 6)
    selections = fit.load_selections(path, name, "H100")

    def compute_max_error(constants):
        with model.override_constants(constants):
            return max(
                abs((model.estimate_microseconds(config, arguments) + 3.0 * model.is_in_cycles) / expected - 1)
                for arguments, microseconds in selections
                for config, expected in microseconds.items()
            )

    assert compute_max_error(fit.fit_constants(model, selections)) < 0.02 < compute_max_error(model.get_constants())


def test_command_prints_constants_and_selection_accuracy(tmp_path, capsys):
    path = tmp_path / "timings.json"
    expected = dict(fit.flatten_constants(write_synthetic_timings(path, "norm", 30)))
    assert fit.main(["--op", "norm", "--timings", str(path)]) == 0
    _, _, *constant_lines, accuracy_line = capsys.readouterr().out.strip().splitlines()
    assert {label: float(new) for label, _, new in map(str.split, constant_lines)} == pytest.approx(expected, rel=0.03)
    assert accuracy_line.endswith("30 of 30 (100%), 0 not timed")
    assert fit.main(["--op", "anyres", "--timings", str(path)]) == 1
    assert "no timings of the anyres candidates" in capsys.readouterr().err
