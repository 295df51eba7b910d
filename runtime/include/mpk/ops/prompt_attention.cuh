// RowAttention's result, bit for bit, for several rows of one slot, which share each block as it passes. A line is one
// query head of one row. Lines are the MMAs' rows, 16 for each warp, and every warp goes through all stripes in order.
#pragma once
#include <mpk/ops/cache.cuh>
#include <mpk/ops/softmax.cuh>

namespace mpk {

template <int Heads, int KvHeads, int Size, int Stripes, int Window>
class PromptAttention {
  using Cached = Context<KvHeads, Size, Stripes, Window>;
  using Span = typename Cached::Span;
  static constexpr int kSpanBlocks = Cached::kSpanBlocks, kTiles = Size / 16;
  // The sums of a large head would not fit the registers, so two warps take half of its columns each.
  static constexpr int kTeam = Size > 128 ? 2 : 1, kOwnTiles = ceil_div(kTiles, kTeam), kHeldTiles = least(kTiles, 8);

 public:
  static constexpr int kMostRows = 16 * kWarps / kTeam / Heads;

  // `queries` and `results` begin at the first row's first head.
  template <class Score>
  MPK_DEVICE static void run(RingReader& ring, const Cached& cached, Strided<const bf16> queries, Strided<bf16> results, Score score) {
    const int lines = (cached.newest - cached.oldest + 1) * Heads;
    if (warp() / kTeam * 16 >= lines) {
#pragma unroll 1
      for (int stripe = 0; stripe < Stripes; ++stripe) cached.template each_span<1>(stripe, [&](int, Span span) { span.skip(ring); });
      return;
    }
    const Lines own(queries, cached.oldest, lines);
    Merge merges[2];
    Sums merged = {};
#pragma unroll 1
    for (int stripe = 0; stripe < Stripes && stripe * kBlockPositions <= cached.newest; ++stripe) {
      Softmax running;
      cached.template each_span<1>(stripe, [&](int, Span span) { running.add(ring, cached, span, own, score); });
      running.merge_into(merges, merged);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (line(h) >= lines) continue;
      uint32_t* pairs = reinterpret_cast<uint32_t*>(results(line(h) / Heads) + line(h) % Heads * Size) + lane() % 4;
#pragma unroll
      for (int n = 0; n < 2 * kOwnTiles; ++n)
        if (has_tile(n / 2))
          pairs[first_tile() * 8 + n * 4] = ptx::pack_bf16(merges[h].finish(merged[n][2 * h]), merges[h].finish(merged[n][2 * h + 1]));
    }
  }

 private:
  using Sums = float[2 * kOwnTiles][4];

  // A thread has a part in two lines.
  MPK_DEVICE static int line(int h) { return warp() / kTeam * 16 + h * 8 + lane() / 4; }
  MPK_DEVICE static int first_tile() { return warp() % kTeam * kOwnTiles; }
  MPK_DEVICE static bool has_tile(int n) { return kTiles % kTeam == 0 || first_tile() + n < kTiles; }

  struct Lines {
    const uint32_t* pairs[2];
    int position[2];
    uint4 held[kHeldTiles];

    MPK_DEVICE Lines(Strided<const bf16> queries, int oldest, int lines) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int own = least(line(h), lines - 1);
        pairs[h] = reinterpret_cast<const uint32_t*>(queries(own / Heads) + own % Heads * Size) + lane() % 4;
        position[h] = oldest + own / Heads;
      }
#pragma unroll
      for (int s = 0; s < kHeldTiles; ++s) held[s] = load(s);
    }

    MPK_DEVICE uint4 load(int s) const { return {pairs[0][8 * s], pairs[1][8 * s], pairs[0][8 * s + 4], pairs[1][8 * s + 4]}; }

