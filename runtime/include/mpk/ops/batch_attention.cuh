// CacheStripe's attention, bit for bit, for a batch: a task takes Count stripes, and a warp one of them.
//
// Alone, a stripe deals its blocks to the warps in turn. Here its warp goes through those shares one after
// another, and folds them in the same order.
#pragma once
#include <mpk/ops/attention.cuh>
#include <mpk/core/transfer.cuh>

namespace mpk {

template <int Count, int KvHeads, int Size, int Stripes, int Window = 0>
class CacheStripes : CacheStripe<KvHeads, Size, Stripes, Window> {
  using Stripe = CacheStripe<KvHeads, Size, Stripes, Window>;
  using Stripe::kBlockBytes;
  using Stripe::kBlocksPerStage;
  static_assert(Count <= kWarps);

 public:
  MPK_DEVICE CacheStripes(const Launch& launch, bf16* cache, int layer, int head, int first_stripe, int position, int slot,
                          int window = Window)
      : Stripe(launch, cache, layer, head, first_stripe, position, slot, window), first_stripe(first_stripe) {
    rounds = 0, used = last_round = 0;
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const int blocks = n < count() ? stripe(n).blocks : 0;
      if (blocks > rounds) rounds = blocks, last_round = 0;
      last_round |= (blocks == rounds) << n;
      used |= (blocks > 0) << n;
    }
  }

  template <class Fetcher>
  MPK_DEVICE void fetch(Fetcher& fetcher) const {
#pragma unroll 1
    for (int share = 0; share < least(kWarps, rounds); ++share)
#pragma unroll 1
      for (int round = share; round < rounds; round += kWarps)
#pragma unroll 1
        for (uint32_t left = stripes_in(round); left; left = without_lowest(left, kBlocksPerStage))
          fetcher.template fetch<kBlocksPerStage>(
              least(kBlocksPerStage, ptx::count_bits(left)), kBlockBytes, kBlockBytes, kStagesInFlight, [&](int piece) {
                const int own = stripe(ptx::lowest_bit(without_lowest(left, piece))).first_block;
                return this->block(this->pages[round * Stripes + own]);
              });
  }

  template <int Heads, class Score>
  MPK_DEVICE Pair<Tile<Heads, Count * Size>, Tile<Heads, Count>> attend(RingReader& ring, const Tile<Heads, Size>& queries,
                                                                        const Tile<1, Size>& key, const Tile<1, Size>& value,
                                                                        Score score) const {
    auto& shared = Stripe::to_scratch(queries, key, value);
    constexpr int kHeadTiles = (Heads + 7) / 8;
    const CacheStripes own = stripe(warp());
#pragma unroll 1
    for (int share = 0; share < least(kWarps, rounds); ++share) {
      typename Stripe::Softmax running[kHeadTiles];
#pragma unroll 1
      for (int round = share; round < rounds; round += kWarps) {
        const uint32_t present = stripes_in(round);
        const int place = present >> warp() & 1 ? ptx::count_bits(present & ((1u << warp()) - 1)) : -1;
#pragma unroll 1
        for (int first = 0; first < ptx::count_bits(present); first += kBlocksPerStage) {
          char* stage = ring.take();
          ptx::sync_warp();
          if (place >= first && place < first + kBlocksPerStage)
            own.add_block(running, shared, stage + (place - first) * kBlockBytes, round, score);
          ring.release();
        }
      }
      if (stripes_in(share) >> warp() & 1) {
#pragma unroll
        for (int head_tile = 0; head_tile < kHeadTiles; ++head_tile)
          running[head_tile].publish(shared.parts, head_tile * 8, share > 0);
      }
    }
    sync_compute_warps();
    return side_by_side(shared.parts);
  }

 private:
  MPK_DEVICE int count() const { return Stripes % Count ? least(Count, Stripes - first_stripe) : Count; }

  MPK_DEVICE CacheStripes stripe(int n) const {
    CacheStripes moved = *this;
    moved.move_to(first_stripe + n);
    return moved;
  }

  // A bit for each stripe that has a block number `round`. Their lengths differ by one block at most.
  MPK_DEVICE uint32_t stripes_in(int round) const { return round == rounds - 1 ? last_round : used; }

  MPK_DEVICE static uint32_t without_lowest(uint32_t bits, int count) {
#pragma unroll
    for (int n = 0; n < count; ++n) bits &= bits - 1;
    return bits;
  }

  template <int Heads>
  MPK_DEVICE Pair<Tile<Heads, Count * Size>, Tile<Heads, Count>> side_by_side(SoftmaxParts<kWarps, Heads, Size>& parts) const {
    Pair<Tile<Heads, Count * Size>, Tile<Heads, Count>> result = {};
    auto& averages = result.first;
    auto& log_weights = result.second;
    averages.width = count() * Size, log_weights.width = count();
    averages.each_quad([&](int r, int q) {
      const int head = averages.row(r), n = averages.column(q) / Size;
      if (averages.holds(r, q, averages.width) && used >> n & 1)
        averages.set_quad(r, q, normalised(parts.quad(n, head, averages.column(q) % Size), parts.peak_and_total[n][head].y));
    });
    log_weights.each([&](int r, int q, int e) {
      const int n = log_weights.column(q) + e;
      if (log_weights.holds(r, q, count()))
        log_weights.values[r][q][e] = used >> n & 1 ? log_weight(parts.peak_and_total[n][log_weights.row(r)]) : -INFINITY;
    });
    return result;
  }

  int first_stripe, rounds;
  uint32_t used, last_round;
};

// merge_stripes for several heads, whose stripes lie side by side in memory.
template <int Heads, int Size, int Stripes>
MPK_DEVICE Tile<Heads, Size> merge_heads(Strided<const bf16> averages, Strided<const float> log_weights) {
  Tile<Heads, Size> result = {};
  result.width = Size;
  result.each_quad([&](int r, int q) {
    if (!result.holds(r, q, Size)) return;
    const bf16* first = result.quad_in(averages(result.row(r)), q);
    result.set_quad(r, q, merge_quad<Stripes>([&](int stripe) { return widen(read_quad(first + stripe * Size)); },
                                              [&](int stripe) { return log_weights(result.row(r))[stripe]; }));
  });
  return result;
}

}  // namespace mpk
