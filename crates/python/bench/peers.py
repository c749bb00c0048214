"""Time warpcell beside its peers in one run, and beside the time to merely read the cache.

On CUDA the peers are FlashInfer (compile it first, with flashinfer_peers.py) and PyTorch's SDPA; on the CPU,
PyTorch's ways. Every result is compared with a float32 reference before it is timed. A contender that fails,
crashes or hangs is recorded as such, and the rest go on. report.py makes tables and a plot of the results.
"""

import argparse
import json
import multiprocessing
import platform
import re
import signal
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import contenders
import flashinfer_peers
import timing
import torch
import warpcell
from cases import Case, cpu_cases, cuda_cases
from problem import Contender, Problem

Record = dict[str, Any]
LIMIT_SECONDS = 90


class Results:
    """The JSON file, saved at every step, so that a new worker can go on where the last one died."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.data: Record = json.loads(path.read_text())

    def save(self) -> None:
        partly = self.path.with_name(self.path.name + ".part")
        partly.write_text(json.dumps(self.data, indent=1) + "\n")
        partly.replace(self.path)

    def attempt(self, runs: Record, name: str, measure: Callable[[], Record]) -> None:
        runs[name] = {"failed": f"crashed, or took over {LIMIT_SECONDS} s"}
        self.save()
        # The signal's default action ends even a process that is stuck in the driver.
        signal.alarm(LIMIT_SECONDS)
        try:
            runs[name] = measure()
        except Exception as error:  # noqa: BLE001 - whatever a contender raises is its result.
            runs[name] = {"failed": f"{type(error).__name__}: {error}"[:500]}
            self.save()
            if self.data["device"] == "cuda":
                _exit_if_cuda_is_broken()
        signal.alarm(0)
        self.save()


def _exit_if_cuda_is_broken() -> None:
    """A kernel's fault spoils the context, and a failed capture spoils PyTorch's stream and generator."""
    torch.randn(1, device="cuda").item()
    if torch.cuda.current_stream() != torch.cuda.default_stream():
        sys.exit(1)


def _measure(contender: Contender, p: Problem) -> Record:
    call = contender.prepare(p)
    error = p.error(call(0))
    # Some peers round q and the weights to fp8 too.
    if not error < (0.1 if p.case.kv_dtype == "fp8" else 0.01):
        raise ValueError(f"wrong result: relative error {error:.3g}")
    on_cuda = p.device == "cuda"
    times = timing.cuda_times(call, p.bytes, p.copies) if on_cuda else {"us": timing.cpu_us(call, p.copies)}
    warpcell.check_faults()
    return {name: round(us, 2) for name, us in times.items()} | {"error": float(f"{error:.2g}")}


def _read(p: Problem) -> Record:
    return {
        "us": round((timing.cuda_read_us if p.device == "cuda" else timing.cpu_read_us)(p.bytes, p.copies), 2)
    }


def _machine(device: str) -> Record:
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        name = f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
    versions = {"warpcell": warpcell.__version__, "PyTorch": torch.__version__}
    for found in metadata.distributions(name="flashinfer-python"):
        versions["FlashInfer"] = found.version
    return {"device": device, "machine": name, "versions": versions}


def _work(args: argparse.Namespace, cases: list[Case], field: dict[str, Contender]) -> None:
    warnings.simplefilter("ignore", DeprecationWarning)
    warpcell.set_num_threads(torch.get_num_threads())
    results = Results(args.results)
    results.data = _machine(args.device) | results.data
    for case in cases:
        row = results.data["cases"].setdefault(case.name, {"kind": case.kind, "runs": {}})
        entered = {name: partial(_measure, each) for name, each in field.items() if each.enters(case)}
        pending = {name: run for name, run in ({"read": _read} | entered).items() if name not in row["runs"]}
        if not pending:
            continue
        problem = Problem(case, args.device)
        row |= {"bytes": problem.bytes, "cache": case.kv_dtype}
        for name, run in pending.items():
            results.attempt(row["runs"], name, partial(run, problem))
        print(f"{case.name:24}", " | ".join(_summary(*run) for run in row["runs"].items()), flush=True)
        del problem
        torch.cuda.empty_cache()


def _summary(name: str, run: Record) -> str:
    if "failed" in run:
        return f"{name} FAILED: {run['failed'][:150]!r}"
    others = (f" {clock} {run[f'{clock}_us']}" for clock in ("apart", "eager") if f"{clock}_us" in run)
    return f"{name} {run['us']}{''.join(others)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--case", type=re.compile, default="", help="only cases that match this pattern")
    parser.add_argument("--only", type=re.compile, default="", help="only contenders that match this pattern")
    args = parser.parse_args()
    if args.device == "cuda":
        cases, field = (
            cuda_cases(),
            contenders.ON_CUDA | flashinfer_peers.CONTENDERS,
        )
        flashinfer_peers.forbid_compiling()
    else:
        cases, field = cpu_cases(), contenders.ON_CPU
    cases = [case for case in cases if args.case.search(case.name)]
    field = {name: contender for name, contender in field.items() if args.only.search(name)}
    if not cases or not field:
        parser.error("no case, or no contender, matches")
    args.results.write_text('{"cases": {}}\n')
    while True:
        before = args.results.read_text()
        worker = multiprocessing.get_context("fork").Process(target=_work, args=(args, cases, field))
        worker.start()
        worker.join()
        if worker.exitcode == 0:
            break
        if args.results.read_text() == before:
            sys.exit("the benchmark cannot go on")
    rows = Results(args.results).data["cases"].items()
    failed = [f"{case}: {name}" for case, row in rows for name, run in row["runs"].items() if "failed" in run]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