    // Adds the products of 16 of the queries' elements with a block's keys.
    MPK_DEVICE void multiply(float (&dots)[2][4], const char* keys, int s) const {
      const uint4 query = s < kHeldTiles ? held[least(s, kHeldTiles - 1)] : load(s);
      const uint4 k = ptx::load_matrices(keys + s * 512 + lane() * 16);
      ptx::mma(dots[0], query, {k.x, k.z}), ptx::mma(dots[1], query, {k.y, k.w});
    }
  };

  struct Softmax {
    Sums weighted = {};
    float total[4] = {}, peak[2] = {kNoPeak, kNoPeak};

    template <class Score>
    MPK_DEVICE void add(RingReader& ring, const Cached& cached, Span span, const Lines& own, Score score) {
      char* keys = span.take_keys(ring);
      float scores[kSpanBlocks][2][4] = {};
      const int last = span.count - 1;
      // Most spans of a long context are whole and seen by all lines, and then need no branch and no mask.
      const bool plain = span.count == kSpanBlocks && cached.sees(cached.oldest - span.position(last) - kBlockPositions + 1) &&
                         cached.sees(cached.newest - span.position(0));
      if (plain) {
#pragma unroll
        for (int s = 0; s < kTiles; ++s)
#pragma unroll
          for (int block = 0; block < kSpanBlocks; ++block) own.multiply(scores[block], keys + block * span.pitch(), s);
        each_score(scores, [&](float& value, int, int, int) { value = score(value); });
      } else {
#pragma unroll
        for (int block = 0; block < kSpanBlocks; ++block) {
          if (block > last) continue;
#pragma unroll
          for (int s = 0; s < kTiles; ++s) own.multiply(scores[block], keys + block * span.pitch(), s);
        }
        each_score(scores, [&](float& value, int h, int block, int at) {
          value = block <= last && cached.sees(own.position[h] - span.position(block) - at) ? score(value) : -INFINITY;
        });
      }
      const char* values = span.take_values(ring, keys);
      rise(scores);
      if (plain) {
#pragma unroll
        for (int block = 0; block < kSpanBlocks; ++block) add_block(scores[block], values + block * span.pitch(), kBlockPositions);
      } else {
#pragma unroll
        for (int block = 0; block < kSpanBlocks; ++block)
          if (block <= last) add_block(scores[block], values + block * span.pitch(), cached.newest - span.position(block));
      }
      ring.release();
    }

    MPK_DEVICE void merge_into(Merge (&merges)[2], Sums& merged) const {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        merges[h].weigh(peak[h] + ptx::log2(total[2 * h]));
        const float scale = inverse_or_zero(total[2 * h]);
#pragma unroll
        for (int n = 0; n < 2 * kOwnTiles; ++n) {
          const uint32_t pair = ptx::pack_bf16(weighted[n][2 * h] * scale, weighted[n][2 * h + 1] * scale);
          merged[n][2 * h] = merges[h].add(merged[n][2 * h], ptx::as_float(pair << 16));
          merged[n][2 * h + 1] = merges[h].add(merged[n][2 * h + 1], ptx::as_float(pair & kPayload));
        }
      }
    }

   private:
    // Calls `visit(score, which of the thread's lines, block, position in the block)`.
    template <class Visit>
    MPK_DEVICE static void each_score(float (&scores)[kSpanBlocks][2][4], Visit visit) {
#pragma unroll
      for (int block = 0; block < kSpanBlocks; ++block)
#pragma unroll
        for (int i = 0; i < 8; ++i) visit(scores[block][i / 4][i % 4], i / 2 % 2, block, i / 4 * 8 + lane() % 4 * 2 + i % 2);
    }

    // Moves to the new peaks.
    MPK_DEVICE void rise(float (&scores)[kSpanBlocks][2][4]) {
      float top[2] = {peak[0], peak[1]};
      each_score(scores, [&](float value, int h, int, int) { top[h] = fmaxf(top[h], value); });
#pragma unroll
      for (float& own : top) own = fmaxf(own, ptx::shuffle_xor(own, 1)), own = fmaxf(own, ptx::shuffle_xor(own, 2));
      // A fade of 1 changes nothing, and neither does any fade before the first weight.
      const auto fades = [&](int h) { return top[h] != peak[h] && peak[h] != kNoPeak; };
      if (ptx::any(fades(0) || fades(1))) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const float fade = ptx::exp2(peak[h] - top[h]);
          total[2 * h] *= fade;
#pragma unroll
          for (auto& sums : weighted) sums[2 * h] *= fade, sums[2 * h + 1] *= fade;
        }
      }
      peak[0] = top[0], peak[1] = top[1];
    }

    MPK_DEVICE void add_block(const float (&scores)[2][4], const char* values, int newest) {
      const auto pair = [&](int half, int h) {
        return ptx::pack_bf16(ptx::exp2(scores[half][2 * h] - peak[h]), ptx::exp2(scores[half][2 * h + 1] - peak[h]));
      };
      const uint4 weights = {pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
      ptx::mma(total, weights, {kOnes, kOnes});
#pragma unroll
      for (int tile = 0; tile < kOwnTiles; ++tile) {
        if (!has_tile(tile)) continue;
        const uint4 v = load_values(values + (first_tile() + tile) * 512, newest);
        ptx::mma(weighted[2 * tile], weights, {v.x, v.y}), ptx::mma(weighted[2 * tile + 1], weights, {v.z, v.w});
      }
    }
  };
};

}  // namespace mpk
