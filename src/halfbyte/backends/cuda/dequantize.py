"""The one Triton function that turns a tile of any packed matrix into weights.

Codes never go through an integer-to-float conversion. They are written into the mantissas of two
16-bit floats at once, whose exponent makes each worth `base + code`, and subtracting
`base + zero` is then exact.

Between the loads and the result there are only constants, elementwise operations and views. Only
then does Triton load straight into the tensor cores' layout: one `arange`, or one scalar that is
not a constant, and every weight goes through shared memory. The compiling tests notice. A
codebook's weights do go that way, since an entry's columns belong to several threads.

The interpreter has no assembler, so each of the four instructions at the end has a twin for it.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

from halfbyte.backends.cuda import layout

TILE = tl.constexpr(layout.TILE_COLUMNS)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def rows_before(stack, place, tiles, outputs, form: tl.constexpr):
    """Counts the rows, of a plane or dense, that lie before one matrix of a stack."""
    return place.to(tl.int64) * (outputs if form is None else tiles * stack[5])


@triton.jit
def dequantize(matrix, before, tile, row, live, form: tl.constexpr, dtype: tl.constexpr):
    """[rows, 128] in `dtype`. Rows that are not `live` are not read, and hold anything.

    `before` is from `rows_before`, or 0 without a stack. Only offsets within a matrix are 32 bits.
    """
    low, high, records, table, codebook, height = matrix
    if form is None:  # dense, and `height` is the length of a row
        column = tile * TILE + tl.arange(0, TILE)
        address = low + before * height + row[:, None].to(tl.int64) * height + column[None, :]
        weights = tl.load(address, live[:, None] & (column < height)[None, :], 0.0)
    else:
        work: tl.constexpr = dtype if form.fits_16_bits else tl.float32
        records += before * form.record_words
        record = records + tile * form.record_words * height + row, height, live
        zero, scale, offset = _terms(record, form, work)
        words = _load_plane(low, before, tile * height + row, live, form.low_width)
        if form.entry_columns:
            words = _entries(codebook, words, record, form)
            if form.high_width:
                signs = _fields(_load_plane(high, before, tile * height + row, live, 1), 4, 1)
                words = _mask_into(signs << 3, -0x77777778, words)  # each nibble's top bit
        if form.levels == "uniform":
            carrier: tl.constexpr = tl.bfloat16 if work == tl.bfloat16 else tl.float16
            base: tl.constexpr = 128 if work == tl.bfloat16 else 1024
            pairs = _pairs(words, form.low_width, 0, 0x43004300 if base == 128 else 0x64006400)
            if form.high_width:
                words = _load_plane(high, before, tile * height + row, live, form.high_width)
                pairs = _pairs(words, form.high_width, form.low_width, pairs)
            levels = _halves(pairs, carrier, form.run).to(work)
            levels -= _repeat((zero + base).to(work), TILE)
        else:
            if form.levels != "table":
                pairs, unit = _float8(_pairs(words, 8, 0, 0), tl.constexpr(form.levels))
                levels = _halves(pairs, tl.float16, form.run).to(work)
                zero, scale = zero / unit, scale * unit
            elif work == tl.float32:
                width: tl.constexpr = 4 if form.entry_columns else form.low_width
                codes = _halves(_pairs(words, width, 0, 0), tl.int16, form.run)
                levels = tl.load(table + codes)
            else:
                levels = _halves(_look_up(words, form), work, form.run)
            if form.zero is not None or form.common_zero != 0:
                levels -= _repeat(zero.to(work), TILE)
        if form.offset is None:
            weights = levels * _repeat(scale.to(work), TILE)
        else:
            minus_offset = _repeat((-offset).to(work), TILE)
            weights = tl.fma(levels, _repeat(scale.to(work), TILE), minus_offset)
    return weights.to(dtype)


@triton.jit
def _terms(record, form: tl.constexpr, work: tl.constexpr):
    """Zero, scale and offset, each float32 [rows, groups]."""
    scale = _factor(record, form, "scale")
    if form.subscale is not None:
        scale *= _factor(record, form, "subscale")
    zero = tl.full(scale.shape, form.common_zero, tl.float32)
    if form.zero is not None:
        zero = _factor(record, form, "zero")
    offset = tl.zeros(scale.shape, tl.float32)
    if form.offset is not None:
        offset = _factor(record, form, "offset")
        if form.suboffset is not None:
            offset *= _factor(record, form, "suboffset")
        if form.levels == "uniform" and work != tl.float32:
            # Centred codes leave a small offset, so that rounding it and the scale costs less.
            middle = tl.full(scale.shape, 1 << form.bits - 1, tl.float32)
            offset, zero = tl.fma(scale, zero - middle, offset), middle
    return zero, scale, offset


@triton.jit
def _slot(record, form: tl.constexpr, name: tl.constexpr):
    """[rows, count] words, whose lowest bits are the slot's values."""
    first, height, live = record
    slot: tl.constexpr = getattr(form, name)
    words: tl.constexpr = (slot.count * slot.bits + 31) // 32
    word = slot.first_bit // 32 + tl.arange(0, words)
    bits = tl.load(first[:, None] + word[None, :] * height, live[:, None]) >> slot.first_bit % 32
    return _fields(bits, slot.count // words, slot.bits)


@triton.jit
def _factor(record, form: tl.constexpr, name: tl.constexpr):
    slot: tl.constexpr = getattr(form, name)
    bits = _slot(record, form, name)
    if slot.kind == "float32":
        values = bits.to(tl.float32, bitcast=True)
    elif slot.kind == "bfloat16":
        values = (bits << 16).to(tl.float32, bitcast=True)
    elif slot.kind == "float16":
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif slot.kind == "uint8":
        values = (bits & 0xFF | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
    elif slot.kind == "int8":
        values = (bits & 0xFF ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif slot.kind == "odd":
        values = (bits << 1 & 0x1E | 0x4B000001).to(tl.float32, bitcast=True) - 2.0**23
    elif slot.kind == "float8_e8m0fnu":  # an exponent, of which 0 needs a subnormal number
        values = tl.maximum((bits & 0xFF) << 23, 0x400000).to(tl.float32, bitcast=True)
    else:
        bits, unit = _float8(bits & 0xFF, tl.constexpr(slot.kind))
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * unit
    return _repeat(values, form.groups)


@triton.jit
def _entries(codebook, low_bytes, record, form: tl.constexpr):
    """Looks a tile's indices up, and returns [rows, 16] words of 4-bit codes."""
    index = _fields(low_bytes, 4, 8) & 0xFF
    if form.index_high is not None:
        index |= (_slot(record, form, "index_high") & (1 << form.index_high.bits) - 1) << 8
    words = _gather(codebook + index)
    if form.entry_columns == 4:
        first, second = tl.split(tl.reshape(words, (words.shape[0], 16, 2)))
        words = first | second << 8
    return words


@triton.jit
def _load_plane(plane, before, row, live, width: tl.constexpr):
    plane += before * (4 * width)
    address = plane + row[:, None] * (4 * width) + tl.arange(0, 4 * width)[None, :]
    return tl.load(address, live[:, None])


@triton.jit
def _fields(words, count: tl.constexpr, width: tl.constexpr):
    """[rows, n] -> [rows, n * count]: each word, shifted down by 0, 1, 2... fields."""
    for halving in tl.static_range(1, 6):
        if count >> halving:
            both = tl.join(words, words >> (count >> halving) * width)
            words = tl.reshape(both, (words.shape[0], 2 * words.shape[1]))
    return words


@triton.jit
def _pairs(words, width: tl.constexpr, place: tl.constexpr, others):
    """[rows, 64]: `others`, with two neighbours' bits from bit `place` of each half."""
    fields = _fields(words, 16 // width, width) << place
    return _mask_into(fields, ((1 << width) - 1 << place) * 0x10001, others)


@triton.jit
def _halves(pairs, dtype: tl.constexpr, run: tl.constexpr):
    """[rows, 64] words, thread by thread -> their [rows, 128] halves, in the columns' order."""
    first, second = _unpack(pairs)
    halves = tl.join(first, second).to(dtype, bitcast=True)
    by_thread = tl.reshape(halves, (pairs.shape[0], 4, 32 // run, run))
    return tl.reshape(tl.permute(by_thread, (0, 2, 1, 3)), (pairs.shape[0], TILE))


@triton.jit
def _repeat(values, width: tl.constexpr):
    """[rows, count] -> [rows, width], with each value over an equal share of the columns."""
    rows: tl.constexpr = values.shape[0]
    count: tl.constexpr = values.shape[1]
    if count == 1:
        values = tl.broadcast_to(values, (rows, width))
    elif count < width:
        values = tl.broadcast_to(values[:, :, None], (rows, count, width // count))
        values = tl.reshape(values, (rows, width))
    return values


@triton.jit
def _float8(pairs, kind: tl.constexpr):
    """Two codes -> two float16, and what to multiply those by. It needs nothing of the card."""
    if kind == "float8_e5m2":
        pairs, unit = pairs << 8, 1.0
    else:
        # Adding a sign bit to itself moves it up, past the exponent's extra bit.
        pairs = pairs + (pairs & 0x800080) << 7
        unit = 256.0 if kind == "float8_e4m3fn" else 128.0
    return pairs, unit


@triton.jit
def _look_up(words, form: tl.constexpr):
    """[rows, 16] words of 4-bit codes -> [rows, 64] pairs of levels, from a table in registers."""
    among_eight = words & 0x77777777
    which_eight = _mask_into(words >> 1, 0x44444444, 0x32103210)
    first_01, first_23 = _four_levels(among_eight, which_eight, form)
    second_01, second_23 = _four_levels(among_eight >> 16, which_eight >> 16, form)
    even = tl.join(_pick(first_01, second_01, 0x5410), _pick(first_23, second_23, 0x5410))
    odd = tl.join(_pick(first_01, second_01, 0x7632), _pick(first_23, second_23, 0x7632))
    return tl.reshape(tl.join(even, odd), (words.shape[0], TILE // 2))


@triton.jit
def _four_levels(among_eight, which_eight, form: tl.constexpr):
    low_first = _pick(form.table_words[0], form.table_words[1], among_eight)
    low_last = _pick(form.table_words[2], form.table_words[3], among_eight)
    high_first = _pick(form.table_words[4], form.table_words[5], among_eight)
    high_last = _pick(form.table_words[6], form.table_words[7], among_eight)
    lows, highs = _pick(low_first, low_last, which_eight), _pick(high_first, high_last, which_eight)
    return _pick(lows, highs, 0x5140), _pick(lows, highs, 0x7362)


@triton.jit
def _pick(first, second, selector):
    """Four of two words' eight bytes, each named by one of the selector's low four nibbles."""
    if _INTERPRETED:
        source = tl.cast(first, tl.int64) & 0xFFFFFFFF | tl.cast(second, tl.int64) << 32
        picked = 0
        for byte in tl.static_range(4):
            picked |= (source >> (selector >> 4 * byte & 7) * 8 & 0xFF) << 8 * byte
        picked = picked.to(tl.int32)
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, selector], tl.int32, True, 1
        )
    return picked


@triton.jit
def _gather(address):
    """Loads in any layout. Triton would give its own load one, and move the words to and fro."""
    if _INTERPRETED:
        words = tl.load(address)
    else:
        words = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", [address.to(tl.int64)], tl.int32, True, 1
        )
    return words


@triton.jit
def _mask_into(bits, mask, others):
    """In one instruction, where the compiler would use two."""
    if _INTERPRETED:
        merged = bits & mask | others
    else:
        merged = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [bits, mask, others], tl.int32, True, 1
        )
    return merged


@triton.jit
def _unpack(pairs):
    """In no instruction, where the compiler would swap the halves and then swap them back."""
    if _INTERPRETED:
        first, second = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    else:
        first, second = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
    return first, second
