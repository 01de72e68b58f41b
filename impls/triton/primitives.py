"""Device functions that the kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """With PDL a kernel starts before the previous one has ended, so this precedes every load and store.

    It also lets the next kernel start, which hides that one's launch behind this one's work.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def as_operand(x: tl.tensor, MATMUL: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to the nearest value that the GEMMs take. Other types are operands already."""
    if MATMUL == "tf32":
        # Tensor cores drop the low 13 bits, which would shrink every product. The carry would turn a NaN into zero.
        rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        x = tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
    elif MATMUL == "fp16":
        x = x.to(tl.float16)
    return x


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, acc: tl.tensor, MATMUL: tl.constexpr) -> tl.tensor:
    """`acc + a @ b` in fp32. Left to its default, `tl.dot` would use TF32 for fp32 operands."""
    return tl.dot(a, b, acc, input_precision="ieee" if MATMUL == "fp32" else "tf32")


@triton.jit
def tile_offsets(
    row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Where a tile's elements lie in a dense matrix, and which of them exist. A matrix can pass 2^31 elements."""
    down, across = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    corner = tl.cast(row, tl.int64) * columns + column
    return corner + (down * columns + across), (down < rows - row) & (across < columns - column)


@triton.jit
def load_tile(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A tile of a dense matrix, with zeros past its edges. `matrix` is a descriptor with TMA, and else a pointer."""
    if TMA:
        tile = matrix.load([row, column])
    else:
        offsets, inside = tile_offsets(row, column, rows, columns, HEIGHT, WIDTH)
        tile = tl.load(matrix + offsets, inside, 0.0)
    return tile


@triton.jit
def store_tile(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
    TMA: tl.constexpr,
) -> None:
    if TMA:
        matrix.store([row, column], tile.to(matrix.dtype))
    else:
        offsets, inside = tile_offsets(row, column, rows, columns, tile.shape[0], tile.shape[1])
        tl.store(matrix + offsets, tile, inside)
