// Matmul's products, bit for bit, for an x too large for registers: it is read in place, a chunk at a time.
//
// Each warp holds its slice of a chunk of x as A operands, and multiplies it with Group stages of weight rows
// before it reads the next. Its running sums are in shared memory.
#pragma once
#include <mpk/ops/matmul.cuh>
#include <mpk/core/transfer.cuh>

namespace mpk {

// Eight elements of this thread's row among the 8 from `first_row`.
MPK_DEVICE uint4 read_eight(Strided<const bf16> x, int first_row, int k) {
  return *reinterpret_cast<const uint4*>(x(first_row + lane() / 4) + k);
}

template <int Rows, int Group, int Columns, int K, int Count, class Encoding = Plain>
class BatchMatmul {
  using Format = Matmul<Columns, K, Count, Encoding>;

 public:
  using Products = typename Format::template Products<Rows>;
  static_assert(Tile<Rows, Columns>::kNarrow);

  template <class Fetcher>
  MPK_DEVICE static void fetch(Fetcher& fetcher, const typename Format::Weight (&weights)[Count], int pitch_bytes, int width) {
    constexpr int kInFlight = (kStagesInFlight * Format::kChunks * 2 * kChunk + Format::kRowBytes / 2) / Format::kRowBytes;
#pragma unroll 1
    for (int group = 0; group < kNTiles; group += Group)
#pragma unroll 1
      for (int chunk = 0; chunk < Format::kChunks; ++chunk) {
        const int at = chunk * Format::kChunkBytes, inside = at % Format::kPieceBytes;
        const int piece_bytes = least(Format::kPieceBytes, Format::kRowBytes - (at - inside));
#pragma unroll
        for (int weight = 0; weight < Count; ++weight) {
          const int start = 8 * (group - weight * kNTilesPerWeight);
#pragma unroll 1
          for (int first = start < 0 ? 0 : start; first < least(width, start + 8 * Group); first += 8)
            fetcher.template fetch<8>(
                least(8, width - first), least(Format::kChunkBytes, Format::kRowBytes - at), kWeightRowBytes, kInFlight,
                [&](int n) { return weights[weight].piece(first, n, pitch_bytes, at - inside, piece_bytes) + inside; });
        }
      }
  }

  MPK_DEVICE static Products run(RingReader& ring, Strided<const bf16> x, int width, Encoding encoding = {}) {
    Products products = {};
    multiply(ring, x, width, encoding, [&](int group) {
#pragma unroll
      for (int weight = 0; weight < Count; ++weight) {
        auto& product = products.of[weight];
        product.width = width;
        product.each_quad([&](int r, int q) {
          if (product.holds(r, q, width) && is_summed(group, weight, product.column(q)))
            product.set_quad(r, q, sum_at(group, weight, product.row(r), product.column(q)));
        });
      }
    });
    return products;
  }

  // Calls `collect(group)` whenever a group of outputs can be read with sum_at.
  template <class Input, class Collect>
  MPK_DEVICE static void multiply(RingReader& ring, const Input& x, int width, Encoding encoding, Collect collect) {
    constexpr bool kStaged = is_staged(static_cast<Input*>(nullptr));
    auto& shared = scratch<Scratch>();
    if constexpr (kStaged) request(x, 0);
#pragma unroll 1
    for (int group = 0; group < kNTiles; group += Group) {
#pragma unroll 1
      for (int chunk = 0; chunk < Format::kChunks; ++chunk) {
        if constexpr (kStaged) ptx::await_own_copies(), ptx::sync_warp();
        const Fragment fragment(x, chunk);
        if constexpr (kStaged) {
          ptx::sync_warp();
          if (chunk + 1 < Format::kChunks || group + Group < kNTiles)
            request(x, chunk + 1 < Format::kChunks ? chunk + 1 : 0);
        }
#pragma unroll 1
        for (int n_tile = group; n_tile < least(group + Group, kNTiles); ++n_tile) {
          const int left = width - n_tile % kNTilesPerWeight * 8;
          if (left <= 0) continue;
          const auto slice = Format::read_slice(ring.take() + lane() / 4 * kWeightRowBytes, chunk, left);
          ring.release_after(slice.digest());
          Sums& sums = shared.n_tiles[n_tile - group];
          if (Format::has_slice(chunk)) fragment.multiply(encoding.decode(slice), sums, chunk == 0);
          else if (chunk == 0) fragment.multiply({}, sums, true);
        }
      }
      sync_compute_warps();
      collect(group);
      if constexpr (kNTiles > Group) sync_compute_warps();
    }
  }

  MPK_DEVICE static bool is_summed(int group, int weight, int column) {
    return unsigned(weight * kNTilesPerWeight + column / 8 - group) < Group;
  }

