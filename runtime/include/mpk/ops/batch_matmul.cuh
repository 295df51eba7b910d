// Matmul's products, bit for bit, for an x too large for registers: it is read in place, a piece at a time.
//
// Each warp holds its slices of a piece of x as B operands, and multiplies them with that piece of Group outputs
// before it goes on to the next. Its running sums are in shared memory. A group is part of one weight, or all of all.
#pragma once
#include <mpk/core/transfer.cuh>
#include <mpk/ops/matmul.cuh>

namespace mpk {

template <int Rows, int Group, int Columns, int K, int Count, class Encoding = Plain, int Splits = 1, class Element = bf16>
class BatchMatmul {
  static constexpr int kEights = ceil_div(Rows, 8);
  using Weights = Stream<K, Encoding, Encoding::kHeaderBytes && kEights <= 2 ? 2 * kWarps : kWarps>;
  static constexpr int kPieces = Weights::kPieces, kOwn = Weights::kOwn;
  static constexpr int kTogether = Group == Count * round_up(Columns, 8) ? Count : 1, kWidth = Group / kTogether;
  static constexpr bool kAhead = kEights * kOwn <= 2;  // the registers have room for the next piece of x
  // Many rows of x leave no room for a pair of a plain weight. Then x is the A operand, and halves come one by one.
  static constexpr bool kByHalves = kEights > (kBulkCopy ? 2 : 1) && Encoding::kHeaderBytes == 0;
  // Unrolled, a weight's products take no registers until they are there.
  static constexpr bool kUnrolled = kEights > 2 && Columns <= kWidth;
  static_assert(Tile<Rows, Columns>::kNarrow && kWidth % 8 == 0);

 public:
  using Products = typename Matmul<Columns, K, Count>::template Products<Rows>;

  template <class Fetcher>
  MPK_DEVICE static void fetch(Fetcher& fetcher, const Weight (&weights)[Count], int pitch_bytes, int width) {
#pragma unroll
    for (int leader = 0; leader < Count; leader += kTogether)
#pragma unroll 1
      for (int group = 0; group < width; group += kWidth)
#pragma unroll 1
        for (int piece = 0; piece < kPieces; ++piece)
#pragma unroll
          for (int n = leader; n < leader + kTogether; ++n) {
            const int end = least(width, group + kWidth);
#pragma unroll 1
            for (int first = group - Weights::skipped(weights[n].row); first < end; first += 16)
              Weights::fetch(fetcher, weights[n], pitch_bytes, first, end - first, piece, false);
          }
  }

  MPK_DEVICE static Products run(RingReader& ring, Strided<const Element> x, int width, Decoding<Encoding, Count> decoding = {}) {
    const Weights weights;
    Products products = {};
    Piece next;
    if constexpr (kAhead) next = request(x, weights, 0);
#pragma unroll(kUnrolled ? Count : 1)
    for (int leader = 0; leader < Count; leader += kTogether)
#pragma unroll 1
      for (int group = 0; group < width && (!kUnrolled || group == 0); group += kWidth) {
        const bool last = leader + kTogether == Count && (Columns <= kWidth || group + kWidth >= width);
#pragma unroll 1
        for (int piece = 0; piece < kPieces; ++piece) {
          const Piece own = as_operands(kAhead ? next : request(x, weights, piece), weights, piece);
          if (kAhead && !(last && piece + 1 == kPieces)) next = request(x, weights, piece + 1 < kPieces ? piece + 1 : 0);
#pragma unroll 1
          for (int n = 0; n < kTogether; ++n) {
            const int count = least(width - group, kWidth);
            if constexpr (kByHalves) multiply_halves(ring, weights, own, piece, n, count);
            else multiply(ring, weights, decoding.encoding, own, piece, n, -Weights::skipped(decoding.row(leader + n)), count);
          }
        }
        sync_compute_warps();
        add_warps(products, leader, group, width);
        if (!last) sync_compute_warps();
      }
#pragma unroll
    for (auto& product : products.of) product.width = width;
    return products;
  }

 private:
  // The sums of 8 outputs. For pairs, even rows come first. That and the padding put a warp's accesses on different banks.
  struct Sums {
    float of[kWarps][Rows][8], padding[8];

    MPK_DEVICE static int place(int row) { return kByHalves ? row : row % 2 * ceil_div(Rows, 2) + row / 2; }
  };

  static constexpr int kSumsPitch = sizeof(Sums) / sizeof(float);

  struct alignas(16) Scratch {
    uint4 passing[kWarps][8][8];
    Sums eights[Group / 8];
  };

  struct Piece { Slice<4> of[kOwn][kEights]; };

  // In whole cache lines: a warp's load takes half a slice of 4 rows.
  MPK_DEVICE static Piece request(Strided<const Element> x, const Weights& weights, int piece) {
    Piece words = {};
    const int row = lane() / 8, first = lane() % 8 * 8;
#pragma unroll
    for (int n = 0; n < kOwn; ++n)
#pragma unroll
      for (int i = 0; i < 4 * kEights; ++i) {
        const int down = i / 4 * 8 + i % 2 * 4, along = i / 2 % 2 * 64, k = weights.index_of(piece, n) * kSlice + first;
        const bool has_row = down + 4 <= Rows || (down < Rows && down + row < Rows);
        if (has_row && (K % (Weights::kPieceSlices * kSlice) == 0 || k + along < K))
          words.of[n][i / 4].planes[i % 4] = *reinterpret_cast<const uint4*>(x(row) + k + (down * x.pitch + along));
      }
    return words;
  }

