"""What ptxas makes of the PTX: each kernel's registers, its faults, and how many of its warps an SM holds."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.running import BenchError, output_of, run

KIB = 1024
FIRST_CARD_THAT_STARTS_EARLY = 90
# An SM has four such files. A warp takes its registers from one, in units of 8 for each lane.
REGISTER_FILES, FILE_REGISTERS, WARP_REGISTER_UNIT = 4, 16384, 256


@dataclass(frozen=True)
class Processor:
    """An SM's limits, from the CUDA programming guide."""

    most_warps: int
    most_blocks: int
    shared_bytes: int
    reserved_bytes: int  # of those, for each block


PROCESSORS = {
    61: Processor(64, 32, 96 * KIB, 0),
    75: Processor(32, 16, 64 * KIB, 0),
    86: Processor(48, 16, 100 * KIB, KIB),
    120: Processor(48, 24, 100 * KIB, KIB),
}


def divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


def resident_warps(processor: Processor, registers: int, threads: int, shared_bytes: int) -> int:
    block_warps = divide_up(threads, 32)
    warp_registers = divide_up(32 * registers, WARP_REGISTER_UNIT) * WARP_REGISTER_UNIT
    warps = min(REGISTER_FILES * (FILE_REGISTERS // warp_registers), processor.most_warps)
    by_memory = processor.shared_bytes // max(shared_bytes + processor.reserved_bytes, 1)
    return block_warps * min(warps // block_warps, by_memory, processor.most_blocks)


@dataclass(frozen=True)
class Kernel:
    symbol: str
    registers: int
    spills: bool
    instructions: list[str]  # each with its modifiers, such as LDG.E.EF.128

    def matching(self, pattern: str) -> list[str]:
        return [instruction for instruction in self.instructions if re.match(pattern, instruction)]

    @property
    def uses_local_memory(self) -> bool:
        """For a spill, or for an array that a variable indexes."""
        return bool(self.matching(r"(LDL|STL)\b"))

    @property
    def waits_late(self) -> bool:
        """Whether it touches global memory ahead of its wait for the kernel before, or with no such wait."""
        order = self.matching(r"(ACQBULK|LDG|LDGSTS|STG|LD|ST|ATOMG?|REDG?)\b")
        return bool(order) and order[0] != "ACQBULK"


def read_kernels(listing: str) -> Iterator[Kernel]:
    """From the output of ptxas -v, and that of cuobjdump -res-usage -sass."""
    spilt_bytes = dict(re.findall(r"Function properties for (\S+)\s+\d+ bytes stack frame, (\d+) bytes spill", listing))
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", listing))
    for symbol, code in re.findall(r"Function : (\S+)(.*?)\.{10}", listing, re.DOTALL):
        instructions = re.findall(r"/\*[0-9a-f]{4,}\*/[\s{]+(?:@\S+ +)?([A-Z][\w.]*)", code)
        yield Kernel(symbol, int(registers[symbol]), int(spilt_bytes[symbol]) > 0, instructions)


def short_names(kernels: list[Kernel]) -> list[str]:
    symbols = "".join(f"{kernel.symbol}\n" for kernel in kernels).encode()
    return run("c++filt", "-p", stdin=symbols).stdout.decode().replace("(anonymous namespace)::", "").splitlines()


def toolkit_program(name: str) -> Path:
    return Path(shutil.which(name) or f"/usr/local/cuda/bin/{name}")


@cache
def kernels_of(file: Path, card: int, ptxas: Path, saved: Path) -> list[Kernel]:
    """ptxas is slow, so each listing is saved under a digest of all that it depends on."""
    flags = ("-v", "--fmad=false", f"-arch=sm_{card}")
    digest = hashlib.sha256(f"{output_of(ptxas, '--version')}{flags}".encode() + file.read_bytes()).hexdigest()
    listing = saved / f"{file.stem}-{card}-{digest[:16]}.txt"
    if not listing.exists():
        saved.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            text = run(ptxas, *flags, file, "-o", cubin.name).stderr.decode()
            text += output_of(toolkit_program("cuobjdump"), "-res-usage", "-sass", cubin.name)
        partial = listing.with_suffix(f".{os.getpid()}")
        partial.write_text(re.sub(r" */\* 0x\w+ \*/", "", text))
        partial.replace(listing)
    return list(read_kernels(listing.read_text()))


@dataclass(frozen=True)
class MachineCode:
    ptx: Path
    card: int
    ptxas: Path
    saved: Path

    def all_kernels(self) -> list[Kernel]:
        files = sorted(self.ptx.glob("*.ptx"))
        if kernels := [kernel for file in files for kernel in kernels_of(file, self.card, self.ptxas, self.saved)]:
            return kernels
        raise BenchError(f"{self.ptx} has no kernel")

    def find(self, symbol: str) -> Kernel:
        """Assembles only the file that has it."""
        for file in self.ptx.glob("*.ptx"):
            if f".entry {symbol}(" in file.read_text():
                return next(k for k in kernels_of(file, self.card, self.ptxas, self.saved) if k.symbol == symbol)
        raise BenchError(f"{self.ptx} has no kernel {symbol}")
