"""The search for registers that are overwritten while Hopper's tensor cores read them."""

import pytest

from tests.support.machine_code import instructions, wgmma_hazards

OPEN = "HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24"
CLOSE = OPEN + ", gsb0"
OTHER = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
WAIT_FOR_ALL, LEAVE_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, 0x{n}" for n in (0, 1))
WRITE = "HMUL2.BF16_V2 R7, R40, R41"


@pytest.mark.parametrize(
    ("lines", "unsafe"),
    [
        ([CLOSE, WRITE], [1]),
        ([CLOSE, WAIT_FOR_ALL, WRITE], []),
        ([CLOSE, LEAVE_ONE, WRITE], [2]),
        ([CLOSE, OTHER, LEAVE_ONE, WRITE, "MOV R8, RZ"], [4]),
        ([OPEN, WAIT_FOR_ALL, WRITE], [2]),  # a wait is only for groups that are closed
        ([WRITE, CLOSE, "@P0 BRA 0x0", WAIT_FOR_ALL], [0]),  # on the loop's second turn
        ([CLOSE, "@P0 BRA 0x30", WAIT_FOR_ALL, WRITE], [3]),
        ([CLOSE, "BRA 0x30", WRITE, WAIT_FOR_ALL], []),
        ([CLOSE, "LDS.64 R2, [R0]", "LDSM.16.M88.4 R2, [R0]", "SHFL.BFLY PT, R5, R0, 0x1"], [2, 3]),
        ([CLOSE, "STS [R4], R5", "ISETP.GE.AND P0, PT, R4, R5, PT", "FADD R0, R4, R5"], []),
        (["HGMMA.64x16x16.F32.BF16 R24, gdesc[UR4], R24, gsb0", WRITE], []),
    ],
)
def test_a_write_is_found_on_any_path_before_the_wait(lines, unsafe):
    sass = "\n".join(f"/*{16 * at:04x}*/  {line} ;" for at, line in enumerate([*lines, "EXIT"]))
    assert sorted(wgmma_hazards(instructions(sass))) == [16 * at for at in unsafe]
