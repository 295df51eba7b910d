// Boxes: 64 columns of some rows of a bfloat16 matrix, copied to shared memory in the form that the tensor cores read.
// Each row is a line of 128 bytes, whose piece p of 16 bytes lies at place p ^ line % 8.
#pragma once
#include <mpk/core/block.cuh>

namespace mpk {

constexpr int kBoxColumns = 64, kLineBytes = 2 * kBoxColumns;

// A region of a matrix. Its tensor map says where the matrix lies, and how many rows a box has.
struct Boxes {
  const TensorMap* map;
  int row, column;
  bool paired = false;  // whether the partner reads the same boxes, in the same order
};

// The swizzle repeats every 1,024 bytes of the address. Stages and the scratch space start at multiples of 512.
MPK_DEVICE char* aligned_for_boxes(char* memory) { return memory + (ptx::shared_offset(memory) & 512); }

// Fills `to` with the box from column `k` on of each region, `lines` lines apart. It is the loader's kind of thread,
// or warp, that calls. Bytes that are read `once` are the first to leave L2. Lines past a matrix's end hold anything.
template <int Count>
MPK_DEVICE void copy_boxes(char* to, const Boxes (&regions)[Count], int k, int lines, bool once, uint64_t* landed) {
  if constexpr (kBulkCopy) ptx::barrier_arrive_expecting(landed, Count * lines * kLineBytes);
#pragma unroll
  for (const Boxes& region : regions) {
    if constexpr (kBulkCopy) {
      ptx::copy_box(to, region.map, region.column + k, region.row, landed, once);
    } else {
      const TensorMap::Matrix matrix = region.map->matrix;
      const int count = least(lines, int(matrix.rows) - region.row), piece = lane() % 8;
      const char* from = matrix.first + region.row * matrix.pitch_bytes + 2 * (region.column + k) + piece * 16;
#pragma unroll 4
      for (int line = lane() / 8; line < count; line += 4)
        ptx::copy_async_streaming(to + line * kLineBytes + (piece ^ line % 8) * 16, from + line * matrix.pitch_bytes);
    }
    to += lines * kLineBytes;
  }
  if constexpr (!kBulkCopy) ptx::barrier_arrive_after_copies(landed);
}

}  // namespace mpk
