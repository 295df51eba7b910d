// Matmul's products, bit for bit, for up to 128 rows of x, by the MMA of a warpgroup.
//
// It goes through K a box at a time, and chains run one after another. A stage of the ring holds that much of every
// output. With up to 64 rows, each warpgroup takes 64 outputs, and the rows are the MMA's N. A taller task gives each
// warpgroup 64 rows, and has as many outputs for its N as suit the grid.
//
// A task sums Parts of the Splits parts: all, or one. With one its outputs can be that many more, so x is read less often.
#pragma once
#include <mpk/core/inputs.cuh>
#include <mpk/core/transfer.cuh>
#include <mpk/core/warpgroup_mma.cuh>
#include <mpk/ops/matmul.cuh>

namespace mpk {

template <int Rows, int Columns, int K, int Count, int Splits, int Parts, int InputStages, bool MayBeTall = true>
class WideMatmul {
  static constexpr bool kTall = MayBeTall && Rows > 64;
  static constexpr int kWeightLines = round_up(Columns, 8), kOutputs = Count * kWeightLines, kInputLines = round_up(Rows, 16);
  static constexpr int kN = kTall ? round_up(kOutputs, 16) : kInputLines, kOwn = kN / 2;
  static_assert(K % kBoxColumns == 0 && Columns % 4 == 0 && Rows <= 128 && kWarps == 8 && (kTall || kOutputs <= 128));
  static_assert((kTall ? kN : 128) * kLineBytes + 512 <= kStageBytes && kStageBytes % 512 == 0);
  static_assert(!kTall || (InputStages * kInputLines + 128 - kInputLines) * kLineBytes + 512 <= kScratchBytes);

 protected:
  using Input = InputReader<kInputLines, InputStages>;
  MPK_DEVICE static Chains chains_from(int part) { return {part * (kWarps / Splits), Parts * (kWarps / Splits), K}; }

 public:
  using Products = typename Matmul<Columns, K, Count>::template Products<Rows>;

  // As the MMA leaves them.
  struct Sums {
    float of[kOwn];

