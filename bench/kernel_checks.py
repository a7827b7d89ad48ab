#!/usr/bin/env python3
"""Counts what the CUDA code does, with no GPU. It prints each count beside its goal, and exits with status 1 on a miss.

It needs a build with the tests and a CUDA toolkit, and cuobjdump and nvdisasm.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from counting.card import TRACES, Card
from counting.checks import CHECKS
from counting.figures import Figure
from counting.machine_code import PROCESSORS, MachineCode, short_names, toolkit_program
from harness.running import BenchError, cache_folder


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help=f"default: all, which are {', '.join(CHECKS)}")
    add("--build", type=Path, default=Path("build"), metavar="DIR", help="default: %(default)s")
    add("--card", type=int, choices=PROCESSORS, default=86, help="its sm_ number (default: %(default)s)")
    add("--ptxas", type=Path, default=toolkit_program("ptxas"), metavar="PATH", help="default: %(default)s")
    add("--traces", type=Path, default=TRACES, metavar="DIR", help="recorded routing (default: %(default)s)")
    add("--registers", action="store_true", help="list every kernel's registers, in place of the checks")
    add("-v", "--verbose", action="store_true", help="describe each scene's launches on standard error")
    args = parser.parse_args()
    if unknown := [name for name in args.checks if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]}; the checks are {', '.join(CHECKS)}")
    return args


def usual_checks(traces: Path) -> list[str]:
    """The traces are not in the repository."""
    if traces.is_dir():
        return list(CHECKS)
    print(f"kernel_checks: there is no {traces}, so the check of traces is left out; see --traces", file=sys.stderr)
    return [name for name in CHECKS if name != "traces"]


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_head(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_registers(code: MachineCode) -> None:
    kernels = code.all_kernels()
    print_head("Kernel", f"Registers on sm_{code.card}")
    for name, registers in sorted(zip(short_names(kernels), (kernel.registers for kernel in kernels), strict=True)):
        print_row(f"`{name}`", registers)


def figures_of(name: str, card: Card) -> Iterator[Figure]:
    """A check that cannot run is a miss, and the others still run."""
    try:
        yield from CHECKS[name](card)
    except BenchError as error:
        yield Figure(str(error), None)


def print_checks(names: list[str], card: Card) -> bool:
    """Returns whether every goal is met."""
    print_head("Check", "What", f"On sm_{card.code.card}", "Goal", "Verdict")
    all_met = True
    for name in names:
        for figure in figures_of(name, card):
            print_row(name, *figure.cells())
            all_met &= not figure.is_missed
    return all_met


def main() -> int:
    args = parse_arguments()
    code = MachineCode(args.build / f"ptx/{args.card}", args.card, args.ptxas, cache_folder() / "listings")
    try:
        if args.registers:
            print_registers(code)
            return 0
        with tempfile.TemporaryDirectory() as scratch:
            card = Card(args.build / "bin", code, Path(scratch), args.traces, args.verbose)
            return 0 if print_checks(args.checks or usual_checks(args.traces), card) else 1
    except (BenchError, OSError) as error:
        print(f"kernel_checks: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
