// Attention of one new token's query heads over one stripe of one KV head's cache.
//
// A cache block holds 16 positions' keys and then their values, each as [Size / 8][16][8]: the order
// in which ldmatrix reads without bank conflicts. Block b belongs to stripe b % Stripes. Blocks stream
// through the ring like weights, so they are in shared memory before the query is known.
#pragma once
#include <mpk/core/ring.cuh>
#include <mpk/core/tile.cuh>

namespace mpk {

static_assert(kBlockPositions == 16, "a block is one MMA tile");

// Adds one part of a softmax to those before it. Scores are in base 2.
struct Fold {
  float peak, old_share, new_share;

  MPK_DEVICE Fold(float old_peak, float new_peak)
      : peak(fmaxf(old_peak, new_peak)), old_share(ptx::exp2(old_peak - peak)), new_share(ptx::exp2(new_peak - peak)) {}

  MPK_DEVICE float operator()(float before, float added) const { return fmaf(before, old_share, added * new_share); }
};

// Unnormalised softmax averages over parts of the context.
template <int Parts, int Heads, int Size>
struct alignas(16) SoftmaxParts {
  float weighted[Parts][Heads][Size + 4];
  float2 peak_and_total[Parts][Heads];

  MPK_DEVICE float4& quad(int part, int head, int column) { return *reinterpret_cast<float4*>(&weighted[part][head][column]); }
};

MPK_DEVICE float4 normalised(float4 sum, float total) {
  const float scale = ptx::divide(1, total);
  return {sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale};
}

MPK_DEVICE float log_weight(float2 peak_and_total) { return peak_and_total.x + ptx::log2(peak_and_total.y); }

// A quad of a head's attention, from its stripes' averages and log weights.
template <int Stripes, class Average, class LogWeight>
MPK_DEVICE float4 merge_quad(Average average, LogWeight log_weight) {
  float peak = -INFINITY, total = 0;
  float4 sum = {};
#pragma unroll
  for (int stripe = 0; stripe < Stripes; ++stripe) peak = fmaxf(peak, log_weight(stripe));
#pragma unroll
  for (int stripe = 0; stripe < Stripes; ++stripe) {
    const float4 v = average(stripe);
    const float share = ptx::exp2(log_weight(stripe) - peak);
    total += share;
    sum = {fmaf(share, v.x, sum.x), fmaf(share, v.y, sum.y), fmaf(share, v.z, sum.z), fmaf(share, v.w, sum.w)};
  }
  return normalised(sum, total);
}

// Joins the stripes' averages, one in each row, by their log weights.
template <int Stripes, int Size>
MPK_DEVICE Tile<1, Size> merge_stripes(const Tile<Stripes, Size>& averages, const Tile<Stripes, 1>& log_weights) {
  auto& parts = scratch<SoftmaxParts<Stripes, 1, Size>>();
  averages.each_quad([&](int r, int q) {
    if (!averages.holds(r, q, Size)) return;
    parts.quad(averages.row(r), 0, averages.column(q)) = averages.quad(r, q);
    if (averages.column(q) == 0) parts.peak_and_total[averages.row(r)][0].x = log_weights.values[r][0][0];
  });
  sync_compute_warps();
  Tile<1, Size> result = {};
  result.width = Size;
  result.each_quad([&](int r, int q) {
    if (!result.holds(r, q, Size)) return;
    result.set_quad(r, q, merge_quad<Stripes>([&](int stripe) { return parts.quad(stripe, 0, result.column(q)); },
                                              [&](int stripe) { return parts.peak_and_total[stripe][0].x; }));
  });
  return result;
}

// A Window of 0 is no window. Otherwise a layer may still be given one of its own.
template <int KvHeads, int Size, int Stripes, int Window = 0>
class CacheStripe {
 public:
  static constexpr int kBlockBytes = 2 * kBlockPositions * Size * 2;
  static constexpr int kBlocksPerStage = kStageBytes / kBlockBytes < kWarps ? kStageBytes / kBlockBytes : kWarps;
  static_assert(Size % 16 == 0 && kBlocksPerStage > 0);

  MPK_DEVICE CacheStripe(const Launch& launch, bf16* cache, int layer, int head, int stripe, int position, int slot,
                         int window = Window)
      : position(position),
        window(window),
        pages(launch.page_table + slot * launch.page_table_pitch),
        first(reinterpret_cast<char*>(cache) + (layer * launch.cache_pages * KvHeads + head) * kBlockBytes),
        newest_page(pages[position / kBlockPositions]) {
    move_to(stripe);
  }

  template <class Fetcher>
  MPK_DEVICE void fetch(Fetcher& fetcher) const {
#pragma unroll 1
    for (int n = 0; n < blocks; n += kBlocksPerStage)
      fetcher.template fetch<kBlocksPerStage>(least(kBlocksPerStage, blocks - n), kBlockBytes, kBlockBytes,
                    kStagesInFlight, [&](int piece) { return block(pages[(n + piece) * Stripes + first_block]); });
  }

