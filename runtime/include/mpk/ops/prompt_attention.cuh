// RowAttention's result, bit for bit, for several rows of one slot, which share each block as it passes. A line is one
// query head of one row. Lines are the MMAs' rows, 64 for each warpgroup, which goes through all stripes in order.
// While one warpgroup weighs its scores, the tensor cores work for the other.
#pragma once
#include <mpk/ops/cache.cuh>
#include <mpk/ops/softmax.cuh>

namespace mpk {

template <int Heads, int KvHeads, int Size, int Stripes, int Window>
class PromptAttention {
  using Cached = Context<KvHeads, Size, Stripes, Window>;
  using Span = typename Cached::Span;
  static constexpr int kSpanBlocks = Cached::kSpanBlocks, kTiles = Size / 16;
  // The sums of a large head would not fit the registers, so the warpgroups take half of its columns each.
  static constexpr bool kHalved = Size > 128;
  static constexpr int kOwnTiles = kHalved ? ceil_div(kTiles, 2) : kTiles, kHeldTiles = least(kTiles, 8);
  static constexpr int kScores = 8 * kSpanBlocks, kSums = 8 * kOwnTiles;

 public:
  static constexpr int kMostRows = (kHalved ? 64 : 128) / Heads;

  // `queries` and `results` begin at the first row's first head.
  template <class Score>
  MPK_DEVICE static void run(RingReader& ring, const Cached& cached, Strided<const bf16> queries, Strided<bf16> results, Score score) {
    const int lines = (cached.newest - cached.oldest + 1) * Heads;
    if (!kHalved && warpgroup() * 64 >= lines) {
#pragma unroll 1
      for (int stripe = 0; stripe < Stripes; ++stripe)
        cached.template each_span<1, true>(stripe, [&](int, Span span) { span.skip(ring); });
      return;
    }
    Lines own(queries, cached.oldest, lines);
    Merge merges[2];
    float merged[kSums] = {};
#pragma unroll 1
    for (int stripe = 0; stripe < Stripes && stripe * kBlockPositions <= cached.newest; ++stripe) {
      Softmax running;
      cached.template each_span<1, true>(stripe, [&](int, Span span) { running.add(ring, cached, span, own, score); });
      running.merge_into(merges, merged);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (line(h) >= lines) continue;
      uint32_t* pairs = reinterpret_cast<uint32_t*>(results(line(h) / Heads) + line(h) % Heads * Size) + lane() % 4;
#pragma unroll
      for (int i = 2 * h; i < kSums; i += 4)
        if (!kHalved || first_tile() + i / 8 < kTiles)
          pairs[first_tile() * 8 + i / 4 * 4] = ptx::pack_bf16(merges[h].finish(merged[i]), merges[h].finish(merged[i + 1]));
    }
  }

 private:
  MPK_DEVICE static int warpgroup() { return ptx::warp_max(warp() / 4); }  // so ptxas knows that the lanes agree
  MPK_DEVICE static int first_tile() { return kHalved ? warp() / 4 * kOwnTiles : 0; }

  // A thread has a part in two lines. Of the scores or sums that it holds, number i belongs to line(i / 2 % 2).
  MPK_DEVICE static int line(int h) { return (kHalved ? warp() % 4 : warp()) * 16 + h * 8 + lane() / 4; }

  struct Lines {
    const uint32_t* pairs[2];
    int position[2];
    uint4 tiles[kTiles];

    MPK_DEVICE Lines(Strided<const bf16> queries, int oldest, int lines) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int own = least(line(h), lines - 1);
        pairs[h] = reinterpret_cast<const uint32_t*>(queries(own / Heads) + own % Heads * Size) + lane() % 4;
        position[h] = oldest + own / Heads;
      }
      load<0, kHeldTiles>();
    }

