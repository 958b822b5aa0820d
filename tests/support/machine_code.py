"""Reads the machine code of NVIDIA's cards (SASS), as `cuobjdump -sass` prints it."""

import re
from collections import Counter
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
_INSTRUCTION_BYTES = 16
_MOST_GROUPS = 8  # more than any wait leaves pending
_READ_THEIR_FIRST = {"BAR", "BRX", "NANOSLEEP", "RET", "WARPSYNC"}
_WRITE_A_PREDICATE_FIRST = {"ATOM", "ATOMG", "LOP3", "SHFL"}
_WIDTHS = {"128": 4, "64": 2, "WIDE": 2, "CS2R": 2}


class Instruction(NamedTuple):
    address: int
    conditional: bool
    name: str  # with its modifiers
    operands: list[str]

    @property
    def opcode(self):
        return self.name.partition(".")[0]

    @property
    def target(self):
        return int(self.operands[-1], 16)

    @property
    def successors(self):
        following = self.address + _INSTRUCTION_BYTES
        if self.opcode not in ("BRA", "EXIT"):
            return [following]
        taken = [self.target] if self.opcode == "BRA" else []
        may_go_on = self.conditional or len(self.operands) > len(taken)
        return [*taken, following] if may_go_on else taken

    @property
    def written(self):
        """The numbers of the registers that it writes."""
        if not self.operands or self.opcode in _READ_THEIR_FIRST:
            return set()
        second = self.opcode in _WRITE_A_PREDICATE_FIRST and self.operands[0].startswith("P")
        parts = self.name.split(".")
        width = max(_WIDTHS.get(part, 1) for part in parts)
        if self.opcode == "LDSM" and parts[-1] in ("2", "4"):
            width = int(parts[-1])
        return _registers(self.operands[second], 1 if self.name == "CS2R.32" else width)


def instructions(sass):
    return [
        Instruction(int(address, 16), bool(guard), name, re.findall(r"[^,\s]+", operands))
        for address, guard, name, operands in _LINE.findall(sass)
    ]


def main_loop(code):
    """Counts by name the instructions of the loop that holds the tensor cores' products."""
    products = [one.address for one in code if one.opcode.endswith("MMA")]
    for last in code:
        if last.opcode == "BRA" and last.target <= products[0] and products[-1] < last.address:
            return Counter(one.name for one in code if last.target <= one.address <= last.address)
    raise AssertionError("The products are in no loop")


def wgmma_hazards(code):
    """Returns the addresses that overwrite a register which a `wgmma` may still be reading.

    A `wgmma` (HGMMA) may take its left operand from four registers, and reads them at any time
    until its group is done. The one marked `gsb0` closes a group, groups finish in order, and
    `WARPGROUP.DEPBAR.LE gsb0, n` waits for all but the last n. Every path is followed from each.
    """
    at = {one.address: one for one in code}
    writes = {one.address: one.written for one in code}
    found = set()
    for product in code:
        read = _registers(product.operands[1], 4) if product.opcode.endswith("GMMA") else None
        pending, seen = [(product.address, 0)] if read else [], set()
        while pending:
            address, closed = state = pending.pop()
            if state in seen:
                continue
            seen.add(state)
            one = at[address]
            if one.name.startswith("WARPGROUP.DEPBAR") and closed > one.target:
                continue
            if one.opcode.endswith("GMMA"):
                closed = min(closed + ("gsb0" in one.operands), _MOST_GROUPS)
            elif writes[address] & read:
                found.add(address)
            pending += [(successor, closed) for successor in one.successors]
    return found


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)(\.\w+)*", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()
