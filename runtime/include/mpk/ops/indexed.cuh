// Tiles whose elements lie anywhere in memory: the general forms of a load and of a matrix product.
#pragma once
#include <mpk/core/transfer.cuh>

namespace mpk {

MPK_DEVICE float read_one(const float* from) { return *from; }
MPK_DEVICE float read_one(const bool* from) { return *from; }
MPK_DEVICE float read_one(const bf16* from) { return ptx::as_float(uint32_t(from->bits) << 16); }
MPK_DEVICE float read_one(const f16* from) { return ptx::widen_f16(from->bits); }

// `at(row, column)` points to an element. With a Step of 4, each quad lies in one aligned piece.
template <int Rows, int Columns, int Step, class Locate>
MPK_DEVICE Tile<Rows, Columns> pick(Locate at) {
  Tile<Rows, Columns> tile;
  tile.width = Columns;
  tile.each_quad([&](int r, int q) {
    tile.set_quad(r, q, {});
    if (!tile.holds(r, q, Columns)) return;
    if constexpr (Step == 4) {
      tile.set_quad(r, q, widen(read_quad(at(tile.row(r), tile.column(q)))));
    } else {
#pragma unroll
      for (int e = 0; e < 4; ++e)
        if (tile.counts(q, e)) tile.values[r][q][e] = read_one(at(tile.row(r), tile.column(q) + e));
    }
  });
  return tile;
}

template <int Rows, int Columns, class Number>
MPK_DEVICE Tile<Rows, Columns> numbers(Number at) {
  Tile<Rows, Columns> tile;
  tile.width = Columns;
  tile.each([&](int r, int q, int e) { tile.values[r][q][e] = float(at(tile.row(r), tile.column(q) + e)); });
  return tile;
}

// How many lanes share a sum: enough to occupy the threads, and to read long runs of K side by side.
MPK_DEVICE constexpr int lanes_for(int sums, int k, int step) {
  int lanes = 32;
  while (lanes > 1 && (lanes * step > k || (lanes * sums > kThreads && (step == 1 || 8 * lanes * step > k))))
    lanes /= 2;
  return lanes;
}

// Sums of left(row, column, k) * right(row, column, k), in float32. With a Step of 4, k goes in quads.
template <int Rows, int Columns, int K, int Step, class Left, class Right>
MPK_DEVICE Tile<Rows, Columns> dot(Left left, Right right) {
  constexpr int kLanes = lanes_for(Rows * Columns, K, Step);
  struct alignas(16) Sums { float of[Rows][round_up(Columns, 4)]; };
  auto& sums = scratch<Sums>();
  const int part = ptx::thread_index() % kLanes;
#pragma unroll 1
  for (int first = 0; first < Rows * Columns; first += kThreads / kLanes) {
    const int wanted = first + ptx::thread_index() / kLanes, output = least(wanted, Rows * Columns - 1);
    // Sums that run at once should share what they read of the right operand, or its cache lines.
    const int row = Step == 4 ? output % Rows : output / Columns, column = Step == 4 ? output / Rows : output % Columns;
    float sum = 0;
#pragma unroll 8
    for (int k = part * Step; k < K; k += kLanes * Step) {
      if constexpr (Step == 4) {
        const float4 a = widen(read_quad(left(row, column, k))), b = widen(read_quad(right(row, column, k)));
        sum += (a.x * b.x + a.y * b.y) + (a.z * b.z + a.w * b.w);
      } else {
        sum += read_one(left(row, column, k)) * read_one(right(row, column, k));
      }
    }
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2) sum += ptx::shuffle_xor(sum, mask);
    if (part == 0 && wanted == output) sums.of[row][column] = sum;
  }
  sync_compute_warps();
  return pick<Rows, Columns, 4>([&](int row, int column) { return &sums.of[row][column]; });
}

}  // namespace mpk
