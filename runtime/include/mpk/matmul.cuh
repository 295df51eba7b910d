// x[Rows, K] times the transposes of Count weights [Columns, K], streamed through the ring.
//
// A page holds 8 weight rows by kChunk terms. Each warp multiplies its own slice of the terms on the
// tensor cores, with x in the rows of A, and the warps' sums meet in shared memory.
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
    x.each_quad([&](int r, int q) {
      if (x.holds(r, q, kPaddedK)) *reinterpret_cast<uint2*>(&shared.x[x.row(r)][x.column(q)]) = x.packed_quad(r, q);
    });
    if constexpr (Tile<Rows, K>::kNarrow) sync_compute_warps();
    else ptx::sync_warp();

    Products<Rows> products = {};
#pragma unroll 1
    for (int group = 0; group < Columns; group += kGroup) {
#pragma unroll 1
      for (int weight = 0; weight < Count; ++weight)
#pragma unroll 1
        for (int first = 0; first < least(width - group, kGroup); first += 8) {
          const float2 sums = multiply_rows(ring, shared);
          if (lane() / 4 < Rows)
            *reinterpret_cast<float2*>(&shared.sums[weight][lane() / 4][warp()][first + lane() % 4 * 2]) = sums;
        }
      sync_compute_warps();
      add_warps(shared, products, group, width);
      if constexpr (Columns > kGroup) sync_compute_warps();
    }
    return products;
  }

 private:
  template <int Rows>
  struct alignas(16) Scratch {
    bf16 x[Rows][(K + 63) / 64 * 64 + 32];
    float sums[Count][Rows][kWarps][kGroup];
  };

  // This warp's share of the products with the next 8 weight rows.
  template <int Rows>
  MPK_DEVICE static float2 multiply_rows(RingReader& ring, const Scratch<Rows>& shared) {
    const int row = lane() / 4, term = warp() * 128 + lane() % 4 * 8;
    float even[4] = {}, odd[4] = {};
#pragma unroll 1
    for (int k = 0; k < K; k += kChunk) {
      const auto inside = [&](int j) { return K % kChunk == 0 || k + term + j * 32 < kPaddedK; };
      uint4 a[4] = {}, b[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (row < Rows && inside(j)) a[j] = *reinterpret_cast<const uint4*>(&shared.x[row][k + term + j * 32]);
      const char* weights = ring.take() + row * kWeightRowBytes + term * 2;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (inside(j)) b[j] = *reinterpret_cast<const uint4*>(weights + j * 64);
      ring.release();
      // A and B permute the terms alike, which a dot product does not notice: no repacking.
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        ptx::mma(even, {a[j].x, 0, a[j].y, 0}, {b[j].x, b[j].y});
        ptx::mma(odd, {a[j].z, 0, a[j].w, 0}, {b[j].z, b[j].w});
      }
    }
    return {even[0] + odd[0], even[1] + odd[1]};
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
