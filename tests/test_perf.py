"""The benchmark scripts run, and report what they measure."""

import contextlib
import dataclasses
import json
import random

import pytest
import torch

from avkernels import explain
from perf import report, roofline, sweep
from perf.alternatives import CONFIG_SPACES
from perf.hardware_limits import HardwareLimits
from perf.measure import Row, Settings, measure_problem
from perf.ops import conv, get_benchmarks
from perf.ops.base import Problem
from perf.timing import DEVICE
from perf.variants import Measurement
from tests.assertions import assert_relative_error_within
from tests.fresh_process import run_command

H100 = HardwareLimits("H100", copy_rate=3e12, matmul_rate=8e14, datasheet_rate=1e15)


def test_roofline_checks_times_and_plots_every_op(tmp_path):
    output = tmp_path / "roofline.json"
    stdout = run_command("perf/roofline.py", "--output", output, "--processes", 2, CUDA_VISIBLE_DEVICES="").stdout
    assert "No CUDA GPU" in stdout
    rows = json.loads(output.read_text())["rows"]
    assert {row["op"] for row in rows} == set(get_benchmarks())
    assert all(row["seconds"] > 0 and row["baseline_seconds"]["eager"] > 0 for row in rows)
    assert output.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_custom_shape_with_options(tmp_path, capsys):
    output_arguments = ["--output", str(tmp_path / "custom.json")]
    shape = ["--op", "conv", "--shape", "1,32,32,2,5,7", "--variant", "decoder", "--option", "algorithm=direct"]
    assert roofline.main([*shape, *output_arguments, "--peers", "none", "--processes", "1"]) == 0
    measured = capsys.readouterr().out
    assert "1,32,32,2,5,7 decoder" in measured and "vs eager" not in measured
    assert roofline.main(["--show", *output_arguments]) == 0
    assert measured.endswith(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 1,2,3", "needs one --op"),
        ("--op conv --shape 1,2,3", "B,Cin,Cout,T,H,W"),
        ("--op conv --shape 1,1,1,1,1,1 --variant fast", "--variant must be one of"),
        ("--suite huge", "--suite must be"),
    ],
)
def test_invalid_argument_error_names_the_option(arguments, message, capsys):
    with pytest.raises(SystemExit):
        roofline.main(arguments.split())
    assert message in capsys.readouterr().err


def test_released_option_and_suite_names_are_aliases():
    parser = roofline._make_parser()
    released, current = (
        parser.parse_args(text.split()) for text in ("--suite graded --peers best", "--suite headline --baselines best")
    )
    assert released.baselines == current.baselines == ["best"]
    assert roofline._list_suite_problems(released) == roofline._list_suite_problems(current) != []


def test_incorrect_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(conv, "run_stock", lambda x, *args: torch.ones_like(x))
    row = measure_problem("conv", "custom", Problem((1, 32, 32, 2, 5, 7), "ncdhw"), Settings(baselines=()))
    assert "exceeds the tolerance" in row.failure
    assert row.seconds == 0


def test_hardware_limit_fraction_uses_executed_flops():
    row = Row(
        "conv", "headline", "", flops=12 * 10**11, executed_flops=8 * 10**11, bytes=10**8, error=0.0, seconds=1e-3
    )
    record = report.make_row_record(dataclasses.replace(row, baseline_seconds={"eager": 4e-3, "cudnn": 2e-3}), H100)
    expected = {
        "TFLOP/s": "1,200",
        "executed": "800",
        "limit": "compute",
        "of hardware limit": "80%",
        "best baseline": "cudnn",
    }
    assert (expected | {"vs eager": "4.00x", "vs best": "2.00x"}).items() <= record.items()
    record = report.make_row_record(dataclasses.replace(row, bytes=27 * 10**8), H100)
    assert {"GB/s": "2,700", "limit": "memory", "of hardware limit": "90%"}.items() <= record.items()


@pytest.mark.parametrize("variant", ["ncdhw", "decoder"])
def test_conv_baselines_match_the_reference(variant, monkeypatch):
    monkeypatch.setattr(conv, "compile_static", lambda function: function)
    case = conv.build_case(Problem((1, 32, 32, 3, 5, 7), variant), DEVICE)
    for name, baseline in case.baselines.items():
        bias = case.args[2].view(-1, 1, 1, 1) if name == "cudnn" else 0
        assert_relative_error_within(baseline() + bias, case.reference(), 1e-2)


@pytest.mark.parametrize("op", sweep.SWEEP_BENCHMARKS)
def test_sweep_is_seeded(op):
    sampled = sweep.sample_problems(op, seed=1, count=40)
    assert sampled == sweep.sample_problems(op, seed=1, count=40) != sweep.sample_problems(op, seed=2, count=40)
    assert {problem.variant for problem in sampled} <= set(sweep.SWEEP_BENCHMARKS[op].variants)


def test_sweep_runs_and_ranks(tmp_path):
    arguments = ("--op", "conv", "--output", tmp_path / "sweep.json")
    stdout = run_command("perf/sweep.py", *arguments, CUDA_VISIBLE_DEVICES="").stdout
    assert "Worst against eager PyTorch" in stdout and "compile µs" in stdout
    assert "2 cases: 0 failed" in stdout


def test_the_model_sweep_reports_each_size_and_dtype():
    models = pytest.importorskip("perf.models")
    pytest.importorskip("torchvision")
    rows = models.main(["--model", "tiny Wan", "gemma3", "--size", "small", "--seed", "1", "--milliseconds", "0"])
    assert [row["dtype"] for row in rows] == ["float32", "bfloat16"] * 3
    for row in rows:
        assert row["x stock"] == pytest.approx(row["stock ms"] / row["avkernels ms"])
        assert float(row["error"].split()[-1]) < (1e-4 if row["dtype"] == "float32" else 0.05)


def test_the_model_sweep_draws_sizes_from_its_seed_and_names_slow_rows():
    models = pytest.importorskip("perf.models")
    (usual, _), (tenfold, _), (other, _) = (
        models.draw_vae_jobs("Wan 2.1", random.Random(seed), size)
        for seed, size in ((1, "usual"), (1, "tenfold"), (2, "usual"))
    )
    assert tenfold == usual._replace(frames=10 * usual.frames - 9) and other != usual
    seconds = {"stock": 3.0, "compile": 1.0, "avkernels": 2.0}
    cells = models.make_cells({name: Measurement(value, None, None) for name, value in seconds.items()}, [])
    assert (cells["x stock"], cells["result"]) == (1.5, "slower than compile")
    cells = models.make_cells({"avkernels": Measurement(26.0, 6.0, None)}, [], Measurement(2.0, 4.0, None))
    assert (cells["growth"], cells["result"]) == ("13.0, 1.5", "slower than ten usual jobs")


@pytest.mark.parametrize("op", CONFIG_SPACES)
def test_each_alternative_config_can_be_forced(op):
    pytest.importorskip("cutlass.cute")
    problem = Problem((1, 96, 2, 8, 8), "group") if op == "norm" else get_benchmarks()[op].suites["headline"][0]
    problem = dataclasses.replace(problem, variant=problem.variant.replace("both", "to_ndhwc"))
    case, config_space = get_benchmarks()[op].build(problem, torch.device("meta")), CONFIG_SPACES[op]

    def explain_case(option=None):
        with contextlib.nullcontext() if option is None else config_space.force_config(*option):
            return explain(case.op, *case.args, **case.kwargs, target="H100")

    selected, *others = (explain_case([option]) for option in config_space.list_configs(explain_case))
    assert selected == explain_case() and len(set(others) - {selected}) >= 2
