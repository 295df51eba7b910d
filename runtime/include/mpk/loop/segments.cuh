// Finds a step's segments: runs of rows with one slot and consecutive positions. Every worker finds the same.
#pragma once
#include <mpk/core/block.cuh>

namespace mpk {

// Cuts them into pieces at every PieceRows-th row, and lists those in the control block, the slowest first.
template <int PieceRows>
MPK_DEVICE void list_pieces() {
  struct Found {
    int16_t first, rows;
    int slot, end;

    // Several rows are bound by arithmetic, and take about twice as long as one.
    MPK_DEVICE int time() const { return rows > 1 ? 2 * end : end; }
  };
  struct Unsorted { Found pieces[kRows]; uint32_t count; };
  Control& shared = control();
  auto& unsorted = scratch<Unsorted>();
  const auto goes_on = [&](int row) {
    const int slot = shared.slot[row];
    return row % PieceRows != 0 && slot == shared.slot[row - 1] && (slot < 0 || shared.position[row] == shared.position[row - 1] + 1);
  };
  if (ptx::thread_index() == 0) unsorted.count = 0;
  sync_compute_warps();
  for (int first = ptx::thread_index(); first < kRows; first += kThreads) {
    if (goes_on(first)) continue;
    int rows = 1;
    while (first + rows < kRows && goes_on(first + rows)) ++rows;
    const int slot = shared.slot[first];
    unsorted.pieces[ptx::add_shared(&unsorted.count, 1)] = {int16_t(first), int16_t(rows), slot, slot < 0 ? 0 : shared.position[first] + rows};
  }
  sync_compute_warps();
  const int count = unsorted.count;
#pragma unroll 1
  for (int n = ptx::thread_index(); n < count; n += kThreads) {
    const Found own = unsorted.pieces[n];
    int rank = 0, first_fresh = own.end - own.rows;
    for (int m = 0; m < count; ++m) {
      const Found other = unsorted.pieces[m];
      rank += other.time() > own.time() || (other.time() == own.time() && other.first < own.first);
      if (other.slot == own.slot) first_fresh = least(first_fresh, other.end - other.rows);
    }
    shared.pieces[rank] = {uint32_t(own.first), uint32_t(own.rows), uint32_t(least(own.end - own.rows - first_fresh, Piece::kFar))};
  }
  if (ptx::thread_index() == 0) shared.piece_count = count;
  sync_compute_warps();
}

}  // namespace mpk