  // Appends the key and value if their position lies in this stripe, then attends over the stripe.
  // `score` turns a dot product into the base-2 logarithm of a weight.
  template <int Heads, class Score>
  MPK_DEVICE Pair<Tile<Heads, Size>, Tile<Heads, 1>> attend(RingReader& ring, const Tile<Heads, Size>& queries,
                                                            const Tile<1, Size>& key, const Tile<1, Size>& value,
                                                            Score score) const {
    auto& shared = to_scratch(queries, key, value);
    constexpr int kHeadTiles = (Heads + 7) / 8;
    Softmax running[kHeadTiles];
#pragma unroll 1
    for (int n = 0; n < blocks; n += kBlocksPerStage) {
      char* stage = ring.take();
      ptx::sync_warp();
      const int piece = (warp() - n) & (kWarps - 1);
      if (piece < kBlocksPerStage && n + piece < blocks)
        add_block(running, shared, stage + piece * kBlockBytes, n + piece, score);
      ring.release();
    }
    if (warp() < blocks) {
#pragma unroll
      for (int head_tile = 0; head_tile < kHeadTiles; ++head_tile)
        running[head_tile].publish(shared.parts, head_tile * 8, false);
    }
    sync_compute_warps();
    return fold_warps(shared.parts);
  }

 protected:
  template <int Heads>
  struct Scratch {
    SoftmaxParts<kWarps, Heads, Size> parts;
    bf16 queries[Heads][Size + 8];
    bf16 fresh[2 * Size];
  };

  // One warp's running softmax for 8 heads. A thread holds heads 2 * (lane % 4) and the next.
  struct Softmax {
    float weighted[Size / 16][4] = {};
    float peak[2] = {-INFINITY, -INFINITY}, total[2] = {};

    // `newest` is the new token's position, counted from the block's start.
    template <class Score>
    MPK_DEVICE void add(const char* keys, const bf16* query, int newest, int window, Score score) {
      float chains[2][4] = {};
#pragma unroll
      for (int s = 0; s < Size / 16; ++s) {
        const uint32_t* pairs = reinterpret_cast<const uint32_t*>(query + s * 16) + lane() % 4;
        ptx::mma(chains[s % 2], ptx::load_matrices(keys + s * 512 + lane() * 16), {pairs[0], pairs[4]});
      }
      float weights[4], fade[2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int age = newest - (lane() / 4 + i / 2 * 8);
        weights[i] = age >= 0 && (Window == 0 || age < window) ? score(chains[0][i] + chains[1][i]) : -INFINITY;
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        float top = fmaxf(peak[h], fmaxf(weights[h], weights[h + 2]));
#pragma unroll
        for (int mask = 4; mask < 32; mask *= 2) top = fmaxf(top, ptx::shuffle_xor(top, mask));
        fade[h] = ptx::exp2(peak[h] - top);
        weights[h] = ptx::exp2(weights[h] - top), weights[h + 2] = ptx::exp2(weights[h + 2] - top);
        peak[h] = top, total[h] = fmaf(total[h], fade[h], weights[h]) + weights[h + 2];
      }
      const uint2 b = {ptx::transpose_matrix(ptx::pack_bf16(weights[0], weights[1])),
                       ptx::transpose_matrix(ptx::pack_bf16(weights[2], weights[3]))};
      // A weight of zero would not hide a NaN that an earlier request left past the newest position.
      const auto keep = [&](int at) { return (at <= newest ? 0xffffu : 0) | (at < newest ? 0xffff0000u : 0); };
      const uint32_t early = keep(lane() % 4 * 2), late = keep(lane() % 4 * 2 + 8);
#pragma unroll
      for (int s = 0; s < Size / 16; ++s) {
        const uint4 v = ptx::load_matrices_transposed(keys + kBlockBytes / 2 + s * 512 + lane() * 16);
#pragma unroll
        for (int i = 0; i < 4; ++i) weighted[s][i] *= fade[i % 2];
        ptx::mma(weighted[s], {v.x & early, v.z & early, v.y & late, v.w & late}, b);
      }
    }

    // Becomes this warp's part, or with `folds` is added to it.
    template <int Heads>
    MPK_DEVICE void publish(SoftmaxParts<kWarps, Heads, Size>& parts, int first_head, bool folds) {
#pragma unroll
      for (int h = 0; h < 2; ++h)
#pragma unroll
        for (int mask = 4; mask < 32; mask *= 2) total[h] += ptx::shuffle_xor(total[h], mask);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int head = first_head + lane() % 4 * 2 + h;
        float2& stored = parts.peak_and_total[warp()][least(head, Heads - 1)];
        const float2 before = folds ? stored : float2{};
        if (folds) ptx::sync_warp();
        if (head >= Heads) continue;
        const Fold fold(before.x, peak[h]);
        if (lane() < 4) stored = folds ? float2{fold.peak, fold(before.y, total[h])} : float2{peak[h], total[h]};
#pragma unroll
        for (int s = 0; s < Size / 8; ++s) {
          float& sum = parts.weighted[warp()][head][s * 8 + lane() / 4];
          sum = folds ? fold(sum, weighted[s / 2][s % 2 * 2 + h]) : weighted[s / 2][s % 2 * 2 + h];
        }
      }
    }
  };

