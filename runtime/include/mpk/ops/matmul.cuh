// x[Rows, K] times the transposes of Count weights [Columns, K], streamed through the ring.
//
// A stage holds 8 weight rows by as many chunks of K as fit. Each warp decodes and multiplies its own
// slice of each chunk on the tensor cores, and the warps' sums meet in shared memory.
//
// A dot product may take its terms in any order, so 16 bytes of a weight row go into the A operand just
// as they lie. That puts the row's even words in A's row r and its odd words in row r + 8. Column 2 n of B
// holds the even words of x's row n and column 2 n + 1 the odd, so the sum is C[r][2 n] + C[r + 8][2 n + 1].
// batch_matmul.cuh adds in the same order, so that a row has the same bits in any batch.
#pragma once
#include <mpk/ops/encodings.cuh>
#include <mpk/core/ring.cuh>
#include <mpk/core/scout.cuh>
#include <mpk/core/tile.cuh>

namespace mpk {

// A chunk is one quad for each thread, so a warp multiplies just the part of x that it loaded.
constexpr int kChunk = 4 * kThreads;
constexpr int kWeightRowBytes = kStageBytes / 8;
static_assert(kChunk == kWarps * kSlice);
static_assert(kWeightRowBytes >= 2 * kChunk && kWeightRowBytes % 128 == 64, "rows must fall on different banks");

// Rows that fill more stages would reach the scout in too different an order from the loader's.
constexpr int kShortRowStages = 3;

MPK_DEVICE constexpr bool is_scout(const Scout*) { return true; }
MPK_DEVICE constexpr bool is_scout(const void*) { return false; }

template <int Columns, int K, int Count, class Encoding = Plain>
struct Matmul {
  static constexpr int kSlices = (K + kSlice - 1) / kSlice;
  static constexpr int kChunks = (K + kChunk - 1) / kChunk;
  static constexpr int kGroup = Columns < kGroupColumns ? (Columns + 7) / 8 * 8 : kGroupColumns;

  // In memory a chunk of a row is its slices' headers and then their planes.
  static constexpr int kSliceBytes = 64 * Encoding::kPlanes;
  static constexpr int kHeadersBytes = kWarps * Encoding::kHeaderBytes;
  static constexpr int kChunkBytes = kHeadersBytes + kWarps * kSliceBytes;
  static constexpr int kRowBytes = kHeadersBytes ? kChunks * kHeadersBytes + kSlices * kSliceBytes : (K + 7) / 8 * 16;
  static constexpr int kChunksPerStage = kChunks < Encoding::kChunksPerPiece ? kChunks : Encoding::kChunksPerPiece;
  static constexpr int kPieceBytes = kChunksPerStage * kChunkBytes;
  static_assert(kPieceBytes <= kWeightRowBytes);
  static constexpr int kStagesPerRow = (kChunks + kChunksPerStage - 1) / kChunksPerStage;

  // The rows of a matrix from `row` on.
  struct Weight {
    const void* matrix;
    int row;

    // The `bytes` from `at` on of row first + n, where `first` is a multiple of 8.
    MPK_DEVICE const char* piece(int first, int n, int pitch_bytes, int at, int bytes) const {
      // An encoding interleaves 8 rows' pieces: they are not whole cache lines, but a stage of them is.
      const int inner = kHeadersBytes ? (row + n) & 7 : 0;
      const int64_t outer = int64_t(row + first) * pitch_bytes + (n - inner) * pitch_bytes;
      return static_cast<const char*>(matrix) + outer + (kHeadersBytes ? 8 * at + inner * bytes : at);
    }
  };

  MPK_DEVICE static bool has_slice(int chunk) {
    return K % (kChunk * kChunksPerStage) == 0 || chunk * kWarps + warp() < kSlices;
  }