  MPK_DEVICE static float4 sum_at(int group, int weight, int row, int column) {
    const Sums& sums = scratch<Scratch>().n_tiles[weight * kNTilesPerWeight + column / 8 - group];
    float4 sum = {};
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const float4 part = *reinterpret_cast<const float4*>(&sums.of_warp[w][row][column % 8]);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
  }

  struct alignas(16) Sums {
    float of_warp[kWarps][Rows][8];
    float padding[8];  // neighbouring n-tiles fall on different banks
  };
  struct Scratch { Sums n_tiles[Group]; };

 private:
  // An n-tile is 8 outputs, the N of one MMA. They are numbered through all of the weights.
  static constexpr int kNTilesPerWeight = (Columns + 7) / 8, kNTiles = Count * kNTilesPerWeight;
  static constexpr int kSixteens = (Rows + 15) / 16;

  // Where there is room, each warp's next slice of x travels to shared memory while it multiplies.
  struct StagedScratch : Scratch { uint4 x[kWarps][Rows][kSlice / 8]; };
  MPK_DEVICE static constexpr bool is_staged(const Strided<const bf16>*) { return sizeof(StagedScratch) <= kScratchBytes; }
  MPK_DEVICE static constexpr bool is_staged(const void*) { return false; }

  // Odd rows swap their planes in pairs, so that two rows' planes fall on different banks.
  MPK_DEVICE static uint4* staged(int row, int eight) {
    return &reinterpret_cast<StagedScratch&>(scratch<Scratch>()).x[warp()][0][0] + row * 16 + (eight ^ row % 2 * 4);
  }

  MPK_DEVICE static void request(Strided<const bf16> x, int chunk) {
    const int row = lane() / 16, k = chunk * kChunk + warp() * kSlice + lane() % 16 * 8;
    if (K % kChunk && k >= K) return;
#pragma unroll
    for (int pair = 0; pair < Rows; pair += 2)
      if (Rows % 2 == 0 || pair + row < Rows)
        ptx::copy_async_through_l1(staged(row, lane() % 16) + pair * 16, x(row) + k + pair * x.pitch);
  }

  struct Fragment {
    uint4 even[kSixteens][4], odd[kSixteens][4];

    template <class Input>
    MPK_DEVICE Fragment(const Input& x, int chunk) {
#pragma unroll
      for (int m = 0; m < kSixteens; ++m)
#pragma unroll
        for (int plane = 0; plane < 4; ++plane) {
          const int k = chunk * kChunk + warp() * kSlice + plane * 32 + lane() % 4 * 8;
          const uint4 upper = eight_of_x(x, m * 16, k, plane), lower = eight_of_x(x, m * 16 + 8, k, plane);
          even[m][plane] = {upper.x, lower.x, upper.z, lower.z};
          odd[m][plane] = {upper.y, lower.y, upper.w, lower.w};
        }
    }

    MPK_DEVICE void multiply(const Slice<4>& weights, Sums& sums, bool first_chunk) const {
#pragma unroll
      for (int m = 0; m < kSixteens; ++m) {
        float of_even[2][4] = {}, of_odd[2][4] = {};
#pragma unroll
        for (int plane = 0; plane < 4; ++plane) {
          const uint4 words = weights.planes[plane];
          ptx::mma(of_even[plane % 2], even[m][plane], {words.x, words.z});
          ptx::mma(of_odd[plane % 2], odd[m][plane], {words.y, words.w});
        }
        const auto sum = [&](int i) { return (of_even[0][i] + of_odd[0][i]) + (of_even[1][i] + of_odd[1][i]); };
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (!has_row(m * 16 + half * 8)) continue;
          float2& total = *reinterpret_cast<float2*>(&sums.of_warp[warp()][m * 16 + half * 8 + lane() / 4][lane() % 4 * 2]);
          const float2 before = first_chunk ? float2{} : total;
          total = {before.x + sum(2 * half), before.y + sum(2 * half + 1)};
        }
      }
    }
  };

  // Whether this thread's row among the 8 from `first` exists.
  MPK_DEVICE static bool has_row(int first) { return first + 8 <= Rows || (first < Rows && first + lane() / 4 < Rows); }

  // Zeros stand for what lies past the ends: a row's padding may hold anything.
  template <class Input>
  MPK_DEVICE static uint4 eight_of_x(const Input& x, int first_row, int k, int plane) {
    if (!has_row(first_row) || (K % kChunk && k >= K)) return {};
    uint4 words;
    if constexpr (is_staged(static_cast<Input*>(nullptr)))
      words = staged(lane() / 4, plane % 2 * 4 + lane() % 4)[first_row * 16 + plane / 2 * 8];
    else
      words = read_eight(x, first_row, k);
    if constexpr (K % 8 == 0) return words;
    const auto keep = [&](int at) { return (k + at < K ? 0xffffu : 0) | (k + at + 1 < K ? 0xffff0000u : 0); };
    return {words.x & keep(0), words.y & keep(2), words.z & keep(4), words.w & keep(6)};
  }
};

}  // namespace mpk
