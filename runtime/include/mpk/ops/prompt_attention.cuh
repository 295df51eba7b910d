// RowAttention's result, bit for bit, for several rows of one slot, which share each block as it passes. A line is one
// query head of one row. Lines are the MMAs' rows, 64 for each warpgroup, which goes through all stripes in order.
// While it weighs a span's scores, the tensor cores add the values of the span before.
// wgmma reads bfloat16 from shared memory, so codes are first widened there: keys by one warpgroup, and values by the other.
#pragma once
#include <mpk/core/warpgroup_mma.cuh>
#include <mpk/ops/cache.cuh>
#include <mpk/ops/softmax.cuh>

namespace mpk {

template <class Element, int Heads, int KvHeads, int Size, int Stripes, int Window>
class PromptAttention {
  using Cached = Context<Element, KvHeads, Size, Stripes, Window>;
  using Widened = CachePages<bf16, KvHeads, Size>;
  using Span = typename Cached::Span;
  static constexpr int kSpanBlocks = Cached::kSpanBlocks, kTiles = Size / 16;
  // The sums of a large head would not fit the registers, so the warpgroups take half of its columns each.
  static constexpr bool kHalved = Size > 128;
  static constexpr int kScores = 8 * kSpanBlocks, kQuads = 2 * (kHalved ? ceil_div(kTiles, 2) : kTiles);
  // Of the merged stripes. The rest are in the scratch space, and more of them if other tasks have made that large.
  static constexpr int kHeldQuads = kQuads <= 8 ? kQuads : kScratchBytes > 128 + (kQuads - 4) * kThreads * 16 ? 4 : 6;

 public:
  static constexpr int kMostRows = (kHalved ? 64 : 128) / Heads;

  // `queries`, `results` and `ending` begin at the first row's first head.
  template <class Score, class Ending>
  MPK_DEVICE static void run(RingReader& ring, const Cached& cached, Strided<const bf16> queries, Strided<bf16> results, Score score,
                             Ending ending) {
    const int lines = (cached.newest - cached.oldest + 1) * Heads;
    sync_compute_warps();  // the scratch space changes hands
    if (!kHalved && warpgroup() * 64 >= lines) {
      pass_spans(ring, cached);
    } else {
      Lines own(queries, cached.oldest, lines);
      Softmax running;
      each_span(cached, [&](Span span, bool begins) { running.take(ring, cached, span, begins, own, score); });
      running.finish(ring, cached, results, lines, ending);
    }
    sync_compute_warps();
  }

 private:
  struct Scratch {
    uint32_t ones[32];
    float4 merged[kQuads > kHeldQuads ? kQuads - kHeldQuads : 1][kThreads];
  };

  MPK_DEVICE static int warpgroup() { return ptx::warp_max(warp() / 4); }  // so ptxas knows that the lanes agree
  MPK_DEVICE static int first_tile() { return kHalved ? warp() / 4 * kQuads / 2 : 0; }
  MPK_DEVICE static int tile_at(int tile) { return Widened::offset(0, 2 * tile); }

  // A thread has a part in two lines. Of the scores or sums that it holds, number i belongs to line(i / 2 % 2).
  MPK_DEVICE static int line(int h) { return (kHalved ? warp() % 4 : warp()) * 16 + h * 8 + lane() / 4; }

  // `visit` also learns whether the span begins its stripe.
  template <class Visit>
  MPK_DEVICE static void each_span(const Cached& cached, Visit visit) {
#pragma unroll 1
    for (int stripe = 0; stripe < Stripes; ++stripe) {
      bool begins = true;
      cached.template each_span<1, true>(stripe, [&](int, Span span) { visit(span, begins), begins = false; });
    }
  }

  // A warp of that warpgroup takes each block.
  MPK_DEVICE static void widen(const Lease& stage, int group, Span span) {
    if constexpr (Cached::kCodes) {
      if (const int block = warp() - 4 * group; block >= 0 && block < span.count) {
        Cached::template widen_lines<kBlockPositions * Cached::kLines>(stage.bytes() + block * Widened::kHalfBytes);
        ptx::fence_before_warpgroup_mma();
      }
    }
  }

