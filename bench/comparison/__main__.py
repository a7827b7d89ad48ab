"""Runs this engine and llama.cpp side by side, and writes results.md, results.json and results.png.

The exit status is 1 if a run fails or a goal is missed. With no GPU, its rows are marked unmeasured.
"""

import argparse
import os
import re
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from comparison.llama import SHORT_UBATCH_SIZES, UBATCH_SIZES, usage_of
from comparison.models import Model, read_model, twin_path
from comparison.ours import Ours, plan_of
from comparison.report import write_report
from comparison.session import Result, Session
from comparison.table import QWEN, ROWS, SHORT_PROMPT_TOKENS, SHORT_ROWS, SMALL_QWEN, Row, Twin, Work
from harness.running import BenchError, cache_folder, positive

TWIN_CAVEAT = "A twin has random weights. Prefetch is off for it, or has its predictions degraded."
FILE_CAVEAT = "The tokens are a run of ids, not text, so the hit rate may differ from a conversation's."
BUSY_LOAD = 1.5

model_at = cache(read_model)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/compare", description=__doc__)
    add, names = parser.add_argument, [row.name for row in ROWS]
    add("--llama-cpp", type=Path, required=True, metavar="DIR", help="the bin folder of a build for this machine")
    add("-m", "--model", type=Path, metavar="FILE", help="a GGUF to use in place of the twins")
    add("--short", action="store_true", help="six rows, once, with short prompts and a twin of 8 layers")
    add("--rows", nargs="+", choices=names, metavar="ROW", help=" ".join(names))
    add("-t", "--threads", type=positive, metavar="N", help="default: one a core")
    add("-p", "--prompt", type=positive, metavar="TOKENS", help="cut longer prompts to this")
    add("-n", "--decode", type=positive, metavar="TOKENS", help="cut decode to this")
    add("--rounds", type=positive, metavar="N", help="of which the median counts (default: 3)")
    add("-o", "--out", type=Path, default=Path("comparison-results"), metavar="DIR", help="default: %(default)s")
    add("--twins", type=Path, default=cache_folder() / "twins", metavar="DIR", help="default: %(default)s")
    add("--build", type=Path, default=Path(__file__).parents[2] / "build", metavar="DIR", help="default: %(default)s")
    return parser.parse_args()


def adjusted(work: Work, args: argparse.Namespace) -> Work:
    """A row's work, with the command line's model and limits on its lengths."""
    most_prompt = args.prompt or (SHORT_PROMPT_TOKENS if args.short else work.prompt_tokens)
    decode = min(work.decode_tokens, args.decode or work.decode_tokens)
    if args.model:
        most_prompt = min(most_prompt, max(model_at(args.model).trained_context - decode - work.follow_up_tokens, 1))
    model = args.model or work.model
    if args.short and isinstance(model, Twin):
        model = replace(model, layer_count=SMALL_QWEN.layer_count)
    return replace(work, model=model, prompt_tokens=min(work.prompt_tokens, most_prompt), decode_tokens=decode)


def chosen_rows(args: argparse.Namespace) -> list[Row]:
    names = args.rows or (SHORT_ROWS if args.short else [row.name for row in ROWS])
    return [row.with_work(adjusted(row.work, args)) for row in ROWS if row.name in names]


def model_of(work: Work, twins: Path) -> Model:
    return model_at(twin_path(work.model, twins) if isinstance(work.model, Twin) else work.model)


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else "An unnamed processor"


def compare(args: argparse.Namespace, scratch: Path) -> list[Result]:
    expert, rows = args.build / "bin/expert", chosen_rows(args)
    usage_of(args.llama_cpp / "llama-bench")  # fails on a wrong folder before any twin is written
    plan = plan_of(expert, twin_path(replace(QWEN, layer_count=1), scratch, sparse=True))
    has_gpu, threads = plan["vram_bytes"] > 0, args.threads or plan["settings"]["threads"]["value"]
    rounds, ubatch_sizes = (1, SHORT_UBATCH_SIZES) if args.short else (3, UBATCH_SIZES)
    session = Session(Ours(expert, threads, scratch), args.llama_cpp, args.rounds or rounds, ubatch_sizes)
    machine = {"processor": processor_name(), "threads": threads, "rounds": session.round_count}
    machine["caveat"] = FILE_CAVEAT if args.model and not model_at(args.model).is_twin else TWIN_CAVEAT
    if (load := os.getloadavg()[0]) > BUSY_LOAD:
        machine["caveat"] += f" The machine was busy at the start (load {load:.1f}), which can distort every ratio."

    runnable = [row for row in rows if has_gpu or not row.work.on_gpu]
    results = {row: Result(row, reason="not reached" if row in runnable else "no GPU") for row in rows}
    if args.model and not model_at(args.model).has_head:
        results |= {row: Result(row, reason="no draft head") for row in runnable if row.work.draft_acceptance}
        runnable = [row for row in runnable if not row.work.draft_acceptance]
    args.out.mkdir(parents=True, exist_ok=True)
    text = write_report(machine, list(results.values()), args.out)
    for work in dict.fromkeys(row.work for row in runnable):
        sharing = [row for row in runnable if row.work == work]
        print(f"==> {' '.join(row.name for row in sharing)}", file=sys.stderr)
        try:
            found = session.compare(sharing, model_of(work, args.twins))
        except BenchError as error:
            found = [Result(row, reason=str(error), has_failed=True) for row in sharing]
        results |= {result.row: result for result in found}
        text = write_report(machine, list(results.values()), args.out)  # so that an interruption loses little
    print(text, end="")
    return list(results.values())


def main() -> int:
    args = parse_arguments()
    # Our engine uses only the first card, so llama.cpp must see no other.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    try:
        # A socket's path is short, so it does not go in TMPDIR.
        with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
            results = compare(args, Path(scratch))
    except (BenchError, OSError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"compare: interrupted; the finished rows are in {args.out}", file=sys.stderr)
        return 130
    return int(any(result.has_failed or result.verdict == "missed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
