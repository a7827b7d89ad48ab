#!/usr/bin/env python3
"""Compares our perplexity with llama.cpp's on the same weights in F16, and exits with status 1 if they are 1% apart.

Both follow llama-perplexity: the text is cut into chunks of one context, and the second half of each is scored. In F16
llama.cpp does not round activations to 8 bits. Its results are saved, so a later run takes only our side's time.
"""

import argparse
import hashlib
import json
import re
import sys
import tempfile
from array import array
from dataclasses import dataclass
from pathlib import Path

from gguf import GGUFReader

from harness.running import BenchError, cache_folder, positive, run

MOST_DIFFERENCE = 0.01
SCORED_TOKENS = 8000
LICENCES = [Path("/usr/share/common-licenses", name) for name in ("GPL-3", "GFDL-1.3", "MPL-2.0", "Apache-2.0")]


@dataclass(frozen=True)
class Workload:
    text: bytes
    context: int
    least_scored_tokens: int
    threads: int

    @property
    def chunk_scored_tokens(self) -> int:
        return self.context - self.context // 2 - 1

    @property
    def chunk_count(self) -> int:
        return -(-self.least_scored_tokens // self.chunk_scored_tokens)


def leading_tokens(model: Path) -> list[int]:
    """BOS, if the model takes one. Without the key, only a SentencePiece vocabulary does."""
    fields = GGUFReader(model).fields
    if "tokenizer.ggml.add_bos_token" in fields:
        adds_bos = fields["tokenizer.ggml.add_bos_token"].contents()
    else:
        adds_bos = fields["tokenizer.ggml.model"].contents() == "llama"
    return [fields["tokenizer.ggml.bos_token_id"].contents()] if adds_bos else []


def chunk_ids(expert: Path, model: Path, work: Workload) -> list[int]:
    # llama-perplexity drops a file's last newline, and puts BOS over each chunk's first token.
    tokens = json.loads(run(expert, "tokenize", "-m", model, stdin=work.text.removesuffix(b"\n")).stdout)
    bos = leading_tokens(model)
    tokens = bos + tokens
    end = work.chunk_count * work.context
    if len(tokens) < (needed := end + work.context):
        raise BenchError(f"the text has {len(tokens)} tokens, and {needed} are needed")
    chunks = (bos + tokens[start + len(bos) : start + work.context] for start in range(0, end, work.context))
    return [token for chunk in chunks for token in chunk]


def measure_ours(score_chunks: Path, model: Path, ids: list[int], work: Workload) -> float:
    flags = ["-m", model, "-t", work.threads, "-c", work.context]
    return float(json.loads(run(score_chunks, *flags, stdin=array("I", ids).tobytes()).stdout)["perplexity"])


def measure_llama(folder: Path, model: Path, work: Workload) -> float:
    """llama-perplexity may exit before it has printed its last lines, so it gets one chunk more than is read."""
    with tempfile.TemporaryDirectory() as scratch:
        expanded, text = Path(scratch, "f16.gguf"), Path(scratch, "text")
        text.write_bytes(work.text)
        run(folder / "llama-quantize", "--allow-requantize", "--pure", model, expanded, "F16", work.threads)
        flags = ["-c", work.context, "-b", work.context, "--chunks", work.chunk_count + 1, "-t", work.threads]
        # On the CPU, its flash attention sums in F16.
        result = run(folder / "llama-perplexity", "-m", expanded, "-f", text, "--no-escape", "-fa", "off", *flags)
    if found := re.search(rf"\[{work.chunk_count}\]([\d.]+),", result.stdout.decode(errors="replace")):
        return float(found[1])
    raise BenchError(f"{folder / 'llama-perplexity'} printed no perplexity for chunk {work.chunk_count}")


def baseline_name(model: Path, work: Workload) -> str:
    with model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(work.text)
    return f"{digest.hexdigest()[:32]}-{work.chunk_count}x{work.context}"


def baseline(folder: Path | None, saved: Path, model: Path, work: Workload) -> float:
    """Measured if there is a llama.cpp to do that, and otherwise as it was saved."""
    path = saved / baseline_name(model, work)
    if folder:
        saved.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{measure_llama(folder, model, work)}\n")
    try:
        return float(path.read_text())
    except (FileNotFoundError, ValueError) as error:
        raise BenchError(f"{saved} has no result for {model} on this text; give --llama-cpp") from error


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=Path, nargs="+", metavar="MODEL")
    add("--llama-cpp", type=Path, metavar="DIR", help="the bin folder of a build; without it, use its saved results")
    add("--saved", type=Path, default=cache_folder() / "perplexity", metavar="DIR", help="default: %(default)s")
    add("--build", type=Path, default=Path("build"), metavar="DIR", help="default: %(default)s")
    add("-f", "--text", type=Path, metavar="FILE", help=f"default: four licences in {LICENCES[0].parent}")
    add("-t", "--threads", type=positive, required=True, metavar="N")
    add("-c", "--context", type=positive, default=256, metavar="TOKENS", help="default: %(default)s")
    add("--tokens", type=positive, default=SCORED_TOKENS, metavar="N", help="the least to score (default: %(default)s)")
    args = parser.parse_args()
    if args.context < 4:
        parser.error("argument -c/--context: must be at least 4")
    return args


def main() -> int:
    args = parse_arguments()
    all_met = True
    try:
        text = b"".join(path.read_bytes() for path in ([args.text] if args.text else LICENCES))
        work = Workload(text, args.context, args.tokens, args.threads)
        scored = work.chunk_count * work.chunk_scored_tokens
        print(f"{scored:,} scored tokens, in {work.chunk_count} chunks of {work.context}\n")
        print("| File | expert | llama.cpp in F16 | Difference |\n" + "|---" * 4 + "|", flush=True)
        for model in args.models:
            ids = chunk_ids(args.build / "bin/expert", model, work)
            theirs = baseline(args.llama_cpp, args.saved, model, work)
            ours = measure_ours(args.build / "bin/score_chunks", model, ids, work)
            is_met = abs(ours / theirs - 1) <= MOST_DIFFERENCE
            verdict = f"{ours / theirs - 1:+.2%}{'' if is_met else ', missed'}"
            print(f"| {model.name} | {ours:.4f} | {theirs:.4f} | {verdict} |", flush=True)
            all_met &= is_met
    except (BenchError, OSError) as error:
        print(f"compare_perplexity: {error}", file=sys.stderr)
        return 1
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
