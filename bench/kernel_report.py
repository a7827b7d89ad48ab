#!/usr/bin/env python3
"""Reads the machine code of decode's hot kernels, and exits with status 1 if one has a fault.

A fault is a use of local memory, as a spill makes; a load of weights, keys or values that is narrower than 16 bytes;
or, from sm_90 on, an access to global memory ahead of the wait for the kernel before. It needs cuobjdump and nvdisasm.
"""

import argparse
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.running import BenchError, output_of

HOT_KERNELS = (
    "multiply",
    "project_up",
    "project_down",
    "attend_split",
    "attend_halves",
    "merge_splits",
    "apply_delta_rule",
    "run_chain",
    "copy_listed",
)
FIRST_EARLY_LAUNCH_CARD = 90
# The first card on which a kernel has code. On an older one it is empty, and never launched.
FIRST_CARDS = {"attend_halves": 75}


@dataclass(frozen=True)
class Kernel:
    name: str
    card: int
    registers: int
    instructions: list[str]  # each with its modifiers, such as LDG.E.EF.128

    def matching(self, pattern: str) -> list[str]:
        return [instruction for instruction in self.instructions if re.match(pattern, instruction)]

    def faults(self) -> Iterator[str]:
        if self.matching(r"(LDL|STL)\b"):
            yield "spills"
        # What streams through a kernel is loaded to be evicted first, or copied straight to shared memory.
        streams = self.matching(r"LDG\S*\.(EF|CS)\b|LDGSTS")
        if not self.matching(r"LDG\S*\.128") or any(".128" not in load for load in streams):
            yield "narrow loads"
        if self.card >= FIRST_EARLY_LAUNCH_CARD and self.matching(r"(ACQBULK|LDG|LDGSTS|STG|LD|ST)\b")[:1] != [
            "ACQBULK"
        ]:
            yield "does not wait first"


def hot_name(symbol: str) -> str | None:
    """The hot kernel that a mangled symbol names, with its first template argument; None for any other."""
    for name in HOT_KERNELS:
        if found := re.search(rf"{len(name)}{name}(?:ILj(\d+))?", symbol):
            return f"{name}<{found[1]}>" if found[1] else name
    return None


def read_kernels(dump: str) -> Iterator[Kernel]:
    """A cubin's table of resources comes just before its code."""
    card, registers = 0, {}
    pattern = r"Function (\S+):\s+REG:(\d+)|code for sm_(\d+)|Function : (\S+)(.*?)\.{10}"
    for used_by, count, new_card, symbol, code in re.findall(pattern, dump, re.DOTALL):
        if used_by:
            registers[used_by] = int(count)
        elif new_card:
            card = int(new_card)
        elif (name := hot_name(symbol)) and card >= FIRST_CARDS.get(name, 0):
            instructions = re.findall(r"/\*[0-9a-f]{4,}\*/[\s{]+(?:@\S+ +)?([A-Z][\w.]*)", code)
            yield Kernel(name, card, registers[symbol], instructions)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="build/kernels/libcuda_kernels.a, or a program that links it")
    library = parser.parse_args().library
    try:
        cuobjdump = Path(shutil.which("cuobjdump") or "/usr/local/cuda/bin/cuobjdump")
        kernels = list(read_kernels(output_of(cuobjdump, "-res-usage", "-sass", library)))
        newest = max((kernel.card for kernel in kernels), default=0)
        expected = {name for name in HOT_KERNELS if newest >= FIRST_CARDS.get(name, 0)}
        if absent := expected - {kernel.name.partition("<")[0] for kernel in kernels}:
            raise BenchError(f"{library} has no machine code for {', '.join(sorted(absent))}")
    except BenchError as error:
        print(f"kernel_report: {error}", file=sys.stderr)
        return 1

    cards = sorted({kernel.card for kernel in kernels})
    cells = {(k.name, k.card): ", ".join([str(k.registers), *k.faults()]) for k in kernels}
    print(f"| Registers | {' | '.join(f'sm_{card}' for card in cards)} |\n" + "|---" * (1 + len(cards)) + "|")
    for name in sorted({kernel.name for kernel in kernels}, key=lambda name: (name.partition("<")[0], len(name), name)):
        print(f"| `{name}` | {' | '.join(cells.get((name, card), '') for card in cards)} |")
    return int(any(fault for kernel in kernels for fault in kernel.faults()))


if __name__ == "__main__":
    sys.exit(main())
