"""The Triton kernels that read packed matrices. `gemm.py` launches them."""

# mypy: ignore-errors
import triton
import triton.language as tl

from halfbyte.backends.cuda.dequantize import TILE, dequantize, rows_before


@triton.jit(do_not_specialize=["tokens", "tiles", "part_tiles"])
def multiply(
    x,
    matrix,
    bias,
    out,
    partials,
    arrivals,
    grouping,
    tokens,
    columns,
    outputs,
    out_stride,
    tiles,
    part_tiles,
    form: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_tokens: tl.constexpr,
    parts_in_turn: tl.constexpr,
    by_element: tl.constexpr,
):
    """out = x @ matrix.T + bias, summed in parts of `part_tiles` tiles, and then part by part.

    The grid is (tiles of tokens, tiles of rows, parts). With `partials`, each part has a program,
    and the last of them to finish adds up all, in order. With `parts_in_turn`, one does them all.
    With `by_element` there is no `tl.dot`, which is slow without tensor cores.

    With groups, the matrix is a stack, and each tile of tokens meets its own group's matrix.
    The grid's first axis then has both kinds of tile, with those of rows together, so that programs
    that run at once read the same inputs.
    """
    if grouping.groups is None:
        token_tile, row_tile, before = tl.program_id(0), tl.program_id(1), 0
        batch = token_tile * tile_tokens, tokens - token_tile * tile_tokens
    else:
        row_tiles = tl.cdiv(outputs, tile_rows)
        token_tile, row_tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
        if grouping.members is None:
            batch = token_tile, 1
        else:
            batch = token_tile * tile_tokens, tl.load(grouping.counts + token_tile)
        group, place = _choice(grouping, token_tile)
        if (place < 0) | (batch[1] <= 0):
            return
        before = rows_before(matrix, place, tiles, outputs, form)
        if bias is not None:
            bias += group * out_stride
    token, source, live_token = _tokens(batch, grouping, tl.arange(0, tile_tokens))
    row = row_tile * tile_rows + tl.arange(0, tile_rows)
    live_row = row < outputs
    first, last = 0, tiles
    if partials is not None:
        first = tl.program_id(2) * part_tiles
        last = tl.minimum(first + part_tiles, tiles)

    x_rows = x + source[None, :].to(tl.int64) * columns
    total = tl.zeros((tile_rows, tile_tokens), tl.float32)
    part = tl.zeros((tile_rows, tile_tokens), tl.float32)
    part_end = part_tiles
    tl.assume(first < last)  # or Hopper's assembler waits for each product before the next
    for tile in range(first, last):
        if by_element:
            weights = dequantize(matrix, before, tile, row, live_row, form, x.dtype.element_ty)
            part += _sums(
                weights.to(tl.float32), x, tile, columns, batch, grouping, 0, 1, tile_tokens
            )
        else:
            column = tile * TILE + tl.arange(0, TILE)[:, None]
            inputs = tl.load(x_rows + column, live_token[None, :] & (column < columns), 0.0)
            weights = dequantize(matrix, before, tile, row, live_row, form, inputs.dtype)
            part = tl.dot(weights, inputs, part, input_precision="ieee")
        if parts_in_turn:  # noqa: SIM102 (this one is decided at compile time)
            if tile + 1 == part_end:
                total += part
                part = tl.zeros((tile_rows, tile_tokens), tl.float32)
                part_end += part_tiles

    live = live_row[:, None] & live_token[None, :]
    out += token[None, :].to(tl.int64) * out_stride + row[:, None]
    if partials is None:
        _finish(out, total + part if parts_in_turn else part, bias, row, live_row, live)
    else:
        partials += token[None, :] * outputs + row[:, None]
        tl.store(partials + tl.program_id(2) * tokens * outputs, part, live)
        # The barrier puts every thread's stores before the one thread's release.
        tl.debug_barrier()
        arrivals += tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(arrivals, 1, sem="acq_rel") == tl.num_programs(2) - 1:
            tl.store(arrivals, 0)
            for index in tl.range(tl.num_programs(2), loop_unroll_factor=2):
                total += tl.load(partials + index * tokens * outputs, live, cache_modifier=".cg")
            _finish(out, total, bias, row, live_row, live)


