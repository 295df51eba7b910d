"""A barrier parts loads from stores, and one user of the scratch space from the next."""

import pytest

from mpk.dialects import program, task
from mpk.passes.analysis.barriers import ops_after_barriers

WORK = {
    "map": "mpk_tile.map neg %x : vector<1x512xf32>",
    "sum": "mpk_tile.sum %x : vector<1x512xf32>",
    "narrow_sum": "mpk_tile.sum %few : vector<1x8xf32>",
    "matmul": "mpk_tile.matmul %x, %weight : vector<1x8xf32>",
}


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (["map"], ["store"]),
        (["narrow_sum"], ["store"]),
        (["sum", "matmul"], []),
        (["matmul", "map", "sum"], ["sum"]),
        (["matmul", "matmul"], ["matmul"]),
    ],
    ids=str,
)
def test_places(work, expected):
    module = program.parse(f"""func.func @f() {{
      %w = mpk_task.weight ["w"] : memref<8x512xbf16>
      %out = mpk_task.alloc : memref<2x8xf32>
      mpk_task.grid @g shape([1]) {{
        %weight = mpk_task.view read %w at((d0)[s0] -> (0, 0)) : memref<8x512xbf16>
        %first = mpk_task.view write %out at((d0)[s0] -> (0, 0)) : memref<1x8xf32>
        %second = mpk_task.view write %out at((d0)[s0] -> (1, 0)) : memref<1x8xf32>
        %x = mpk_tile.constant 1.0 : vector<1x512xf32>
        %few = mpk_tile.constant 1.0 : vector<1x8xf32>
        {" ".join(f"%{n} = {WORK[name]}" for n, name in enumerate(work))}
        mpk_tile.store %few, %first
        mpk_tile.store %few, %second
      }}
      func.return
    }}""")
    (grid,) = task.grids_in(program.entry_of(module))
    assert [op.name.removeprefix("mpk_tile.") for op in ops_after_barriers(grid)] == expected