  MPK_DEVICE static Slice<Encoding::kPlanes> read_slice(const char* stored, int chunk, int count) {
    Slice<Encoding::kPlanes> slice = {};
    const int offset = kHeadersBytes + warp() * kSliceBytes + lane() % 4 * 16;
#pragma unroll
    for (int plane = 0; plane < Encoding::kPlanes; ++plane)
      if (K % (kChunk * kChunksPerStage) == 0 || chunk * kChunkBytes + offset + plane * 64 < kRowBytes)
        slice.planes[plane] = *reinterpret_cast<const uint4*>(stored + offset + plane * 64);
    // A header may hold an address, so it must not come from a row that was not fetched.
    if constexpr (Encoding::kHeaderBytes == 4) {
      if (lane() / 4 < count) slice.header = reinterpret_cast<const uint32_t*>(stored)[warp()];
    } else if constexpr (Encoding::kHeaderBytes == 2) {
      slice.header = reinterpret_cast<const uint16_t*>(stored)[warp()];
    }
    return slice;
  }

  template <class Fetcher>
  MPK_DEVICE static void fetch(Fetcher& fetcher, const Weight (&weights)[Count], int pitch_bytes, int width) {
    // The same bytes in flight if stages are not full.
    constexpr int kInFlight = (kStagesInFlight * kStagesPerRow * 2 * kChunk + kRowBytes / 2) / kRowBytes;
#pragma unroll 1
    for (int group = 0; group < width; group += kGroup)
#pragma unroll
      for (const Weight& weight : weights)
#pragma unroll 1
        for (int first = group; first < least(width, group + kGroup); first += 8)
#pragma unroll 1
          for (int at = 0; at < kRowBytes; at += kPieceBytes) {
            const int bytes = kRowBytes % kPieceBytes ? least(kPieceBytes, kRowBytes - at) : kPieceBytes;
            const int count = least(8, width - first);
            // Each request takes the copy engine a fixed time, so the scout asks for short rows in one piece.
            if (is_scout(&fetcher) && kHeadersBytes == 0 && kStagesPerRow <= kShortRowStages && pitch_bytes == kRowBytes)
              fetcher.template fetch<1>(1, count * bytes, 0, 0,
                                        [&](int) { return weight.piece(first, 0, pitch_bytes, count * at, bytes); });
            else
              fetcher.template fetch<8>(count, bytes, kWeightRowBytes, kInFlight,
                                        [&](int n) { return weight.piece(first, n, pitch_bytes, at, bytes); });
          }
  }

  template <int Rows>
  struct Products { Tile<Rows, Columns> of[Count]; };

  template <int Rows>
  MPK_DEVICE static Products<Rows> run(RingReader& ring, const Tile<Rows, K>& x, int width,
                                       Encoding encoding = {}) {
    static_assert(Rows <= 8);
    auto& shared = scratch<Scratch<Rows>>();
    to_scratch(x, shared);
    Fragment<Rows> fragments[kResident ? kStagesPerRow * kChunksPerStage : 1] = {};
    if constexpr (kResident) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) fragments[chunk].load(shared, chunk);
    }

