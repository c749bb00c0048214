"""Print Markdown tables of the results from peers.py, and plot them against the read limit."""

import argparse
import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

# Prefixes of contenders' names.
FLASHINFER, PYTORCH = ("fi-",), ("sdpa-", "matmul-")


class Row(NamedTuple):
    name: str
    kind: str
    size: int
    runs: dict[str, dict[str, Any]]
    cache: str = ""

    def time(self, contender: str | None, clock: str = "us") -> float | None:
        return self.runs.get(contender or "", {}).get(clock)

    def best(self, family: tuple[str, ...], clock: str = "us") -> str | None:
        times = {
            name: run[clock] for name, run in self.runs.items() if name.startswith(family) and clock in run
        }
        return min(times, key=times.__getitem__, default=None)

    def gain(self, family: tuple[str, ...], clock: str = "us") -> float | None:
        return _ratio(self.time(self.best(family, clock), clock), self.time("warpcell", clock))

    def share(self, contender: str | None, clock: str = "us") -> float | None:
        return _ratio(self.time("read"), self.time(contender, clock))

    def peer_cell(self, family: tuple[str, ...], clock: str = "us") -> str:
        name = self.best(family, clock)
        return (
            f"{self.time(name, clock):.1f} ({name.removeprefix('fi-').removeprefix('sdpa-')})" if name else ""
        )

    def gain_cell(self, family: tuple[str, ...], clock: str = "us") -> str:
        gain = self.gain(family, clock)
        return "" if gain is None else f"{gain:.2f}x" if gain >= 1 else f"**{gain:.2f}x**"


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _cell(value: float | None, form: str = ".1f") -> str:
    return "" if value is None else format(value, form)