  // The words change lanes in shared memory, where a swizzle keeps them on different banks.
  MPK_DEVICE static Piece as_operands(Piece words, const Weights& weights, int piece) {
    auto& passing = scratch<Scratch>().passing[warp()];
    const int major = lane() / 8, minor = lane() % 8;
#pragma unroll
    for (int n = 0; n < kOwn; ++n)
#pragma unroll
      for (int half = 0; half < 2 * kEights; ++half) {
        uint4* planes = words.of[n][half / 2].planes + half % 2 * 2;
        // A row's padding may hold anything.
        const int left = K - (weights.index_of(piece, n) * kSlice + half % 2 * 64 + minor * 8);
        const auto keep = [&](uint32_t word, int at) { return K % 8 == 0 || at + 1 < left ? word : at < left ? word & 0xffff : 0; };
#pragma unroll
        for (int i = 0; i < 2; ++i) passing[4 * i + major][minor ^ (4 * i + major)] = each_word(keep, planes[i], uint4{0, 2, 4, 6});
        ptx::sync_warp();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          // An A operand takes words of two eights in turn, but ldmatrix would fill neighbouring registers.
          const auto word = [&](int matrix) { return (&passing[lane() / 4][(lane() / 4) ^ (4 * i + matrix)].x)[lane() % 4]; };
          if constexpr (kByHalves) planes[i] = each_word(word, uint4{0, 1, 2, 3});
          else planes[i] = ptx::load_matrices(&passing[minor][minor ^ (4 * i + major)]);
        }
        ptx::sync_warp();
      }
    return words;
  }

  // Goes on with this warp's chains, for the outputs from `first` to `count` of the group's n-th weight.
  MPK_DEVICE static void multiply(RingReader& ring, const Weights& weights, Encoding encoding, const Piece& x, int piece, int n,
                                  int first, int count) {
    const int row = lane() % 4 * 2, column = n * kWidth + first + lane() / 4;
    float* own = scratch<Scratch>().eights[0].of[warp()][lane() % 4] + (column >> 3) * kSumsPitch + (column & 7);
    const int skipped = -first;
#pragma unroll 1
    for (; first < count; first += 16, own += 2 * kSumsPitch) {
      float sums[kEights][4] = {};
      const auto each_sum = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < 4 * kEights; ++i) {
          const int down = i / 4 * 8 + i % 2, lower = i / 2 % 2;
          const bool inside = skipped ? uint32_t(first + 8 * lower + lane() / 4) < kWidth : kWidth % 16 == 0 || first + 8 * lower < kWidth;
          if (inside && (Rows % 8 == 0 || row + down < Rows)) visit(sums[i / 4][i % 4], own[lower * kSumsPitch + 8 * Sums::place(down)]);
        }
      };
      const auto [upper, lower] = weights.take(ring, piece, first + 8 < count);
      if (piece > 0) each_sum([](float& sum, float kept) { sum = kept; });
#pragma unroll
      for (int slice = 0; slice < kOwn; ++slice) {
        if (!weights.has(piece, slice)) continue;
        add_slice(encoding, upper.of[slice], lower.of[slice], sums, [&](auto& into, const Operands<8>& a) {
#pragma unroll
          for (int step = 0; step < 8; ++step)
#pragma unroll
            for (int eight = 0; eight < kEights; ++eight) Factors<Element>::mma(into[eight], a.of[step], operand_of(x.of[slice][eight], step));
        });
      }
      each_sum([](float sum, float& kept) { kept = sum; });
    }
  }

  // The same for 8 outputs at a time.
  MPK_DEVICE static void multiply_halves(RingReader& ring, const Weights& weights, const Piece& x, int piece, int n, int count) {
    const int row = lane() / 4;
    float* own = &scratch<Scratch>().eights[n * kWidth / 8].of[warp()][row][lane() % 4 * 2];
#pragma unroll 1
    for (int first = 0; first < count; first += 8, own += kSumsPitch) {
      float sums[ceil_div(kEights, 2)][4] = {};
      const auto each_eight = [&](auto visit) {
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight)
          if (8 * eight + 8 <= Rows || 8 * eight + row < Rows) visit(sums[eight / 2] + eight % 2 * 2, *reinterpret_cast<float2*>(own + 64 * eight));
      };
      const auto half = weights.take_half(ring, piece);
      if (piece > 0) each_eight([](float* sum, float2 kept) { sum[0] = kept.x, sum[1] = kept.y; });
      if (weights.has(piece, 0)) {
        Slice<4> b;
#pragma unroll
        for (int plane = 0; plane < 4; ++plane) b.planes[plane] = Plain().plane(half.of[0], plane);
#pragma unroll
        for (int step = 0; step < 8; ++step)
#pragma unroll
          for (int eight = 0; eight < kEights; eight += 2) {
            const uint2 upper = operand_of(x.of[0][eight], step), lower = operand_of(x.of[0][least(eight + 1, kEights - 1)], step);
            Factors<Element>::mma(sums[eight / 2], {upper.x, lower.x, upper.y, lower.y}, operand_of(b, step));
          }
      }
      each_eight([](float* sum, float2& kept) { kept = {sum[0], sum[1]}; });
    }
  }

  MPK_DEVICE static void add_warps(Products& products, int leader, int group, int width) {
#pragma unroll
    for (int weight = 0; weight < Count; ++weight) {
      auto& product = products.of[weight];
      product.each_quad([&](int r, int q) {
        const int column = product.column(q) - group;
        if (weight / kTogether * kTogether != leader || !product.holds(r, q, width) || uint32_t(column) >= kWidth) return;
        const Sums& sums = scratch<Scratch>().eights[(weight % kTogether * kWidth + column) / 8];
        product.set_quad(r, q, add_chains<Splits>([&](int s) { return read_quad(&sums.of[s][Sums::place(product.row(r))][column % 8]); }));
      });
    }
  }
};

}  // namespace mpk
