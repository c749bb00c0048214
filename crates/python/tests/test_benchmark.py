"""The peer benchmark's own logic. Nothing here asserts a speed."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

BENCH = Path(__file__).parents[1] / "bench"
UNRULY_PEERS = """
import os, time, cases, contenders, peers, problem

problem.ROTATION_BYTES, peers.LIMIT_SECONDS = 0, 3
peers.cpu_cases = lambda: [cases.Case("tiny", (40, 40, 7))]
peers.timing.cpu_us = lambda *_: 1.0
unruly = {
    "raises": lambda p: 1 / 0,
    "crashes": lambda p: os._exit(1),
    "hangs": lambda p: time.sleep(100),
    "wrong": lambda p: lambda i: p.q,
}
contenders.ON_CPU = {name: problem.Contender(bool, run) for name, run in unruly.items()} | contenders.ON_CPU
peers.main()
"""


def test_each_kind_of_case_matches_its_reference(need, monkeypatch):
    need("torch")
    import cases
    import contenders
    import problem

    monkeypatch.setattr(problem, "ROTATION_BYTES", 0)
    for case in cases.cuda_cases():
        lengths = tuple(min(length, 70) for length in case.lengths[:2])
        sizes = {"q_tokens": min(case.q_tokens, 70), "shared_prefix": min(case.shared_prefix, 32)}
        small = problem.Problem(dataclasses.replace(case, lengths=lengths, **sizes), "cpu")
        assert small.error(contenders.ON_CUDA["warpcell"].prepare(small)(0)) < 0.01, case.name


def test_a_failing_contender_does_not_stop_the_rest(need, tmp_path):
    need("torch")
    command = [sys.executable, "-c", UNRULY_PEERS, tmp_path / "results.json", "--device=cpu"]
    result = subprocess.run(command, cwd=BENCH, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 1 and "failed: tiny: raises" in result.stderr, result.stderr
    runs = json.loads((tmp_path / "results.json").read_text())["cases"]["tiny"]["runs"]
    failures = {name: run["failed"].split()[0] for name, run in runs.items() if "failed" in run}
    expected = {
        "raises": "ZeroDivisionError:",
        "crashes": "crashed,",
        "hangs": "crashed,",
        "wrong": "ValueError:",
    }
    assert failures == expected
    assert runs["warpcell"]["us"] == runs["sdpa-folded"]["us"] == 1


def test_the_report_shows_losses_and_keeps_names_as_text(need, tmp_path):
    need("matplotlib")
    import report

    def row(name, ours):
        times = {"read": 1, "warpcell": ours, "fi-slow": 9, "fi-fast": 4}
        return report.Row(name, "decode", 1, {contender: {"us": us} for contender, us in times.items()})

    rows = [row("won", 0.5), row("<a|$b$>", 8)]
    table = report.markdown({"device": "cuda", "machine": "a GPU", "versions": {}}, rows)
    assert r"| \<a\|$b$\> | 1.0 | 8.0 | 4.0 (fast) | **0.50x** |" in table
    assert "geometric mean 2.00x of 2 cases, 1 lost" in table
    report.plot("a GPU", rows, tmp_path / "plot.svg")
    assert "<a|$b$>" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


def test_the_cpu_report_has_a_mean_for_each_cache_type(need):
    need("matplotlib")
    import report

    def row(cache, **times):
        return report.Row("case", "decode", 1, {name: {"us": us} for name, us in times.items()}, cache)

    peers = {"sdpa-slow": 9, "matmul-fast": 4}
    rows = [row("bf16", read=1, warpcell=ours, **peers) for ours in (1, 4)] + [
        row("int4", read=1, warpcell=5)
    ]
    table = report.markdown({"device": "cpu", "machine": "a CPU", "versions": {}}, rows)
    assert "| bf16 | 2 | 50% | 2.00x | 1.00x |" in table
    assert "| int4 | 1 | 20% |  |  |" in table