  MPK_DEVICE static void await_widened() {
    if constexpr (Cached::kCodes) sync_compute_warps();
  }

  // For a second warpgroup that has no lines.
  MPK_DEVICE static void pass_spans(RingReader& ring, const Cached& cached) {
    each_span(cached, [&](Span span, bool) {
      if constexpr (Cached::kCodes) {
        release_after_mma(ring.lease());
        await_widened();
        const Lease values = ring.lease();
        ptx::sync_warp();
        widen(values, 1, span);
        release_after_mma(values);
      } else {
        span.skip(ring);
      }
    });
    await_widened();
  }

  struct Lines {
    int position[2];
    uint4 tiles[kTiles];

    MPK_DEVICE Lines(Strided<const bf16> queries, int oldest, int lines) {
      const uint32_t* pairs[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int own = least(line(h), lines - 1);
        pairs[h] = reinterpret_cast<const uint32_t*>(queries(own / Heads) + own % Heads * Size) + lane() % 4;
        position[h] = oldest + own / Heads;
      }
#pragma unroll
      for (int s = 0; s < kTiles; ++s) tiles[s] = {pairs[0][8 * s], pairs[1][8 * s], pairs[0][8 * s + 4], pairs[1][8 * s + 4]};
    }
  };

  class Softmax {
   public:
    MPK_DEVICE Softmax() {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) merged(quad) = {};
      scratch<Scratch>().ones[lane()] = kOnes;
      ptx::fence_before_warpgroup_mma();
    }

    // Blocks that the span lacks get weights of 0, since a branch would keep the MMAs from following one another. For
    // that reason too the first span has one before it, whose sums nobody uses.
    template <class Score>
    MPK_DEVICE void take(RingReader& ring, const Cached& cached, Span span, bool begins, Lines& own, Score score) {
      const bool first = owed.count == 0;
      Lease values;
      if (!first) values = lease_values(ring, cached);
      const Lease keys = lease(ring);
      widen(keys, 0, span), await_widened();
      float scores[kScores];
      ptx::start_warpgroup_mma<128, 16 * Size, false>(scores, own.tiles, keys.bytes(), tile_at, false);
      start_adding(first ? ring_stage(0) : values.bytes());
      ptx::finish_warpgroup_mma<2>(scores);
      release_after_mma(keys);

#pragma unroll
      for (float& each : scores) each = score(each);
      // Most spans of a long context are whole and seen by all lines.
      if (span.count < kSpanBlocks || !cached.sees(cached.oldest - span.position(kSpanBlocks - 1) - kBlockPositions + 1) ||
          !cached.sees(cached.newest - span.position(0)))
        mask(scores, cached, span, own);
      float top[2] = {begins ? kNoPeak : peak[0], begins ? kNoPeak : peak[1]};
#pragma unroll
      for (int i = 0; i < kScores; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i]);
#pragma unroll
      for (int mask = 1; mask <= 2; ++mask)
#pragma unroll
        for (float& each : top) each = fmaxf(each, ptx::shuffle_xor(each, mask));
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores[i] = ptx::exp2(scores[i] - top[i / 2 % 2]);

      // Each branch has its own wait, or ptxas would move that before the work above.
      if (begins) {
        ptx::finish_warpgroup_mma(weighted, total);
        if (!first) release_after_mma(values), merge();
      } else {
        const float fade[2] = {ptx::exp2(peak[0] - top[0]), ptx::exp2(peak[1] - top[1])};
        const bool fades = ptx::any(fade[0] != 1 || fade[1] != 1);
        ptx::finish_warpgroup_mma(weighted, total);
        release_after_mma(values);
        if (fades) fade_by(fade);
      }
#pragma unroll
      for (int block = 0; block < kSpanBlocks; ++block) {
        const auto pair = [&](int n) { return ptx::pack_bf16(scores[8 * block + 2 * n], scores[8 * block + 2 * n + 1]); };
        weights[block] = {pair(0), pair(1), pair(2), pair(3)};
      }
      peak[0] = top[0], peak[1] = top[1], owed = span, owed_begins = begins;
    }