    MPK_DEVICE void operator+=(const Sums& other) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) of[i] += other.of[i];
    }
  };

  // `once` says that no other task reads these weights.
  template <class Fetcher>
  MPK_DEVICE static void fetch(Fetcher& fetcher, const Boxes (&weights)[Count], bool once, int part = 0) {
    // The same bytes, however full the stages are. Boxes of x count for one stage.
    constexpr int kInFlight = ((kStagesInFlight - (kStagesInFlight > 1)) * 128 + kOutputs / 2) / kOutputs;
    const Chains chains = chains_from(part);
    Chains::Place ahead = chains.start();
    int lead = 0;
#pragma unroll 1
    for (Chains::Place at = ahead; chains.holds(at); at = chains.after(at)) {
      // A hand-off outlasts the ring. While that is full, the next boxes can still come as far as L2.
      if constexpr (kPrefetchedStages > 0)
        for (; once && lead < kPrefetchedStages && chains.holds(ahead) && fetcher.may_prefetch(kOutputs * kLineBytes); ++lead) {
#pragma unroll
          for (const Boxes& weight : weights) ptx::prefetch_box_to_l2(weight.map, weight.column + ahead.column, weight.row);
          ahead = chains.after(ahead);
        }
      fetcher.fetch_boxes(weights, at.column, kWeightLines, once, kInFlight);
      if (lead > 0) --lead;
      else ahead = chains.after(ahead);
    }
  }

  MPK_DEVICE static Sums multiply(RingReader& ring, Boxes x, int part = 0) {
    return sum_parts(ring, x, part, [&](Input& input, int length, Sums& chain) { sum_chain(ring, input, length, chain); });
  }

  // `sum_chain(input, length, sums)` multiplies the next `length` boxes. It takes so many more Registers than usual.
  template <int Registers = 0, class SumChain>
  MPK_DEVICE static Sums sum_parts(RingReader& ring, Boxes x, int part, SumChain sum_chain) {
    const Chains chains = chains_from(part);
    Input input(ring, x, chains);
    if constexpr (Parts == 1) {
      return sum_part(sum_chain, input, chains, 0);
    } else if constexpr (3 * kOwn + Registers <= kMostSums) {
      Sums sum = {};
#pragma unroll 1
      for (int own = 0; own < Parts; ++own) sum += sum_part(sum_chain, input, chains, own);
      return sum;
    } else {
      Sums sum, parts[Parts];  // in local memory, since the loop indexes them
#pragma unroll 1
      for (int own = 0;; ++own) {
        sum = sum_part(sum_chain, input, chains, own);
        if (own > 0) sum += parts[own - 1];
        if (own == Parts - 1) return sum;
        parts[own] = sum;
      }
    }
  }

  // The sums change places in the scratch space. A tall task's go in two passes, each with every other 8 rows.
  MPK_DEVICE static Products products(const Sums& sums, int width) {
    Products products = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sync_compute_warps();
      publish(sums, pass);
      sync_compute_warps();
#pragma unroll
      for (int weight = 0; weight < Count; ++weight) {
        auto& product = products.of[weight];
        product.width = width;
        product.each_quad([&](int r, int q) {
          const float* row = scratch<Exchange>().sums[r / kPasses * 8 + warp()] + weight * kWeightLines;
          if (r % kPasses == pass && product.holds(r, q, width)) product.set_quad(r, q, read_quad(product.quad_in(row, q)));
        });
      }
    }
    return products;
  }

 private:
  static constexpr int kPasses = kTall ? 2 : 1, kMostSums = ptx::kComputeRegisters - 32;
  // The pitch puts a warp's stores on different banks.
  struct alignas(16) Exchange { float sums[kTall ? 64 : kInputLines][kTall ? kN + 8 : 128 + 4]; };

  template <class SumChain>
  MPK_DEVICE static Sums sum_part(SumChain sum_chain, Input& input, const Chains& chains, int part) {
    Sums total = {}, chain = {};
#pragma unroll 1
    for (int own = 0; own < kWarps / Splits; ++own) {
      const int length = chains.length(chains.first + part * (kWarps / Splits) + own);
      if (K < kChunk && length == 0) break;
      sum_chain(input, length, chain);
      total += chain;
    }
    return total;
  }

  // While one warpgroup waits for its MMAs and frees their stages, the tensor cores work for the other.
  MPK_DEVICE static void sum_chain(RingReader& ring, Input& input, int length, Sums& chain) {
    const int half = ptx::warp_max(warp() / 4) * 64 * kLineBytes;  // so ptxas knows that the lanes agree
#pragma unroll 1
    for (int box = 0; box < length; ++box) {
      const Lease weights = ring.lease(), x = input.lease();
      const char* outputs = aligned_for_boxes(weights.bytes());
      if constexpr (!kBulkCopy) ptx::fence_before_warpgroup_mma();
      ptx::sync_warp();
      // Lines that no copy filled give sums that nobody reads. A branch would cost more.
      ptx::start_warpgroup_mma(chain.of, (kTall ? x.bytes() : outputs) + half, kTall ? outputs : x.bytes(), box > 0);
      ptx::finish_warpgroup_mma(chain.of);
      release_after_mma(weights, x);
    }
  }

  MPK_DEVICE static void publish(const Sums& sums, int pass) {
    auto& exchange = scratch<Exchange>().sums;
#pragma unroll
    for (int i = 0; i < kOwn; i += 2) {
      const int n = i / 4 * 8 + lane() % 4 * 2, lower = i / 2 % 2;
      if constexpr (kTall) {
        if (lower == pass) *reinterpret_cast<float2*>(&exchange[warp() * 8 + lane() / 4][n]) = {sums.of[i], sums.of[i + 1]};
      } else {
        const int output = warp() * 16 + lower * 8 + lane() / 4;
        exchange[n][output] = sums.of[i], exchange[n + 1][output] = sums.of[i + 1];
      }
    }
  }
};

}  // namespace mpk
