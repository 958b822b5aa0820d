"""How deeply a JSON text nests, found without parsing it: parsers and validators recurse."""

import numpy as np

_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")] = 1
_STEP[list(b"]}")] = -1


def nests_deeper_than(text: bytes, limit: int) -> bool:
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _OTHER_BYTES), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    depths = np.cumsum(_STEP[marks[~in_string]], dtype=np.int32)
    return bool(depths.max(initial=0) > limit)