    template <class Ending>
    MPK_DEVICE void finish(RingReader& ring, const Cached& cached, Strided<bf16> results, int lines, Ending ending) {
      const Lease values = lease_values(ring, cached);
      await_widened();
      start_adding(values.bytes());
      ptx::finish_warpgroup_mma(weighted, total);
      release_after_mma(values);
      merge();
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (line(h) >= lines) continue;
        uint32_t* pairs = reinterpret_cast<uint32_t*>(results(line(h) / Heads) + line(h) % Heads * Size) + lane() % 4;
        const float scale = ending.scale(merges[h], line(h) % Heads);
        const auto own = ending.from(0, line(h) / Heads, line(h) % Heads * Size + first_tile() * 16 + lane() % 4 * 2);
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad)
          if (const float4 sums = merged(quad); !kHalved || first_tile() + quad / 2 < kTiles)
            pairs[first_tile() * 8 + quad * 4] = own.gated(ptx::pack_bf16((h ? sums.z : sums.x) * scale, (h ? sums.w : sums.y) * scale), 0, quad * 8);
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
    MPK_DEVICE Lease lease_values(RingReader& ring, const Cached& cached) const {
      const Lease values = lease(ring);
      widen(values, 1, owed);
      if (const int last = owed.count - 1, known = cached.newest + 1 - owed.position(last); !Cached::kCodes && known < kBlockPositions) {
        if (lane() % kBlockPositions >= known) {
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile)
            *reinterpret_cast<uint4*>(values.bytes() + last * Widened::kHalfBytes + Widened::tile_offset(tile)) = {};
        }
        ptx::fence_before_warpgroup_mma();
        ptx::sync_warp();
      }
      return values;
    }

    // Makes two starts.
    MPK_DEVICE void start_adding(const char* values) {
      const int last = ptx::warp_max(owed.count - (owed.count > 0));
      const auto block_at = [&](int block) { return least(block, last) * Widened::kHalfBytes; };
      ptx::start_warpgroup_mma<16 * Size, 128, true>(weighted, weights, values + tile_at(first_tile()), block_at, !owed_begins);
      const char* ones = reinterpret_cast<const char*>(scratch<Scratch>().ones);
      ptx::start_warpgroup_mma<0, 0, false>(total, weights, ones, [](int) { return 0; }, !owed_begins);
    }

    MPK_DEVICE static void mask(float (&scores)[kScores], const Cached& cached, Span span, const Lines& own) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        const int position = span.position(i / 8) + i / 4 % 2 * 8 + lane() % 4 * 2 + i % 2;
        // With a window, a block that the span lacks may belong to the next.
        if (!cached.sees(own.position[i / 2 % 2] - position) || (Window > 0 && i / 8 >= span.count)) scores[i] = -INFINITY;
      }
    }

    MPK_DEVICE void fade_by(const float (&fade)[2]) {
      total[0] *= fade[0], total[2] *= fade[1];
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) weighted[i] *= fade[i / 2 % 2];
    }

    // Ends a stripe.
    MPK_DEVICE void merge() {
      float scales[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) merges[h].weigh(peak[h] + ptx::log2(total[2 * h])), scales[h] = inverse_or_zero(total[2 * h]);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const auto add = [&](int h, float& low, float& high) {
          const float* sums = weighted + 4 * quad + 2 * h;
          const uint32_t pair = ptx::pack_bf16(sums[0] * scales[h], sums[1] * scales[h]);
          low = merges[h].add(low, ptx::as_float(pair << 16)), high = merges[h].add(high, ptx::as_float(pair & kPayload));
        };
        float4 sums = merged(quad);
        add(0, sums.x, sums.y), add(1, sums.z, sums.w);
        merged(quad) = sums;
      }
    }

    MPK_DEVICE float4& merged(int quad) {
      return quad < kHeldQuads ? held[quad] : scratch<Scratch>().merged[quad - kHeldQuads][ptx::thread_index()];
    }

    float weighted[4 * kQuads] = {}, total[8] = {}, peak[2] = {};
    uint4 weights[kSpanBlocks] = {};
    Span owed = {};  // the span that those weights belong to
    bool owed_begins = true;
    Merge merges[2];
    float4 held[kHeldQuads];
  };
};

}  // namespace mpk