    template <int From, int To>
    MPK_DEVICE void load() {
#pragma unroll
      for (int s = From; s < To; ++s) tiles[s] = {pairs[0][8 * s], pairs[1][8 * s], pairs[0][8 * s + 4], pairs[1][8 * s + 4]};
    }
  };

  struct Softmax {
    float weighted[kSums] = {}, total[4] = {}, peak[2] = {kNoPeak, kNoPeak};

    // Blocks that the span lacks get weights of 0, since a branch would keep the MMAs from following one another.
    template <class Score>
    MPK_DEVICE void add(RingReader& ring, const Cached& cached, Span span, Lines& own, Score score) {
      const int last = ptx::warp_max(span.count - 1);
      float scores[kScores];
      own.template load<kHeldTiles, kTiles>();
      const Lease keys = lease(ring);
      const auto tile_at = [](int tile) { return Cached::offset(0, 2 * tile); };
      ptx::start_warpgroup_mma<128, 16 * Size, false>(scores, own.tiles, keys.bytes(), tile_at, false);
      ptx::finish_warpgroup_mma(scores);
      release_after_mma(keys);

#pragma unroll
      for (float& each : scores) each = score(each);
      // Most spans of a long context are whole and seen by all lines.
      if (span.count < kSpanBlocks || !cached.sees(cached.oldest - span.position(last) - kBlockPositions + 1) ||
          !cached.sees(cached.newest - span.position(0)))
        mask(scores, cached, span, own);
      rise(scores);
      uint4 weights[kSpanBlocks];
#pragma unroll
      for (int block = 0; block < kSpanBlocks; ++block) {
        const auto pair = [&](int n) {
          const float* two = scores + 8 * block + 2 * n;
          return ptx::pack_bf16(ptx::exp2(two[0] - peak[n % 2]), ptx::exp2(two[1] - peak[n % 2]));
        };
        weights[block] = {pair(0), pair(1), pair(2), pair(3)};
        ptx::mma(total, weights[block], {kOnes, kOnes});
      }

      const Lease values = lease(ring);
      const auto block_at = [&](int block) { return least(block, last) * Cached::kHalfBytes; };
      if (const int known = cached.newest + 1 - span.position(last); known < kBlockPositions) clear_from(known, values.bytes() + block_at(last));
      ptx::start_warpgroup_mma<16 * Size, 128, true>(weighted, weights, values.bytes() + tile_at(first_tile()), block_at, true);
      ptx::finish_warpgroup_mma(weighted);
      release_after_mma(values);
    }

    MPK_DEVICE void merge_into(Merge (&merges)[2], float (&merged)[kSums]) const {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        merges[h].weigh(peak[h] + ptx::log2(total[2 * h]));
        const float scale = inverse_or_zero(total[2 * h]);
#pragma unroll
        for (int i = 2 * h; i < kSums; i += 4) {
          const uint32_t pair = ptx::pack_bf16(weighted[i] * scale, weighted[i + 1] * scale);
          merged[i] = merges[h].add(merged[i], ptx::as_float(pair << 16));
          merged[i + 1] = merges[h].add(merged[i + 1], ptx::as_float(pair & kPayload));
        }
      }
    }

   private:
    MPK_DEVICE static Lease lease(RingReader& ring) {
      const Lease stage = ring.lease();
      if constexpr (!kBulkCopy) ptx::fence_before_warpgroup_mma();
      ptx::sync_warp();
      return stage;
    }

    // A weight of zero would not hide a NaN that an earlier request left. Each warp clears all, and so awaits no other.
    MPK_DEVICE static void clear_from(int position, char* values) {
      if (lane() % kBlockPositions >= position) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) *reinterpret_cast<uint4*>(values + Cached::tile_offset(tile)) = {};
      }
      ptx::fence_before_warpgroup_mma();
      ptx::sync_warp();
    }

    MPK_DEVICE static void mask(float (&scores)[kScores], const Cached& cached, Span span, const Lines& own) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        const int position = span.position(i / 8) + i / 4 % 2 * 8 + lane() % 4 * 2 + i % 2;
        // With a window, a block that the span lacks may belong to the next.
        if (!cached.sees(own.position[i / 2 % 2] - position) || (Window > 0 && i / 8 >= span.count)) scores[i] = -INFINITY;
      }
    }

    // Moves to the new peaks.
    MPK_DEVICE void rise(const float (&scores)[kScores]) {
      float top[2] = {peak[0], peak[1]};
#pragma unroll
      for (int i = 0; i < kScores; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i]);
#pragma unroll
      for (float& own : top) own = fmaxf(own, ptx::shuffle_xor(own, 1)), own = fmaxf(own, ptx::shuffle_xor(own, 2));
      // A fade of 1 changes nothing, and neither does any fade before the first weight.
      const auto fades = [&](int h) { return top[h] != peak[h] && peak[h] != kNoPeak; };
      if (ptx::any(fades(0) || fades(1))) {
        const float fade[2] = {ptx::exp2(peak[0] - top[0]), ptx::exp2(peak[1] - top[1])};
        total[0] *= fade[0], total[2] *= fade[1];
#pragma unroll
        for (int i = 0; i < kSums; ++i) weighted[i] *= fade[i / 2 % 2];
      }
      peak[0] = top[0], peak[1] = top[1];
    }
  };
};

}  // namespace mpk
