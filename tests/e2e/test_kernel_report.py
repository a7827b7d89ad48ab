"""What bench/kernel_report.py takes for a fault, on listings in cuobjdump's form."""

import pytest

from kernel_report import read_kernels

SYMBOL = "_ZN12_GLOBAL__N_18multiplyILj4EEEvPj"


def listing(symbol, card, code):
    lines = "".join(f"  /*{16 * index:04x}*/  {line} ;  /* 0x00 */\n" for index, line in enumerate(code))
    return f" Function {symbol}:\n  REG:96 STACK:0\n code for sm_{card}\n Function : {symbol}\n{lines}  ..........\n"


@pytest.mark.parametrize(
    ("card", "code", "faults"),
    [
        (120, ["CCTL.E.PF2 [R2]", "ACQBULK", "LDG.E R2, [R2.64]", "@!P0 LDG.E.EF.128 R4, [R2.64]"], []),
        (86, ["LDGSTS.E.BYPASS.128 [R0], [R2.64]", "LDGDEPBAR"], []),
        (120, ["LDG.E R2, [R2.64]", "ACQBULK", "LDG.E.EF.128 R4, [R2.64]"], ["does not wait first"]),
        (86, ["LDG.E.128 R4, [R2.64]", "@P1 LDG.E.EF.64 R4, [R2.64]"], ["narrow loads"]),
        (86, ["LDG.E R4, [R2.64]", "@P1 STL.64 [R1], R4"], ["spills", "narrow loads"]),
    ],
)
def test_faults(card, code, faults):
    (kernel,) = read_kernels(listing(SYMBOL, card, code))
    assert (kernel.name, kernel.card, kernel.registers, list(kernel.faults())) == ("multiply<4>", card, 96, faults)


def test_a_kernel_for_tensor_cores_counts_only_on_cards_that_have_them():
    dump = "".join(listing("_ZN12_GLOBAL__N_113attend_halvesEPj", card, ["EXIT"]) for card in (61, 75))
    assert [(kernel.card, list(kernel.faults())) for kernel in read_kernels(dump)] == [(75, ["narrow loads"])]
