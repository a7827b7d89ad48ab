"""The results as JSON, and that as Markdown and as a plot."""

import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from comparison.runs import PEAK
from comparison.session import Result, Side
from comparison.table import Llama, Metric, Row, Twin

Json = dict[str, Any]
OUR_FIGURES = (
    "hit_rate",
    "link_bytes_per_token",
    "link_bytes_per_prompt_token",
    "launches_per_token",
    "host_waits_per_token",
)
PARTS = ("dense", "attention", "hits", "copies", "daemon", "small", "gaps", "total")
COLOURS = {"met": "#2a7f62", "missed": "#c8553d", "no goal": "#5b7db1"}
GIB = 1 << 30


def describe_work(row: Row) -> str:
    work, model = row.work, row.work.model
    prompt = f"{work.prompt_tokens:,}" if work.sequences == 1 else f"{work.sequences} x {work.prompt_tokens:,}"
    parts = [
        {
            Metric.DECODE: f"Decode after {prompt}",
            Metric.PROMPT: f"A prompt of {prompt}",
            Metric.FOLLOW_UP: f"{work.follow_up_tokens} more tokens after {prompt} and a reply",
            Metric.START: "Seconds to the first token",
        }[row.metric],
        f"{model.name} twin of {model.layer_count} layers" if isinstance(model, Twin) else model.name,
    ]
    if work.cached_share:
        parts.append(f"{float(work.cached_share):.0%} cached")
    if work.vram:
        parts.append(f"--vram {work.vram}")
    if work.draft_acceptance is not None:
        parts.append(f"a head that is right {work.draft_acceptance:.0%} of the time")
    return ", ".join([*parts, " ".join(row.flags)] if row.flags else parts)


def describe_side(side: Side, metric: Metric) -> Json:
    return {
        "value": side.median(metric),
        **{key: side.median(key) for key in (PEAK, *OUR_FIGURES) if key in side.samples[0]},
        "settings": side.run.settings,
        "command": side.run.command,
        "samples": side.samples,
    }


def describe_result(result: Result) -> Json:
    row = result.row
    out: Json = {
        "name": row.name,
        "work": describe_work(row),
        "metric": row.metric,
        "against": row.baseline if isinstance(row.baseline, Llama) else "our other settings",
        "goal": row.goal,
        "ratio": result.ratio,
        "verdict": result.verdict,
        "reason": result.reason or None,
        "device": result.profiled.get("device"),
        "profile": result.profiled.get("profile"),
    }
    if result.ours and result.baseline:
        out |= {"ours": describe_side(result.ours, row.metric), "baseline": describe_side(result.baseline, row.metric)}
        if row.metric == Metric.DECODE:
            step_ns = 1e9 * row.work.sequences / out["ours"]["value"]
            out["share_of_floor"] = out["profile"]["total"]["floor_ns"] / step_ns
    return out


def table(head: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (head, ["---"] * len(head), *lines)) if lines else ""


def speed_cells(row: Json) -> list[str]:
    goal = "" if row["goal"] is None else f"{row['goal']:g}"
    if row["ratio"] is None:
        return [row["name"], row["work"], row["against"], "", "", "", goal, f"unmeasured: {row['reason']}"]
    digits = 2 if row["metric"] == Metric.START else 1
    values = [f"{row[side]['value']:,.{digits}f}" for side in ("ours", "baseline")]
    against = row["against"] + (f" ({settings})" if (settings := row["baseline"]["settings"]) else "")
    return [row["name"], row["work"], against, *values, f"{row['ratio']:.2f}", goal, row["verdict"]]


def cost_cells(row: Json) -> list[str]:
    ours = row["ours"]
    peaks = [f"{row[side].get(PEAK, 0) / GIB:.2f}" for side in ("ours", "baseline")]
    link = [f"{ours[key] / 1e6:.2f}" for key in ("link_bytes_per_token", "link_bytes_per_prompt_token")]
    counts = [f"{ours[key]:.4g}" for key in ("launches_per_token", "host_waits_per_token")]
    return [row["name"], f"{ours['hit_rate']:.1%}", " / ".join(peaks), " / ".join(link), " / ".join(counts)]


