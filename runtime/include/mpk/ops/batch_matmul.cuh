// Matmul's products, bit for bit, for an x too large for registers: it is read in place, a chunk at a time.
//
// Each warp holds its slice of a chunk of x as A operands, and multiplies it with Group stages of weight rows
// before it reads the next. Its running sums are in shared memory.
#pragma once
#include <mpk/ops/matmul.cuh>
#include <mpk/core/transfer.cuh>

namespace mpk {

// This thread's words of the plane from `k` on, in its row among the 8 from `first_row`. None lies past `end`.
MPK_DEVICE uint4 read_plane(Strided<const bf16> x, int first_row, int k, int end) {
  const uint32_t* words = reinterpret_cast<const uint32_t*>(x(first_row + lane() / 4) + k) + lane() % 4;
  const auto word = [&](int j) { return k + 8 * j < end ? words[4 * j] : 0; };
  return {word(0), word(1), word(2), word(3)};
}

template <int Rows, int Group, int Columns, int K, int Count, class Encoding = Plain, int Splits = 1>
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
        const int at = chunk * Format::kChunkBytes, inside = Format::kHeadersBytes ? at % Format::kPieceBytes : 0;
        const int piece_bytes = least(Format::kPieceBytes, Format::kRowBytes - (at - inside));
#pragma unroll
        for (int weight = 0; weight < Count; ++weight) {
          const int start = 8 * (group - weight * kNTilesPerWeight);
#pragma unroll 1
          for (int first = start < 0 ? 0 : start; first < least(width, start + 8 * Group); first += 8)
            fetcher.template fetch<8>(
                least(8, width - first), least(Format::kChunkBytes, Format::kRowBytes - at), Format::kPitch, kInFlight,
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
          const char* stage = ring.take();
          if constexpr (Encoding::kByMatrices) ptx::sync_warp();
          const bool has_slice = Format::kSlices % kWarps == 0 || chunk * kWarps + warp() < Format::kSlices;
          Slice<Encoding::kPlanes> slice = {};
          if (has_slice) slice = Format::read_slice(stage, warp(), chunk * kWarps + warp(), left);
          ring.release_after(slice.digest());
          Sums& sums = shared.n_tiles[n_tile - group];
          if (has_slice) fragment.multiply(encoding.decode(slice), sums, chunk == 0);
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
    return add_chains<Splits>([&](int s) { return *reinterpret_cast<const float4*>(&sums.of_warp[s][row][column % 8]); });
  }

  struct alignas(16) Sums {
    float of_warp[kWarps][Rows][8];
    float padding[8];  // neighbouring n-tiles fall on different banks
  };
  struct Scratch { Sums n_tiles[Group]; };

 private:
  // An n-tile is 8 outputs, the N of one MMA. They are numbered through all of the weights.
  static constexpr int kNTilesPerWeight = (Columns + 7) / 8, kNTiles = Count * kNTilesPerWeight;
  static constexpr bool kOrdered = Encoding::kByMatrices || Encoding::kHeaderBytes;
  static constexpr int kChains = kOrdered ? 1 : 4;  // short ones hide the MMA's latency
  static constexpr int kSixteens = (Rows + 15) / 16;

  // Where there is room, each warp's next slice of x travels to shared memory while it multiplies.
  struct StagedScratch : Scratch { uint4 x[kWarps][Rows][kSlice / 8]; };
  MPK_DEVICE static constexpr bool is_staged(const Strided<const bf16>*) { return sizeof(StagedScratch) <= kScratchBytes; }
  MPK_DEVICE static constexpr bool is_staged(const void*) { return false; }

  // Swizzled, so that eight rows' pieces fall on different banks.
  MPK_DEVICE static uint4* staged(int row, int eight) {
    return &reinterpret_cast<StagedScratch&>(scratch<Scratch>()).x[warp()][0][0] + row * 16 + (eight ^ row % 8);
  }

  MPK_DEVICE static void request(Strided<const bf16> x, int chunk) {
    const int row = lane() / 16, k = chunk * kChunk + warp() * kSlice + lane() % 16 * 8;
    if (K % kChunk && k >= K) return;
#pragma unroll
    for (int pair = 0; pair < Rows; pair += 2)
      if (Rows % 2 == 0 || pair + row < Rows)
        ptx::copy_async_through_l1(staged(pair % 8 + row, lane() % 16) + pair / 8 * 128, x(row) + k + pair * x.pitch);
  }

  struct Fragment {
    uint4 of[kSixteens][8];

    template <class Input>
    MPK_DEVICE Fragment(const Input& x, int chunk) {
#pragma unroll
      for (int m = 0; m < kSixteens; ++m)
#pragma unroll
        for (int plane = 0; plane < 4; ++plane) {
          const int k = chunk * kChunk + warp() * kSlice + plane * 32;
          const uint4 upper = plane_of_x(x, m * 16, k, plane), lower = plane_of_x(x, m * 16 + 8, k, plane);
          of[m][2 * plane] = {upper.x, lower.x, upper.y, lower.y};
          of[m][2 * plane + 1] = {upper.z, lower.z, upper.w, lower.w};
        }
    }

    // Goes on with this warp's chains.
    MPK_DEVICE void multiply(const Slice<4>& weights, Sums& sums, bool first_chunk) const {
      const auto total = [&](int first_row) -> float2& {
        return *reinterpret_cast<float2*>(&sums.of_warp[warp()][first_row + lane() / 4][lane() % 4 * 2]);
      };
      const auto so_far = [&](int first_row) { return !first_chunk && has_row(first_row) ? total(first_row) : float2{}; };
      float chains[kSixteens][kChains][4] = {};
#pragma unroll
      for (int m = 0; m < kSixteens; ++m) {
        const float2 upper = so_far(m * 16), lower = so_far(m * 16 + 8);
        chains[m][0][0] = upper.x, chains[m][0][1] = upper.y, chains[m][0][2] = lower.x, chains[m][0][3] = lower.y;
      }
#pragma unroll
      for (int n = 0; n < 8; ++n)
#pragma unroll
        for (int m = 0; m < kSixteens; ++m) {
          const uint4 words = weights.planes[n / 2];
          ptx::mma(chains[m][n % kChains], of[m][n], n % 2 ? uint2{words.z, words.w} : uint2{words.x, words.y});
        }
#pragma unroll
      for (int half = 0; half < 2 * kSixteens; ++half) {
        const auto sum = [&](int i) {
          const auto& own = chains[half / 2];
          if constexpr (kChains == 1) return own[0][i];
          else return (own[0][i] + own[1][i]) + (own[2][i] + own[3][i]);
        };
        if (has_row(half * 8)) total(half * 8) = {sum(half % 2 * 2), sum(half % 2 * 2 + 1)};
      }
    }
  };

  // Whether this thread's row among the 8 from `first` exists.
  MPK_DEVICE static bool has_row(int first) { return first + 8 <= Rows || (first < Rows && first + lane() / 4 < Rows); }

  // Zeros stand for what lies past the ends: a row's padding may hold anything.
  template <class Input>
  MPK_DEVICE static uint4 plane_of_x(const Input& x, int first_row, int k, int plane) {
    if (first_row >= Rows || (K % kChunk && k >= K)) return {};
    uint4 words = {};
    if constexpr (is_staged(static_cast<Input*>(nullptr)))
      words = ptx::load_matrices(staged(least(first_row + lane() % 8, Rows - 1), plane * 4 + lane() / 8));
    else if (has_row(first_row))
      words = read_plane(x, first_row, k, K % 32 ? K : k + 32);
    if constexpr (K % 32 == 0) return words;
    const auto keep = [&](int j) {
      const int at = k + (kOrdered ? 8 * j + lane() % 4 * 2 : lane() % 4 * 8 + 2 * j);
      return (at < K ? 0xffffu : 0) | (at + 1 < K ? 0xffff0000u : 0);
    };
    return {words.x & keep(0), words.y & keep(1), words.z & keep(2), words.w & keep(3)};
  }
};

}  // namespace mpk
