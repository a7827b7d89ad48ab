"""A scene's launches, from the emulator's journal and the output of kernel_scenes."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from harness.running import BenchError

# ptxas makes nothing of most of these: it renames registers, and folds the others into an operand.
FREE = r"mov\.|cvt\.u(32\.u64|64\.u32)|ld\.param\.|cvta\.|(neg|abs)\.f32"
COUNTED = f"(?!{FREE})"
FLOAT_ARITHMETIC = r"(add|sub|mul|fma|mad|div|min|max)\.(\w+\.)*f(16|32)"
INT8_MMA = r"mma\..*\.s32\.[su]8\."
WIDE_INT8_MMA = r"mma\..*\.m16n8k32\..*\.s32\.[su]8\."


@dataclass(frozen=True)
class Launch:
    """A call of cuBLAS has only a name."""

    name: str
    symbol: str = ""
    blocks: int = 0
    threads: int = 0
    shared_bytes: int = 0
    trips: int = 0
    opcodes: dict[str, int] = field(default_factory=dict)
    memory: dict[str, list[int]] = field(default_factory=dict)  # an allocation's bytes: loaded, stored, narrowly loaded


def instructions(launches: Iterable[Launch], pattern: str = COUNTED) -> int:
    return sum(runs for launch in launches for opcode, runs in launch.opcodes.items() if re.match(pattern, opcode))


@dataclass(frozen=True)
class Scene:
    launches: list[Launch]
    multiply_adds: int
    memory: dict[str, list[int]]  # an allocation's address and size, by name

    def size(self, name: str) -> int:
        return self.memory[name][1]

    def moved(self, launch: Launch, name: str) -> list[int]:
        return launch.memory.get(str(self.memory[name][0]), [0, 0, 0]) if self.size(name) else [0, 0, 0]

    def loaded(self, name: str) -> int:
        return sum(self.moved(launch, name)[0] for launch in self.launches)

    def stored(self, name: str) -> int:
        return sum(self.moved(launch, name)[1] for launch in self.launches)

    def narrow_readers(self, name: str) -> list[Launch]:
        """Those that load any of it less than 16 bytes at a time."""
        return [launch for launch in self.readers(name) if self.moved(launch, name)[2]]

    def readers(self, name: str) -> list[Launch]:
        if found := [launch for launch in self.launches if self.moved(launch, name)[0]]:
            return found
        raise BenchError(f"no launch read the scene's {name}")


def read_scene(output: str, journal: str) -> Scene:
    facts = json.loads(output)
    launches = [Launch(**json.loads(line)) for line in journal.splitlines()][facts["set_up_launches"] :]
    if not launches:
        raise BenchError("the scene launched nothing")
    return Scene(launches, facts["multiply_adds"], facts["memory"])