def profile_cells(row: Json) -> list[str]:
    parts = [row["profile"][part] for part in PARTS]
    floors = [f" ({part['floor_ns'] / 1e6:.2f})" if part["floor_ns"] else "" for part in parts]
    times = [f"{part['ns'] / 1e6:.2f}{floor}" for part, floor in zip(parts, floors, strict=True)]
    return [row["name"], *times, f"{row['share_of_floor']:.0%}"]


def ceiling_lines(rows: Sequence[Json]) -> list[list[str]]:
    """A line for each device, with the best ceilings that any row measured on it."""
    found: dict[str, list[Json]] = {}
    for row in rows:
        if row["profile"]:
            found.setdefault(row["device"], []).append(row["profile"]["ceilings"])
    return [
        [device]
        + [f"{max(one[f'{to}_bytes_per_second'] for one in seen) / 1e9:.1f}" for to in ("device", "link", "ram")]
        + [f"{min(one[key] for one in seen) / 1e3:.2f}" for key in ("kernel_ns", "mailbox_ns")]
        for device, seen in found.items()
    ]


def markdown(report: Json) -> str:
    rows = report["rows"]
    measured = [row for row in rows if row["ratio"] is not None]
    speeds = ("Row", "Work", "Against", "Ours", "Theirs", "Ratio", "Goal", "Verdict")
    costs = ("Row", "Hits", "VRAM, GiB: ours / theirs", "Link, MB a token: decode / prompt")
    profiles = [profile_cells(row) for row in measured if row["metric"] == Metric.DECODE]
    ceilings = ("Device", "Its memory, GB/s", "Link, GB/s", "RAM, GB/s", "A kernel, µs", "The mailbox, µs")
    sections = [
        f"{report['processor']}, {report['threads']} threads. Tokens a second, median of {report['rounds']}.\n",
        table(speeds, [speed_cells(row) for row in rows]),
        table(
            (*costs, "Launches / host waits a token"),
            [cost_cells(row) for row in measured if row["ours"]["samples"][0]["is_gpu"]],
        ),
        table(("A profiled step, ms (floor)", *PARTS, "Share of the floor, unprofiled"), profiles),
        table(ceilings, ceiling_lines(rows)),
        report["caveat"] + "\n",
    ]
    return "\n".join(filter(None, sections))


def plot(rows: Sequence[Json], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(rows):
        ratio, goal = row["ratio"], row["goal"]
        if ratio is not None:
            axes.barh(index, ratio, 0.6, color=COLOURS[row["verdict"]])
        if goal is not None:
            axes.vlines(goal, index - 0.4, index + 0.4, color="black")
        label = row["verdict"] if ratio is None else f"{ratio:.2f}, {row['verdict']}"
        axes.annotate(label, (max(ratio or 0, goal or 0), index), (6, 0), textcoords="offset points", va="center")
    labels = [f"{row['name']}: {row['work']}\nagainst {row['against']}" for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8, parse_math=False)
    axes.axvline(1, color="grey", linestyle=":")
    axes.set_xlim(0, 1.3 * max(max(row["ratio"] or 0, row["goal"] or 0, 1) for row in rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("Times the baseline's speed; a black mark is the goal")
    figure.savefig(path, dpi=120)


def write_report(machine: Json, results: Sequence[Result], folder: Path) -> str:
    """Returns the Markdown."""
    report = machine | {"rows": [describe_result(result) for result in results]}
    text = markdown(report)
    (folder / "results.json").write_text(json.dumps(report, indent=2) + "\n")
    (folder / "results.md").write_text(text, "utf-8")
    if find_spec("matplotlib"):  # the portable archive goes without it
        plot(report["rows"], folder / "results.png")
    return text