def _text(words: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", " ".join(words.split()))


def _table(columns: list[str], lines: Iterable[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(columns) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [columns, rule, *lines])


def _cuda_table(rows: list[Row]) -> str:
    columns = ["Case", "Read limit", "warpcell", "FlashInfer", "Gain", "warpcell, apart", "FlashInfer, apart"]

    def line(row: Row) -> list[str]:
        cells = [_text(row.name), "" if row.kind == "prompt" else _cell(row.time("read"))]
        cells += [_cell(row.time("warpcell")), row.peer_cell(FLASHINFER), row.gain_cell(FLASHINFER)]
        apart = ("warpcell", row.best(FLASHINFER, "apart_us"))
        cells += [_cell(row.time(name, "apart_us")) for name in apart]
        return [*cells, row.gain_cell(FLASHINFER, "apart_us"), row.peer_cell(PYTORCH)]

    return _table([*columns, "Gain, apart", "SDPA, unpaged"], map(line, rows))


def _cuda_sections(rows: list[Row]) -> Iterable[str]:
    decode, features = ([row for row in rows if (row.kind == "decode") == wanted] for wanted in (True, False))
    yield _cuda_table(decode)
    for clock, label in ("us", "back to back"), ("apart_us", "apart"):
        if gains := [gain for row in decode if (gain := row.gain(FLASHINFER, clock))]:
            mean, losses = statistics.geometric_mean(gains), sum(gain < 1 for gain in gains)
            yield f"Gain over FlashInfer, {label}: geometric mean {mean:.2f}x of {len(gains)} cases, {losses} lost."
    yield _cuda_table(features)
    for row in features:
        if row.kind == "prompt" or "warpcell-undeclared" in row.runs:
            times = (
                f"{name} {run['us']:.1f}" for name, run in row.runs.items() if name != "read" and "us" in run
            )
            yield f"Every contender in {_text(row.name)}: {', '.join(times)}."
    eager = [
        [
            _text(row.name),
            _cell(ours),
            *(row.peer_cell(family, "eager_us") for family in (FLASHINFER, PYTORCH)),
        ]
        for row in rows
        if (ours := row.time("warpcell", "eager_us"))
    ]
    yield _table(["Called from a Python loop", "warpcell", "FlashInfer", "SDPA, unpaged"], eager)


def _cpu_table(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        read = [_cell(_ratio(row.size / 1e3, row.time("read"))), _cell(row.time("read"), ".0f")]
        ours = [_cell(row.time("warpcell"), ".0f"), _cell(row.share("warpcell"), ".0%")]
        return [_text(row.name), *read, *ours, row.peer_cell(PYTORCH), row.gain_cell(PYTORCH)]

    columns = ["Case", "Read, GB/s", "Read limit", "warpcell", "Of the limit", "PyTorch, unpaged", "Gain"]
    return _table(columns, map(line, rows))


def _cpu_means(rows: list[Row]) -> str:
    def line(cache: str) -> list[str]:
        own = [row for row in rows if row.cache == cache]
        shares = [share for row in own if (share := row.share("warpcell"))]
        gains = [gain for row in own if (gain := row.gain(PYTORCH))]
        cells = [_text(cache), str(len(shares)), f"{statistics.geometric_mean(shares):.0%}" if shares else ""]
        return cells + [f"{of(gains):.2f}x" if gains else "" for of in (statistics.geometric_mean, min)]

    columns = ["Cache", "Cases", "Of the limit, geometric mean", "Gain, geometric mean", "Least gain"]
    return _table(columns, map(line, dict.fromkeys(row.cache for row in rows)))


def markdown(results: dict[str, Any], rows: list[Row]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    sections = [_text(f"{results['machine']}; {versions}.") + " Microseconds a call; losses are in bold."]
    sections += _cuda_sections(rows) if results["device"] == "cuda" else [_cpu_table(rows), _cpu_means(rows)]
    failures = (
        (row.name, name, run["failed"]) for row in rows for name, run in row.runs.items() if "failed" in run
    )
    sections += [_text(f"{name} failed in {case}: {reason}") for case, name, reason in failures]
    return "\n\n".join(sections)


def plot(machine: str, rows: list[Row], path: Path) -> None:
    """A prompt is bound by arithmetic, so it has no place here."""
    rows = [row for row in rows if row.kind != "prompt"]
    blue, orange = "#0b62a4", "#e07b00"
    series: list[tuple[str, list[float | None], dict[str, Any]]] = [
        ("warpcell", [row.share("warpcell") for row in rows], {"color": blue}),
        (
            "warpcell, calls apart",
            [row.share("warpcell", "apart_us") for row in rows],
            {"c": "none", "ec": blue},
        ),
        (
            "best FlashInfer",
            [row.share(row.best(FLASHINFER)) for row in rows],
            {"color": orange, "marker": "D"},
        ),
        (
            "best PyTorch, unpaged",
            [row.share(row.best(PYTORCH)) for row in rows],
            {"color": "0.4", "marker": "x"},
        ),
    ]
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "warpcell", "text.parse_math": False}
    ):
        figure = Figure(figsize=(9, 1.6 + 0.27 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for label, shares, style in series:
            if points := [(share, index) for index, share in enumerate(shares) if share]:
                across, down = zip(*points, strict=True)
                axes.scatter(across, down, s=32, label=label, zorder=3, **style)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_yticks(range(len(rows)), [row.name for row in rows])
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, max(1.05, axes.get_xlim()[1])))
        axes.set_xlabel("Speed, as a share of merely reading the cache (further right is faster)")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(color="0.9")
        axes.tick_params(length=0)
        axes.set_frame_on(False)
        axes.set_title(f"Decode attention on {machine}", loc="left")
        figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--svg", type=Path, help="where to write the plot")
    args = parser.parse_args()
    results = json.loads(args.results.read_text("utf-8-sig"))
    rows = [
        Row(name, case["kind"], case["bytes"], case["runs"], case.get("cache", ""))
        for name, case in results["cases"].items()
    ]
    print(markdown(results, rows))
    if args.svg:
        plot(results["machine"], rows, args.svg)


if __name__ == "__main__":
    main()
