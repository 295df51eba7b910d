// Running sums along the rows of a narrow tile, each of which lies in one warp.
#pragma once
#include <mpk/core/tile.cuh>

namespace mpk {

template <int Rows, int Columns>
MPK_DEVICE Tile<Rows, Columns> cumsum(Tile<Rows, Columns> tile) {
  using Layout = Tile<Rows, Columns>;
  static_assert(Layout::kNarrow);
  float earlier[Layout::kOwnRows] = {};  // the sum of the quads that the whole warp has been through
  tile.each_quad([&](int r, int q) {
    float* quad = tile.values[r][q];
#pragma unroll
    for (int e = 1; e < 4; ++e) quad[e] += quad[e - 1];
    float total = quad[3];  // of this lane's quad and those of the lanes before it
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const float other = ptx::shuffle(total, (lane() - step) & 31);
      if (lane() >= step) total += other;
    }
    const float before = ptx::shuffle(total, (lane() - 1) & 31);
#pragma unroll
    for (int e = 0; e < 4; ++e) quad[e] += lane() ? earlier[r] + before : earlier[r];
    earlier[r] += ptx::shuffle(total, 31);
  });
  return tile;
}

}  // namespace mpk
