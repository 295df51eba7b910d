// x[Rows, K] times the transposes of Count weights [Columns, K], streamed through the ring.
//
// A page holds 8 weight rows by kChunk terms. Each warp multiplies its own 128 of the terms on the tensor
// cores, and the warps' sums meet in shared memory.
//
// A dot product may take its terms in any order, so 16 bytes of a weight row go into the A operand just
// as they lie. That puts the row's even words in A's row r and its odd words in row r + 8. Column 2 n of B
// holds the even words of x's row n and column 2 n + 1 the odd, so the sum is C[r][2 n] + C[r + 8][2 n + 1].
#pragma once
#include <mpk/ring.cuh>
#include <mpk/tile.cuh>

namespace mpk {

// A chunk is one quad for each thread, so a warp multiplies just the part of x that it loaded.
constexpr int kChunk = 4 * kThreads;
constexpr int kWeightRowBytes = kPageBytes / 8;
static_assert(kWeightRowBytes >= 2 * kChunk && kWeightRowBytes % 128 == 64, "rows must fall on different banks");

template <int Columns, int K, int Count>
struct Matmul {
  static constexpr int kPaddedK = (K + 7) / 8 * 8;
  static constexpr int kChunks = (K + kChunk - 1) / kChunk;
  static constexpr int kGroup = Columns < kGroupColumns ? (Columns + 7) / 8 * 8 : kGroupColumns;

  MPK_DEVICE static void fetch(Loader& loader, const bf16* const (&weights)[Count], int pitch, int width) {
    constexpr int kInFlight = (kPagesInFlight * kChunks * kChunk + K / 2) / K;  // the same bytes if pages are short
#pragma unroll 1
    for (int group = 0; group < width; group += kGroup)
#pragma unroll
      for (const bf16* weight : weights)
#pragma unroll 1
        for (int first = group; first < least(width, group + kGroup); first += 8)
#pragma unroll 1
          for (int k = 0; k < K; k += kChunk)
            loader.fetch(least(8, width - first), 2 * least(kChunk, kPaddedK - k), kWeightRowBytes, kInFlight,
                         [&](int row) { return weight + int64_t(first + row) * pitch + k; });
  }

  template <int Rows>
  struct Products { Tile<Rows, Columns> of[Count]; };

  template <int Rows>
  MPK_DEVICE static Products<Rows> run(RingReader& ring, const Tile<Rows, K>& x, int width) {
    static_assert(Rows <= 8);
    auto& shared = scratch<Scratch<Rows>>();
    stage(x, shared);
    Terms<Rows> terms[kResident ? kChunks : 1] = {};
    if constexpr (kResident) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) terms[chunk].load(shared, chunk);
    }

    Products<Rows> products = {};
#pragma unroll 1
    for (int group = 0; group < Columns; group += kGroup) {
#pragma unroll 1
      for (int weight = 0; weight < Count; ++weight)
#pragma unroll 1
        for (int first = 0; first < least(width - group, kGroup); first += 8)
          multiply_rows(ring, shared, terms, weight, first);
      sync_compute_warps();
      add_warps(shared, products, group, width);
      if constexpr (Columns > kGroup) sync_compute_warps();
    }
    return products;
  }

 private:
  static constexpr int kSlices = (K + 127) / 128;
  static constexpr bool kResident = kChunks <= 4;  // x stays in registers

  template <int Rows>
  struct alignas(16) Scratch {
    // 128 terms in the order of B: [half of the slice][even or odd words][lane % 4][word].
    uint32_t x[Rows][kSlices][2][2][4][4];
    float sums[Count][Rows][kWarps][kGroup];
  };

  // The B operands for this warp's slice of one chunk, four rows of x in each.
  template <int Rows>
  struct Terms {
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

  MPK_DEVICE static bool has_slice(int chunk) { return K % kChunk == 0 || chunk * kWarps + warp() < kSlices; }

  template <int Rows>
  MPK_DEVICE static void stage(const Tile<Rows, K>& x, Scratch<Rows>& shared) {
    x.each_quad([&](int r, int q) {
      if (!x.holds(r, q, kSlices * 128)) return;
      auto& half = shared.x[x.row(r)][x.column(q) / 128][lane() / 16];
      const uint2 words = x.packed_quad(r, q);
      const int word = lane() / 8 % 2 * 2 + lane() % 2;
      half[0][lane() / 2 % 4][word] = words.x, half[1][lane() / 2 % 4][word] = words.y;
    });
    if constexpr (Tile<Rows, K>::kNarrow) sync_compute_warps();
    else ptx::sync_warp();
  }

  // This warp's share of the products with the next 8 weight rows.
  template <int Rows>
  MPK_DEVICE static void multiply_rows(RingReader& ring, Scratch<Rows>& shared, Terms<Rows>* terms, int weight, int first) {
    constexpr int kFours = (Rows + 3) / 4;
    const int term = warp() * 128 + lane() % 4 * 8;
    float sums[kFours][2][4] = {};
#pragma unroll(kResident ? kChunks : 1)
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Terms<Rows>& b = terms[kResident ? chunk : 0];
      if constexpr (!kResident) b.load(shared, chunk);
      const char* weights = ring.take() + lane() / 4 * kWeightRowBytes + term * 2;
      uint4 a[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (K % kChunk == 0 || chunk * kChunk + term + j * 32 < kPaddedK)
          a[j] = *reinterpret_cast<const uint4*>(weights + j * 64);
      ring.release();
      if (!has_slice(chunk)) continue;
#pragma unroll
      for (int four = 0; four < kFours; ++four)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 words = b.halves[four][half];
          ptx::mma(sums[four][0], a[2 * half], {words.x, words.y});
          ptx::mma(sums[four][1], a[2 * half + 1], {words.z, words.w});
        }
    }
#pragma unroll
    for (int four = 0; four < kFours; ++four)
      if (const int row = four * 4 + lane() % 4; row < Rows)
        shared.sums[weight][row][warp()][first + lane() / 4] =
            (sums[four][0][0] + sums[four][0][3]) + (sums[four][1][0] + sums[four][1][3]);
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
