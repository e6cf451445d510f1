"""How Ovis1.6 and Ovis2 cut an image into tiles."""

from itertools import pairwise

Box = tuple[int, int, int, int]  # left, top, right, bottom

ENOUGH_COVERAGE = 0.9


def cells(size: tuple[int, int], rows: int, columns: int) -> list[Box]:
    """Row by row. The last row and column take the remainder."""
    width, height = size
    xs = [*(column * (width // columns) for column in range(columns)), width]
    ys = [*(row * (height // rows) for row in range(rows)), height]
    return [(left, top, right, bottom) for top, bottom in pairwise(ys) for left, right in pairwise(xs)]


def choose_grid(size: tuple[int, int], side: int, max_partition: int) -> tuple[int, int]:
    """The fewest cells that keep most of the image's area once each is shrunk to fit a tile."""

    def kept_area(box: Box) -> float:
        short, long = sorted((box[2] - box[0], box[3] - box[1]))
        return side * (short / long * side) if long > side else short * long

    coverage = {
        (rows, columns): sum(map(kept_area, cells(size, rows, columns))) / (size[0] * size[1])
        for rows in range(1, max_partition + 1)
        for columns in range(1, max_partition // rows + 1)
    }
    if enough := [grid for grid, share in coverage.items() if share > ENOUGH_COVERAGE]:
        return min(enough, key=lambda grid: (grid[0] * grid[1], -coverage[grid]))
    return min(coverage, key=lambda grid: (-coverage[grid], grid[0] * grid[1]))
