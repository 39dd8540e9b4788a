"""The loop that all of the Triton products share, and what follows it."""

import triton
import triton.language as tl


@triton.jit
def product(
    x,  # [any, INPUTS]
    x_row: tl.tensor,  # [tokens]
    live: tl.tensor,  # [tokens] bool: the others count as zeros
    arrays,  # those of a `Matrix` [matrices, OUTPUTS, INPUTS], in their order; then x's scales, if it is FP8
    matrix,
    output: tl.tensor,  # [outputs]: those from OUTPUTS on give no meaningful result
    split,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,  # None for a plain weight
    HAS_E4M3: tl.constexpr,
) -> tl.tensor:
    """Rows of `x` times rows of one matrix, as float32 [tokens, outputs].

    The weight is the left operand. wgmma takes only that one from registers, which is where codes are decoded, and
    needs 64 rows of it, which a decode step's tokens would not fill.
    """
    output, x_at = tl.minimum(output, OUTPUTS - 1), x + (x_row.to(tl.int64) * INPUTS)[None, :]
    acc = tl.full([output.shape[0], x_row.shape[0]], 0.0, tl.float32)
    if LAYOUT is None:
        acc = _plain(acc, x_at, live, arrays[0], matrix * OUTPUTS + output, split, INPUTS, SPLITS, DEPTH)
    elif LAYOUT.orders < 2:
        acc = _packed(
            acc, x_at, live, arrays, matrix, output, matrix, split, OUTPUTS, INPUTS, SPLITS, DEPTH, LAYOUT, HAS_E4M3
        )
    else:  # Each run of rows needs the inputs in its own order, so each takes a pass.
        RUNS: tl.constexpr = LAYOUT.orders
        zero = acc
        for run in tl.static_range(RUNS):
            own = _packed(
                zero, x_at, live, arrays, matrix, output, matrix * RUNS + run, split,
                OUTPUTS, INPUTS, SPLITS, DEPTH, LAYOUT, HAS_E4M3,
            )  # fmt: skip
            acc = tl.where((output // (OUTPUTS // RUNS) == run)[:, None], own, acc)
    if x.dtype.element_ty == tl.float8e4nv:
        acc *= tl.load(arrays[5] + x_row, mask=live, other=0.0)[None, :]
    return tl.trans(acc)


@triton.jit
def _plain(acc, x_at, live, weight, row, split, INPUTS: tl.constexpr, SPLITS: tl.constexpr, DEPTH: tl.constexpr):
    TURNS: tl.constexpr = (INPUTS + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    lane = tl.arange(0, DEPTH)
    # All the experts together outgrow 2**31 elements.
    weight_at, x_at = weight + (row.to(tl.int64) * INPUTS)[:, None] + lane[None, :], x_at + lane[:, None]
    for turn in range(TURNS):
        first = (split * TURNS + turn) * DEPTH
        if INPUTS % (DEPTH * SPLITS):
            inside = first + lane < INPUTS
            values = tl.load(weight_at + first, mask=inside[None, :], other=0)
            inputs = tl.load(x_at + first, mask=inside[:, None] & live[None, :], other=0.0)
        else:
            values = tl.load(weight_at + first)
            inputs = tl.load(x_at + first, mask=live[None, :], other=0.0)
        acc = tl.dot(values, inputs, acc, input_precision="ieee")  # The default is TF32.
    return acc


@triton.jit
def _packed(
    acc,
    x_at,
    live,
    arrays,
    matrix,
    output,
    order_row,
    split,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    HAS_E4M3: tl.constexpr,
):
    """A turn loads DEPTH bytes of each row, and makes a product of each half of them if codes have 4 bits.

    Every code's value is exact in 16 bits. Times its scale it is not, but for e2m1's. So any other scale multiplies
    the float32 product, and DEPTH divides its block.
    """
    weight, scales, zeros, factors, order, _ = arrays
    HALVES: tl.constexpr = 8 // LAYOUT.bits
    WIDTH: tl.constexpr = INPUTS if HALVES == 1 else (INPUTS + 31) // 32 * 16
    TURNS: tl.constexpr = (WIDTH + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    IN_FP8: tl.constexpr = x_at.dtype.element_ty == tl.float8e4nv
    LEAST: tl.constexpr = 32 if IN_FP8 else 16  # No product is shallower, so narrow blocks leave lanes idle.
    LANES: tl.constexpr = DEPTH if DEPTH > LEAST else LEAST
    # Hopper sums FP8 products in fewer bits than float32, and so must not go on for long.
    SCALES_LAST: tl.constexpr = HALVES == 1 and LAYOUT.block[1] == 0 and not IN_FP8
    RAGGED: tl.constexpr = WIDTH % (DEPTH * SPLITS) != 0 or DEPTH < LANES
    ROWS: tl.constexpr = LAYOUT.block[0]
    COLUMNS: tl.constexpr = LAYOUT.block[1] if LAYOUT.block[1] else INPUTS
    BLOCKS: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    lane, row = tl.arange(0, LANES), matrix * OUTPUTS + output
    weight_at = weight + (row.to(tl.int64) * WIDTH)[:, None] + lane[None, :]
    first_block = (matrix * ((OUTPUTS + ROWS - 1) // ROWS) + output // ROWS) * BLOCKS
    for turn in range(TURNS):
        first = (split * TURNS + turn) * DEPTH
        inside = (lane < DEPTH) & (first + lane < WIDTH)
        both = tl.load(weight_at + first, mask=inside[None, :], other=0) if RAGGED else tl.load(weight_at + first)
        for half in tl.static_range(HALVES):
            codes, start = both if HALVES == 1 else both >> 4 if half else both & 15, first + half * WIDTH
            column, mask = (start + lane)[:, None], live[None, :]
            if RAGGED or HALVES * WIDTH != INPUTS:
                mask &= inside[:, None] & (column < INPUTS)
            if LAYOUT.orders:
                column = tl.load(order + order_row * INPUTS + tl.minimum(column, INPUTS - 1))
            inputs = tl.load(x_at + column, mask=mask, other=0.0)
            block = first_block + tl.minimum(start // COLUMNS, BLOCKS - 1)
            if LAYOUT.code == "e2m1":
                each = tl.minimum(start // COLUMNS + tl.arange(0, LANES // COLUMNS), BLOCKS - 1)
                values = _scaled_e2m1(codes, _e4m3(tl.load(scales + first_block[:, None] + each[None, :]), HAS_E4M3))
            elif LAYOUT.code == "e4m3":
                values = codes.to(tl.float8e4nv, bitcast=True) if IN_FP8 else _e4m3(codes, HAS_E4M3)
            else:
                zero = tl.load(zeros + block)[:, None] if LAYOUT.has_zeros else tl.full([1, 1], LAYOUT.middle, tl.uint8)
                values = _less(codes, zero, HALVES == 2 and inputs.dtype == tl.bfloat16)
            if SCALES_LAST:
                acc = tl.dot(values.to(inputs.dtype), inputs, acc, input_precision="ieee")
            else:  # A product that went on from the other half's result would race in tensor memory.
                scale = tl.load(factors + row if LAYOUT.code == "e2m1" else scales + block).to(tl.float32)
                acc += tl.dot(values.to(inputs.dtype), inputs, input_precision="ieee") * scale[:, None]
    if SCALES_LAST:
        acc *= tl.load(scales + first_block).to(tl.float32)[:, None]
    return acc


@triton.jit
def gate_then_up(output: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """Rows of a weight in which gate and up take turns, so that one product gives both halves of each hidden value."""
    return output // 2 + output % 2 * (OUTPUTS // 2)


@triton.jit
def activate(result: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """The hidden values [tokens, outputs / 2] of a product with such rows."""
    gate, up = tl.split(tl.reshape(result, [result.shape[0], result.shape[1] // 2, 2]))
    # (1 + tanh(z)) / 2 is sigmoid(2 z), and the first constant is 2 sqrt(2 / pi).
    logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    return gate / (1 + tl.exp(-logit)) * up


@triton.jit
def store_tile(out, row: tl.tensor, live: tl.tensor, column: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Store the live rows of `values` in `out` [any, WIDTH]."""
    at = out + (row.to(tl.int64) * WIDTH)[:, None] + column[None, :]
    tl.store(at, values.to(out.dtype.element_ty), mask=live[:, None] & (column < WIDTH)[None, :])


@triton.jit
def _e4m3(codes: tl.tensor, HAS_E4M3: tl.constexpr) -> tl.tensor:
    """The values of finite e4m3fn codes, in float16."""
    if HAS_E4M3:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Sign, exponent and mantissa move to their places in a float16, whose exponent's bias is 8 more.
        bits = codes.to(tl.uint16)
        values = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def _scaled_e2m1(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Codes [rows, columns] times the float16 scales [rows, blocks]. The result has at most six significant bits."""
    bits = codes.to(tl.uint16)  # As with e4m3, but the bias is 14 more.
    values = (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.float16, bitcast=True) * 16384.0
    blocks = tl.reshape(values, [scales.shape[0], scales.shape[1], codes.shape[1] // scales.shape[1]])
    return tl.reshape(blocks * scales[:, :, None], codes.shape)


@triton.jit
def _less(codes: tl.tensor, zero: tl.tensor, BFLOAT16: tl.constexpr) -> tl.tensor:
    """The exact difference of unsigned integers, as a 16-bit float.

    Converting integers is too slow to keep up with memory. So each becomes the mantissa of a float whose unit is 1.
    """
    UNIT: tl.constexpr = 0x4300 if BFLOAT16 else 0x6400
    TYPE: tl.constexpr = tl.bfloat16 if BFLOAT16 else tl.float16
    return (codes.to(tl.uint16) | UNIT).to(TYPE, bitcast=True) - (zero.to(tl.uint16) | UNIT).to(TYPE, bitcast=True)