    Products<Rows> products = {};
#pragma unroll 1
    for (int group = 0; group < Columns; group += kGroup) {
#pragma unroll 1
      for (int weight = 0; weight < Count; ++weight)
#pragma unroll 1
        for (int first = 0; first < least(width - group, kGroup); first += 8)
          multiply_rows(ring, encoding, shared, fragments, weight, first, width - group - first);
      sync_compute_warps();
      add_warps(shared, products, group, width);
      if constexpr (Columns > kGroup) sync_compute_warps();
    }
    return products;
  }

 private:
  static constexpr bool kResident = kChunks <= 4;  // x stays in registers

  template <int Rows>
  struct alignas(16) Scratch {
    // A slice in the order of B: [half of the slice][even or odd words][lane % 4][word].
    uint32_t x[Rows][kSlices][2][2][4][4];
    float sums[Count][Rows][kWarps][kGroup];
  };

  // The B operands for this warp's slice of one chunk, four rows of x in each.
  template <int Rows>
  struct Fragment {
    uint4 halves[(Rows + 3) / 4][2];

    MPK_DEVICE void load(const Scratch<Rows>& shared, int chunk) {
#pragma unroll
      for (int four = 0; four < (Rows + 3) / 4; ++four)
#pragma unroll
        for (int half = 0; half < 2; ++half)
          if (const int row = four * 4 + lane() / 8; row < Rows && has_slice(chunk))
            halves[four][half] = *reinterpret_cast<const uint4*>(
                shared.x[row][chunk * kWarps + warp()][half][lane() / 4 % 2][lane() % 4]);
    }
  };

  template <int Rows>
  MPK_DEVICE static void to_scratch(const Tile<Rows, K>& x, Scratch<Rows>& shared) {
    x.each_quad([&](int r, int q) {
      if (!x.holds(r, q, kSlices * kSlice)) return;
      auto& half = shared.x[x.row(r)][x.kNarrow ? q : q * kWarps + warp()][lane() / 16];
      const uint2 words = x.packed_quad(r, q);
      const int word = lane() / 8 % 2 * 2 + lane() % 2;
      half[0][lane() / 2 % 4][word] = words.x, half[1][lane() / 2 % 4][word] = words.y;
    });
    if constexpr (Tile<Rows, K>::kNarrow) sync_compute_warps();
    else ptx::sync_warp();
  }

  // This warp's share of the products with the next 8 weight rows, of which the first `count` exist.
  template <int Rows>
  MPK_DEVICE static void multiply_rows(RingReader& ring, Encoding encoding, Scratch<Rows>& shared, Fragment<Rows>* fragments,
                                       int weight, int first, int count) {
    constexpr int kFours = (Rows + 3) / 4;
    float totals[kFours] = {};
#pragma unroll(kResident ? kStagesPerRow : 1)
    for (int stage = 0; stage < kStagesPerRow; ++stage) {
      if constexpr (!kResident) fragments->load(shared, stage * kChunksPerStage);
      const char* row = ring.take() + lane() / 4 * kWeightRowBytes;
      Slice<Encoding::kPlanes> slices[kChunksPerStage];
      uint32_t digest = 0;
#pragma unroll
      for (int n = 0; n < kChunksPerStage; ++n) {
        slices[n] = read_slice(row + n * kChunkBytes, stage * kChunksPerStage + n, count);
        digest |= slices[n].digest();
      }
      ring.release_after(digest);
#pragma unroll
      for (int n = 0; n < kChunksPerStage; ++n) {
        const int chunk = stage * kChunksPerStage + n;
        if (!has_slice(chunk)) continue;
        Fragment<Rows>& b = fragments[kResident ? chunk : 0];
        if (!kResident && n > 0) b.load(shared, chunk);
        const Slice<4> a = encoding.decode(slices[n]);
#pragma unroll
        for (int four = 0; four < kFours; ++four) {
          float sums[2][4] = {};
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const uint4 words = b.halves[four][half];
            ptx::mma(sums[0], a.planes[2 * half], {words.x, words.y});
            ptx::mma(sums[1], a.planes[2 * half + 1], {words.z, words.w});
          }
          totals[four] += (sums[0][0] + sums[0][3]) + (sums[1][0] + sums[1][3]);
        }
      }
    }
#pragma unroll
    for (int four = 0; four < kFours; ++four)
      if (const int row = four * 4 + lane() % 4; row < Rows) shared.sums[weight][row][warp()][first + lane() / 4] = totals[four];
  }

  template <int Rows>
  MPK_DEVICE static void add_warps(const Scratch<Rows>& shared, Products<Rows>& products, int group, int width) {
#pragma unroll
    for (int weight = 0; weight < Count; ++weight) {
      auto& product = products.of[weight];
      product.width = width;
      product.each_quad([&](int r, int q) {
        const int column = product.column(q) - group;
        if (!product.holds(r, q, width) || column < 0 || column >= kGroup) return;
        float4 sum = {};
#pragma unroll
        for (int w = 0; w < kWarps; ++w) {
          const float4 part = *reinterpret_cast<const float4*>(&shared.sums[weight][product.row(r)][w][column]);
          sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        product.set_quad(r, q, sum);
      });
    }
  }
};

}  // namespace mpk
