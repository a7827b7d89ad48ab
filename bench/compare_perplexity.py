#!/usr/bin/env python3
"""Compares our perplexity with llama.cpp's on the same files and text, and exits with status 1 if they are 1% apart.

Both follow llama-perplexity: the text is cut into chunks of one context, and the second half of each is scored. The
llama-quantize beside it expands each file to F16, to show which engine's rounding makes a difference.
"""

import argparse
import json
import math
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGUFReader

from harness.running import BenchError, positive, run, running

MOST_DIFFERENCE = 0.01


@dataclass(frozen=True)
class Workload:
    text: bytes
    context: int
    chunk_count: int
    threads: int


def leading_tokens(model: Path) -> list[int]:
    """BOS, if the model takes one. Without the key, only a SentencePiece vocabulary does."""
    fields = GGUFReader(model).fields
    if "tokenizer.ggml.add_bos_token" in fields:
        adds_bos = fields["tokenizer.ggml.add_bos_token"].contents()
    else:
        adds_bos = fields["tokenizer.ggml.model"].contents() == "llama"
    return [fields["tokenizer.ggml.bos_token_id"].contents()] if adds_bos else []


def chunk_losses(expert: Path, flags: list[object], chunk: list[int]) -> list[float]:
    prefill = len(chunk) // 2 + 1
    targets = chunk[prefill:]
    with tempfile.NamedTemporaryFile() as out:
        request = ["--tokens", ",".join(map(str, chunk[:-1])), "--prefill", prefill, "-o", out.name]
        run(expert, "logits", *flags, *request)
        rows = np.fromfile(out.name, "<f4").reshape(len(targets), -1)
    shifted = (row.astype(np.float64) - row.max() for row in rows)
    return [math.log(np.exp(row).sum()) - row[target] for row, target in zip(shifted, targets, strict=True)]


def measure_expert(expert: Path, model: Path, work: Workload) -> float:
    # llama-perplexity drops a file's last newline.
    tokens = json.loads(run(expert, "tokenize", "-m", model, stdin=work.text.removesuffix(b"\n")).stdout)
    bos = leading_tokens(model)
    tokens = bos + tokens
    needed = max(work.chunk_count, 2) * work.context
    if len(tokens) < needed:
        raise BenchError(f"the text has {len(tokens)} tokens, and {needed} are needed")
    losses = []
    with tempfile.TemporaryDirectory() as folder:
        shared, endpoint = ["-m", model, "-t", work.threads], f"shm:{folder}/experts"
        with running(expert.with_name("expertd"), *shared, "--listen", endpoint):
            for start in range(0, work.chunk_count * work.context, work.context):
                chunk = bos + tokens[start + len(bos) : start + work.context]
                losses += chunk_losses(expert, [*shared, "-c", work.context, "--experts", endpoint], chunk)
    return math.exp(np.mean(losses))


def measure_llama(llama_perplexity: Path, model: Path, work: Workload) -> float:
    with tempfile.NamedTemporaryFile(buffering=0) as text:
        text.write(work.text)
        flags = ["-c", work.context, "-b", work.context, "--chunks", work.chunk_count, "-t", work.threads]
        # On the CPU, its flash attention sums in F16.
        result = run(llama_perplexity, "-m", model, "-f", text.name, "--no-escape", "-fa", "off", *flags)
    if found := re.search(rb"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr):
        return float(found[1])
    raise BenchError(f"{llama_perplexity} printed no final estimate")


def measure_expanded(llama_perplexity: Path, model: Path, work: Workload) -> float:
    """llama.cpp on the same weights in F16, where it does not round activations to 8 bits."""
    with tempfile.TemporaryDirectory() as folder:
        expanded = Path(folder, "f16.gguf")
        run(llama_perplexity.with_name("llama-quantize"), "--allow-requantize", model, expanded, "F16", work.threads)
        return measure_llama(llama_perplexity, expanded, work)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--llama-perplexity", type=Path, required=True, metavar="PATH")
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("-f", "--text", type=Path, required=True, metavar="FILE")
    parser.add_argument("-t", "--threads", type=positive, required=True, metavar="N")
    parser.add_argument("-c", "--context", type=positive, default=256, metavar="TOKENS", help="default: %(default)s")
    parser.add_argument("--chunks", type=positive, default=8, metavar="N", help="default: %(default)s")
    args = parser.parse_args()
    if args.context < 4:
        parser.error("argument -c/--context: must be at least 4")

    all_met = True
    try:
        work = Workload(args.text.read_bytes(), args.context, args.chunks, args.threads)
        print(f"{args.text.name}, {work.chunk_count} chunks of {work.context} tokens\n")
        print("| File | expert | llama.cpp | Difference | llama.cpp in F16 | Difference |\n" + "|---" * 6 + "|")
        for model in args.models:
            ours = measure_expert(args.build / "bin/expert", model, work)
            theirs = measure_llama(args.llama_perplexity, model, work)
            is_met = abs(ours / theirs - 1) <= MOST_DIFFERENCE
            verdict = f"{ours / theirs - 1:+.2%}{'' if is_met else ', missed'}"
            exact = measure_expanded(args.llama_perplexity, model, work)
            beside = f"{exact:.4f} | {ours / exact - 1:+.2%}"
            print(f"| {model.name} | {ours:.4f} | {theirs:.4f} | {verdict} | {beside} |", flush=True)
            all_met &= is_met
    except (BenchError, OSError) as error:
        print(f"compare_perplexity: {error}", file=sys.stderr)
        return 1
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