@triton.jit
def _choice(grouping, tile):
    """Returns a tile's group, and the place of its matrix in the stack, which may lack it: -1."""
    group = tl.load(grouping.groups + tile)
    return group, group if grouping.places is None else tl.load(grouping.places + group)


@triton.jit
def _tokens(batch, grouping, lane):
    """For these of a program's tokens: their rows of `out`, those of `x`, and which exist."""
    start, count = batch
    token = start + lane if grouping.members is None else tl.load(grouping.members + start + lane)
    return token, token // grouping.sharers, lane < count


@triton.jit
def _sums(
    weights,
    x,
    tile,
    columns,
    batch,
    grouping,
    lane: tl.constexpr,
    step: tl.constexpr,
    count: tl.constexpr,
):
    """[rows, count]: a tile's products with the program's tokens `lane`, `lane + step` and so on.

    Each token has a load of its own. Triton lays out a load with fewer elements than threads as
    its user wants it, and for a larger one would move every weight through shared memory.
    """
    if count == 1:
        column = tile * TILE + tl.arange(0, TILE)[None, :]
        _, source, live = _tokens(batch, grouping, lane)
        inputs = tl.load(x + source * columns + column, column < tl.where(live, columns, 0), 0.0)
        sums = tl.sum(weights * inputs.to(tl.float32), 1, keep_dims=True)
    else:
        even = _sums(weights, x, tile, columns, batch, grouping, lane, 2 * step, count // 2)
        odd = _sums(weights, x, tile, columns, batch, grouping, lane + step, 2 * step, count // 2)
        sums = tl.reshape(tl.join(even, odd), (weights.shape[0], count))
    return sums


@triton.jit
def _finish(out, total, bias, row, live_row, live):
    if bias is not None:
        total += tl.load(bias + row, live_row)[:, None]
    tl.store(out, total.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["rows", "places"])
def read_rows(
    matrix,
    rows,
    places,
    input_index,
    out,
    count,
    outputs,
    columns,
    inputs,
    form: tl.constexpr,
    tile_rows: tl.constexpr,
):
    """out[i] = matrix[rows[i]], in the inputs' order. The grid is (tiles of rows, tiles).

    With `places`, the grid has a third axis, and out[j, i] = matrix[places[j], rows[i]].
    """
    at = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    live = at < count
    row = tl.load(rows + at, live, 0)
    before = 0
    if places is not None:
        place = tl.load(places + tl.program_id(2))
        before = rows_before(matrix, place, tl.num_programs(1), outputs, form)
        if input_index is not None:
            input_index += place * columns
        out += tl.program_id(2).to(tl.int64) * count * inputs
    weights = dequantize(matrix, before, tl.program_id(1), row, live, form, tl.float32)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    used = column < columns
    if input_index is not None:
        column = tl.load(input_index + column, used, -1)
        used = column >= 0
    out += at[:, None].to(tl.int64) * inputs + column[None, :]
    tl.store(out, weights.to(out.dtype.element_ty), live[:, None] & used[None, :])


@triton.jit
def reorder_inputs(x, input_index, out, grouping, inputs, columns, block: tl.constexpr):
    """out[t, c] = x[t, input_index[c]], or 0 for padding. The grid is (tokens, blocks).

    With groups, in which each row is a tile, a row has the order of its own matrix in a stack.
    """
    token = tl.program_id(0).to(tl.int64)
    if grouping.groups is None:
        x += token * inputs
    else:
        _, place = _choice(grouping, token)
        if place < 0:
            return
        x += token // grouping.sharers * inputs
        input_index += place * columns
    column = tl.program_id(1) * block + tl.arange(0, block)
    source = tl.load(input_index + column, column < columns, -1)
    values = tl.load(x + source, source >= 0, 0.0)
    tl.store(out + token * columns + column, values, column < columns)