  template <int Heads>
  MPK_DEVICE static Scratch<Heads>& to_scratch(const Tile<Heads, Size>& queries, const Tile<1, Size>& key,
                                               const Tile<1, Size>& value) {
    auto& shared = scratch<Scratch<Heads>>();
    queries.each_quad([&](int r, int q) {
      if (queries.holds(r, q, Size))
        *reinterpret_cast<uint2*>(&shared.queries[queries.row(r)][queries.column(q)]) = queries.packed_quad(r, q);
    });
    key.each_quad([&](int r, int q) {
      if (!key.holds(r, q, Size)) return;
      *reinterpret_cast<uint2*>(&shared.fresh[key.column(q)]) = key.packed_quad(r, q);
      *reinterpret_cast<uint2*>(&shared.fresh[Size + key.column(q)]) = value.packed_quad(r, q);
    });
    sync_compute_warps();
    return shared;
  }

  // Attends to the stripe's block number `n`, which lies at `keys`.
  template <int HeadTiles, int Heads, class Score>
  MPK_DEVICE void add_block(Softmax (&running)[HeadTiles], const Scratch<Heads>& shared, char* keys, int n,
                            Score score) const {
    const int newest = position - (n * Stripes + first_block) * kBlockPositions;
    if (newest < kBlockPositions) append(shared.fresh, keys, newest);
#pragma unroll
    for (int head_tile = 0; head_tile < HeadTiles; ++head_tile)
      running[head_tile].add(keys, shared.queries[least(head_tile * 8 + lane() / 4, Heads - 1)], newest, window, score);
  }

  // The stripe's average and the log of its total weight.
  template <int Heads>
  MPK_DEVICE Pair<Tile<Heads, Size>, Tile<Heads, 1>> fold_warps(SoftmaxParts<kWarps, Heads, Size>& parts) const {
    Pair<Tile<Heads, Size>, Tile<Heads, 1>> result = {};
    auto& average = result.first;
    average.width = Size, result.second.width = 1;
    average.each_quad([&](int r, int q) {
      if (!average.holds(r, q, Size)) return;
      const int head = average.row(r), column = average.column(q);
      float2 all = parts.peak_and_total[0][head];
      float4 sum = parts.quad(0, head, column);
#pragma unroll
      for (int part = 1; part < kWarps; ++part) {
        if (part >= blocks) continue;
        const float2 own = parts.peak_and_total[part][head];
        const float4 v = parts.quad(part, head, column);
        const Fold fold(all.x, own.x);
        all = {fold.peak, fold(all.y, own.y)};
        sum = {fold(sum.x, v.x), fold(sum.y, v.y), fold(sum.z, v.z), fold(sum.w, v.w)};
      }
      average.set_quad(r, q, blocks > 0 ? normalised(sum, all.y) : float4{});
      if (q == 0) result.second.values[r][0][0] = blocks > 0 ? log_weight(all) : -INFINITY;
    });
    return result;
  }

  MPK_DEVICE void move_to(int stripe) {
    first_block = own_block_from(Window > 0 && position >= window ? (position - window + 1) / kBlockPositions : 0, stripe);
    blocks = (position / kBlockPositions + Stripes - first_block) / Stripes;
  }

  MPK_DEVICE static int own_block_from(int start, int stripe) {
    return Window > 0 ? start + (stripe + Stripes - start % Stripes) % Stripes : stripe;
  }

  MPK_DEVICE char* block(int page) const { return first + int64_t(page) * (KvHeads * kBlockBytes); }

  // Writes the new key and value into the fetched copy of their block, and into the cache.
  MPK_DEVICE void append(const bf16* fresh, char* fetched, int newest) const {
    char* stored = block(newest_page);
    for (int piece = lane(); piece < 2 * Size / 8; piece += 32) {
      const uint4 eight = *reinterpret_cast<const uint4*>(fresh + piece * 8);
      const int offset = (piece * kBlockPositions + newest) * 16;
      *reinterpret_cast<uint4*>(fetched + offset) = eight;
      *reinterpret_cast<uint4*>(stored + offset) = eight;
    }
    if constexpr (kBulkCopy) ptx::fence_shared_before_bulk();
    ptx::sync_warp();
  }

  int position, window, first_block, blocks;
  const int* pages;
  char* first;
  int newest_page;
};

}  // namespace mpk
