"""The emulated card, on which a check plays one op or decodes with a tiny model. Nothing is run twice."""

import json
import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from counting.launches import COUNTED, Launch, Scene, instructions, read_scene
from counting.machine_code import MachineCode
from harness.running import run
from twin import write_twin
from twins.geometry import qwen_35b

PROCESSOR_COUNT = 28  # as an RTX 3060
TRACES = Path(__file__).resolve().parents[3] / "shared/data/traces"  # where the tests look too
TINY_EXPERTS = 8
TINY_VOCABULARY = 9216  # holds the ids that drift, and takes as many launches to select from as the published one
TINY_POOL_ELEMENTS = 1 << 18


def emulator_environment(**settings: object) -> dict[str, str]:
    """The user's own settings of the emulator would change the counts."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("EMULATOR_")}
    settings |= {"VRAM_BYTES": "1G"}
    return kept | {f"EMULATOR_{name}": str(value) for name, value in settings.items()}


def describe(launch: Launch) -> str:
    if not launch.symbol:
        return launch.name
    kinds = Counter[str]()
    for opcode in {opcode.partition(".")[0] for opcode in launch.opcodes}:
        kinds[opcode] = instructions([launch], rf"{COUNTED}{opcode}\b")
    commonest = "".join(f", {kind} {count:,}" for kind, count in kinds.most_common(10) if count)
    shape = f"{launch.blocks} blocks of {launch.threads}, {launch.shared_bytes} shared bytes, {launch.trips} trips"
    return f"{launch.name}: {shape}; {instructions([launch]):,} instructions{commonest}"


@dataclass(frozen=True)
class Card:
    programs: Path
    code: MachineCode
    scratch: Path
    traces: Path = TRACES
    is_verbose: bool = False
    scenes: dict[tuple[str, int | None], Scene] = field(default_factory=dict)
    decodes: dict[tuple[int, ...], dict[str, Any]] = field(default_factory=dict)

    def play(self, scene: str, most_blocks: int | None = None) -> Scene:
        """`scene` is a name and its flags. With `most_blocks`, only so many blocks of each launch run."""
        if (scene, most_blocks) not in self.scenes:
            journal = self.scratch / "journal"
            journal.write_text("")
            settings = {"PTX": self.code.ptx, "JOURNAL": journal, "PROCESSORS": PROCESSOR_COUNT}
            env = emulator_environment(**settings, MOST_BLOCKS="" if most_blocks is None else most_blocks)
            output = run(self.programs / "kernel_scenes", "--scene", *scene.split(), env=env).stdout.decode()
            played = self.scenes[scene, most_blocks] = read_scene(output, journal.read_text())
            if self.is_verbose:
                print(scene, *map(describe, played.launches), sep="\n    ", file=sys.stderr)
        return self.scenes[scene, most_blocks]

    def tiny_model(self, layer_count: int) -> Path:
        """Qwen3.6's layers and formats, at the least widths."""
        path = self.scratch / f"tiny-{layer_count}.gguf"
        if not path.exists():
            sizes = {"width": 256, "heads": 2, "ffn_width": 256, "vocabulary": TINY_VOCABULARY}
            geometry = qwen_35b(layer_count, experts=TINY_EXPERTS, experts_used=2, **sizes)
            write_twin(geometry, path, pool_elements=TINY_POOL_ELEMENTS)
        return path

    def decode(self, layer_count: int, tokens: int, cached: int, steps: int = 1) -> dict[str, Any]:
        """The output of `expert bench`, with the emulator's report under "emulator". Misses are copied."""
        key = (layer_count, tokens, cached, steps)
        if key not in self.decodes:
            report = self.scratch / "report.json"
            flags = [
                "-m",
                self.tiny_model(layer_count),
                "-np",
                tokens,
                "-p",
                1,
                "-n",
                steps,
                "-t",
                1,
                "--step",
                "graph",
            ]
            flags += ["--moe-expert-cache-size", cached, "--miss", "copy", "--prefetch", "off"]
            env = emulator_environment(REPORT=report)
            output = run(self.programs / "expert-emulated", "bench", "--json", *flags, env=env).stdout
            self.decodes[key] = json.loads(output) | {"emulator": json.loads(report.read_text())}
        return self.decodes[key]
