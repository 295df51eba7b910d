// x[Rows, K] times the transposes of Count weights [Columns, K], streamed through the ring.
//
// A stage holds 8 weight rows by as many slices of K as fit. Each warp decodes and multiplies its own slices on the
// tensor cores, two stages at a time, and the warps' sums meet in shared memory.
//
// Every matmul adds in one order, so that a row has the same bits in a step of any width. A sum is 8 chains of MMAs.
// Chain s takes slices s, s + 8, s + 16 and so on, 16 neighbouring elements at a time. The chains are dealt in order
// to Splits parts. Each part adds its chains from the first on, and the parts are added likewise.
#pragma once
#include <mpk/ops/encodings.cuh>
#include <mpk/core/ring.cuh>
#include <mpk/core/scout.cuh>
#include <mpk/core/tile.cuh>

namespace mpk {

// A chunk is one quad for each thread, so a warp multiplies just the part of x that it loaded.
constexpr int kChunk = 4 * kThreads;
static_assert(kChunk == kWarps * kSlice && kStageSlices >= kWarps);

// The most slices that a warp holds while it waits, in 16 registers each.
constexpr int kHeldSlices = 6;

// Rows that fill more stages would reach the scout in too different an order from the loader's.
constexpr int kShortRowStages = 3;

MPK_DEVICE constexpr bool is_scout(const Scout*) { return true; }
MPK_DEVICE constexpr bool is_scout(const void*) { return false; }

MPK_DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

template <int Splits, class Chain>
MPK_DEVICE float4 add_chains(Chain chain) {
  float4 sum = {}, part = {};
#pragma unroll
  for (int s = 0; s < kWarps; ++s) {
    part = part + chain(s);
    if ((s + 1) % (kWarps / Splits) == 0) sum = Splits == 1 ? part : sum + part, part = {};
  }
  return sum;
}

template <int Columns, int K, int Count, class Encoding = Plain, int Splits = 1>
struct Matmul {
  static constexpr int kSlices = (K + kSlice - 1) / kSlice;
  static constexpr int kChunks = (K + kChunk - 1) / kChunk;
  static constexpr int kGroup = Columns < kGroupColumns ? (Columns + 7) / 8 * 8 : kGroupColumns;

  // In memory a chunk of a row is its slices' headers and then their planes.
  static constexpr int kSliceBytes = 64 * Encoding::kPlanes;
  static constexpr int kHeadersBytes = kWarps * Encoding::kHeaderBytes;
  static constexpr int kChunkBytes = kHeadersBytes + kWarps * kSliceBytes;
  static constexpr int kRowBytes = kHeadersBytes ? kChunks * kHeadersBytes + kSlices * kSliceBytes : (K + 7) / 8 * 16;

  // A stage takes a piece of each row. Those of a plain weight are as even as whole slices allow.
  static constexpr int kStagesPerRow = ceil_div(kSlices, kHeadersBytes ? kWarps * Encoding::kChunksPerPiece : kStageSlices);
  static constexpr int kPieceSlices = kHeadersBytes            ? kWarps * least(kChunks, Encoding::kChunksPerPiece)
                                      : kStageSlices == kWarps ? kWarps
                                                               : ceil_div(kSlices, kStagesPerRow);
  static constexpr int kPieceBytes = kPieceSlices * kChunkBytes / kWarps;
  static constexpr int kPitch = kStageBytes / 8;
  static_assert(kPieceBytes <= kPitch && kPitch % 128 == 64, "neighbouring rows must fall on different banks");

  // The rows of a matrix from `row` on.
  struct Weight {
    const void* matrix;
    int row;

    // The `bytes` from `at` on of row first + n, where `first` is a multiple of 8.
    MPK_DEVICE const char* piece(int first, int n, int pitch_bytes, int at, int bytes) const {
      // An encoding interleaves 8 rows' pieces: they are not whole cache lines, but a stage of them is.
      const int inner = kHeadersBytes ? (row + n) & 7 : 0;
      const int64_t outer = int64_t(row + first) * pitch_bytes + (n - inner) * pitch_bytes;
      return static_cast<const char*>(matrix) + outer + (kHeadersBytes ? 8 * at + inner * bytes : at);
    }
  };

  // Slice number `index` of the rows, which is number `place` in `stage`. Only the first `count` rows were fetched.
  MPK_DEVICE static Slice<Encoding::kPlanes> read_slice(const char* stage, int place, int index, int count) {
    Slice<Encoding::kPlanes> slice = {};
    if constexpr (Encoding::kByMatrices) {
      // Each pair of rows takes a plane's four matrices in another order, so that all eight fall on different banks.
      const char* row = stage + lane() % 8 * kPitch + (lane() / 8 ^ lane() % 8 / 2) * 16 + place * kSliceBytes;
#pragma unroll
      for (int plane = 0; plane < 4; ++plane) {
        uint4 words = ptx::load_matrices(row + plane * 64);
        words = lane() & 8 ? uint4{words.y, words.x, words.w, words.z} : words;
        words = lane() & 16 ? uint4{words.z, words.w, words.x, words.y} : words;
        const auto keep = [&](int j, uint32_t word) { return K % kSlice == 0 || index * kSlice + plane * 32 + j * 8 < K ? word : 0; };
        slice.planes[plane] = {keep(0, words.x), keep(1, words.y), keep(2, words.z), keep(3, words.w)};
      }
    } else {
      const char* chunk = stage + lane() / 4 * kPitch + place / kWarps * kChunkBytes;
      const char* planes = chunk + kHeadersBytes + warp() * kSliceBytes + lane() % 4 * 16;
#pragma unroll
      for (int plane = 0; plane < Encoding::kPlanes; ++plane)
        if (kHeadersBytes || K % kSlice == 0 || index * kSlice + plane * 32 + lane() % 4 * 8 < K)
          slice.planes[plane] = *reinterpret_cast<const uint4*>(planes + plane * 64);
      // A header may hold an address, so it must not come from a row that was not fetched.
      if constexpr (Encoding::kHeaderBytes == 4) {
        if (lane() / 4 < count) slice.header = reinterpret_cast<const uint32_t*>(chunk)[warp()];
      } else if constexpr (Encoding::kHeaderBytes == 2) {
        slice.header = reinterpret_cast<const uint16_t*>(chunk)[warp()];
      }
    }
    return slice;
  }

  template <class Fetcher>
  MPK_DEVICE static void fetch(Fetcher& fetcher, const Weight (&weights)[Count], int pitch_bytes, int width) {
    // The same bytes in flight, however full the stages are.
    constexpr int kInFlight = least(kStages, (kStagesInFlight * kStagesPerRow * 2 * kChunk + kRowBytes * 3 / 4) / kRowBytes);
#pragma unroll 1
    for (int group = 0; group < width; group += kGroup)
#pragma unroll
      for (const Weight& weight : weights)
#pragma unroll 1
        for (int pair = group; pair < least(width, group + kGroup); pair += 16)
#pragma unroll 1
          for (int at = 0; at < kRowBytes; at += kPieceBytes)
#pragma unroll 1
            for (int first = pair; first < least(width, pair + 16); first += 8) {
              const int bytes = kRowBytes % kPieceBytes ? least(kPieceBytes, kRowBytes - at) : kPieceBytes;
              const int count = least(8, width - first);
              // Each request takes the copy engine a fixed time, so the scout asks for short rows in one piece.
              if (is_scout(&fetcher) && kHeadersBytes == 0 && kStagesPerRow <= kShortRowStages && pitch_bytes == kRowBytes)
                fetcher.template fetch<1>(1, count * bytes, 0, 0,
                                          [&](int) { return weight.piece(first, 0, pitch_bytes, count * at, bytes); });
              else
                fetcher.template fetch<8>(count, bytes, kPitch, kInFlight,
                                          [&](int n) { return weight.piece(first, n, pitch_bytes, at, bytes); });
            }
  }

  template <int Rows>
  struct Products { Tile<Rows, Columns> of[Count]; };

  static constexpr int kOwnSlices = ceil_div(kPieceSlices, kWarps);  // the most that a warp has in a stage
  struct OwnSlices { Slice<Encoding::kPlanes> of[kOwnSlices]; };

  // A short task takes all of its weights into registers while it waits for x. Then only the MMAs follow the hand-off.
  static constexpr int kEights = ceil_div(Columns, 8), kPairs = ceil_div(kEights, 2);
  static constexpr bool kShort = kHeadersBytes == 0 && Count * kEights * kStagesPerRow * kOwnSlices <= kHeldSlices;
  struct Held { OwnSlices of[kShort ? Count * kPairs : 1][kShort ? kStagesPerRow : 1][2]; };

  MPK_DEVICE static Held hold(RingReader& ring, int width) {
    Held held = {};
    if constexpr (kShort) {
#pragma unroll
      for (int pair = 0; pair < Count * kPairs; ++pair)
#pragma unroll
        for (int stage = 0; stage < kStagesPerRow; ++stage)
#pragma unroll
          for (int half = 0; half < 2; ++half)
            if (const int first = pair % kPairs * 16 + half * 8; first < Columns && first < width)
              held.of[pair][stage][half] = take_slices(ring, stage, width - first);
    }
    return held;
  }

  template <int Rows>
  MPK_DEVICE static Products<Rows> run(const Held& held, RingReader& ring, const Tile<Rows, K>& x, int width, Encoding encoding = {}) {
    if constexpr (!kShort) return run(ring, x, width, encoding);
    auto& shared = scratch<Scratch<Rows>>();
    to_scratch(x, shared);
    float sums[kShort ? Count * kPairs : 1][4] = {};
#pragma unroll
    for (int stage = 0; stage < kStagesPerRow * kShort; ++stage)
#pragma unroll
      for (int n = 0; n < kOwnSlices; ++n) {
        if (!has_slice(stage, n)) continue;
        const Slice<4> b = slice_of_x(shared, stage * kPieceSlices + place_of(stage, n));
#pragma unroll
        for (int step = 0; step < 8; ++step)
#pragma unroll
          for (int pair = 0; pair < Count * kPairs; ++pair) {
            const OwnSlices(&own)[2] = held.of[pair][stage];
            add_products(sums[pair], encoding.decode(own[0].of[n]), encoding.decode(own[1].of[n]), b, step);
          }
      }
#pragma unroll
    for (int pair = 0; pair < Count * kPairs * kShort; ++pair)
      publish(sums[pair], shared, pair / kPairs, pair % kPairs * 16, pair % kPairs * 16 + 8 < Columns);
    sync_compute_warps();
    Products<Rows> products = {};
    add_warps(shared, products, 0, width);
    return products;
  }

  template <int Rows>
  MPK_DEVICE static Products<Rows> run(RingReader& ring, const Tile<Rows, K>& x, int width, Encoding encoding = {}) {
    static_assert(Rows <= 8);
    auto& shared = scratch<Scratch<Rows>>();
    to_scratch(x, shared);
    Slice<4> resident[kResident ? kStagesPerRow * kOwnSlices : 1] = {};
    if constexpr (kResident) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        if (chunk * kWarps + warp() < kSlices) resident[chunk] = slice_of_x(shared, chunk * kWarps + warp());
    }

    Products<Rows> products = {};
#pragma unroll 1
    for (int group = 0; group < Columns; group += kGroup) {
#pragma unroll 1
      for (int weight = 0; weight < Count; ++weight)
#pragma unroll 1
        for (int first = 0; first < least(width - group, kGroup); first += 16)
          multiply_rows(ring, encoding, shared, resident, weight, first, width - group - first);
      sync_compute_warps();
      add_warps(shared, products, group, width);
      if constexpr (Columns > kGroup) sync_compute_warps();
    }
    return products;
  }

 private:
  static constexpr bool kRegular = kPieceSlices % kWarps == 0 || kStagesPerRow == 1;  // slice s of a stage is warp s's
  // x stays in registers. Before Hopper, more than 2 chunks of it would spill.
  static constexpr bool kResident = kChunks <= (kBulkCopy ? 4 : 2) && kRegular;

  template <int Rows>
  struct alignas(16) Scratch {
    uint32_t x[kSlices][4][Rows][4][4];  // as B operands: [slice][plane][row][lane % 4][word]
    float sums[Count][Rows][kWarps][kGroup];
  };

  template <int Rows>
  MPK_DEVICE static Slice<4> slice_of_x(const Scratch<Rows>& shared, int index) {
    Slice<4> slice;
#pragma unroll
    for (int plane = 0; plane < 4; ++plane)
      slice.planes[plane] = *reinterpret_cast<const uint4*>(shared.x[index][plane][least(lane() / 4, Rows - 1)][lane() % 4]);
    return slice;
  }

  template <int Rows>
  MPK_DEVICE static void to_scratch(const Tile<Rows, K>& x, Scratch<Rows>& shared) {
    x.each_quad([&](int r, int q) {
      if (!x.holds(r, q, kSlices * kSlice)) return;
      auto* lanes = shared.x[x.kNarrow ? q : q * kWarps + warp()][lane() / 8][x.row(r)] + lane() % 2 * 2;
      const uint2 words = x.packed_quad(r, q);
      lanes[0][lane() / 2 % 4] = words.x, lanes[1][lane() / 2 % 4] = words.y;
    });
    if constexpr (Tile<Rows, K>::kNarrow) sync_compute_warps();
    else ptx::sync_warp();
  }

  // Where this warp's n-th slice lies in a stage.
  MPK_DEVICE static int place_of(int stage, int n) {
    return (kRegular ? warp() : (warp() - stage * kPieceSlices) & (kWarps - 1)) + n * kWarps;
  }

  MPK_DEVICE static bool has_slice(int stage, int n) {
    const int place = place_of(stage, n);
    return ((n + 1) * kWarps <= kPieceSlices || place < kPieceSlices) &&
           (kSlices % kPieceSlices == 0 || stage * kPieceSlices + place < kSlices);
  }

  MPK_DEVICE static OwnSlices take_slices(RingReader& ring, int stage, int count) {
    const char* fetched = ring.take();
    if constexpr (Encoding::kByMatrices) ptx::sync_warp();
    OwnSlices slices = {};
    uint32_t digest = 0;
#pragma unroll
    for (int n = 0; n < kOwnSlices; ++n) {
      if (has_slice(stage, n)) slices.of[n] = read_slice(fetched, place_of(stage, n), stage * kPieceSlices + place_of(stage, n), count);
      digest |= slices.of[n].digest();
    }
    ring.release_after(digest);
    return slices;
  }

  // This warp's chain for the next 16 weight rows, of which the first `count` exist.
  template <int Rows>
  MPK_DEVICE static void multiply_rows(RingReader& ring, Encoding encoding, Scratch<Rows>& shared, const Slice<4>* resident,
                                       int weight, int first, int count) {
    const bool paired = Columns > 8 && count > 8;
    float sums[4] = {};
#pragma unroll(kResident ? kStagesPerRow : 1)
    for (int stage = 0; stage < kStagesPerRow; ++stage) {
      const OwnSlices upper = take_slices(ring, stage, count), lower = paired ? take_slices(ring, stage, count - 8) : OwnSlices{};
#pragma unroll
      for (int n = 0; n < kOwnSlices; ++n) {
        if (!has_slice(stage, n)) continue;
        const Slice<4> x = kResident ? resident[stage * kOwnSlices + n] : slice_of_x(shared, stage * kPieceSlices + place_of(stage, n));
        const Slice<4> a = encoding.decode(upper.of[n]), b = Columns > 8 ? encoding.decode(lower.of[n]) : Slice<4>{};
#pragma unroll
        for (int step = 0; step < 8; ++step) add_products(sums, a, b, x, step);
      }
    }
    publish(sums, shared, weight, first, paired);
  }

  // The MMA for elements 16 step to 16 step + 15 of a slice.
  MPK_DEVICE static void add_products(float (&sums)[4], const Slice<4>& upper, const Slice<4>& lower, const Slice<4>& x, int step) {
    const uint4 u = upper.planes[step / 2], l = lower.planes[step / 2], v = x.planes[step / 2];
    if (step % 2 == 0) ptx::mma(sums, {u.x, l.x, u.y, l.y}, {v.x, v.y});
    else ptx::mma(sums, {u.z, l.z, u.w, l.w}, {v.z, v.w});
  }

  template <int Rows>
  MPK_DEVICE static void publish(const float (&sums)[4], Scratch<Rows>& shared, int weight, int first, bool paired) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (const int row = lane() % 4 * 2 + i % 2; row < Rows && (i < 2 || paired))
        shared.sums[weight][row][warp()][first + i / 2 * 8 + lane() / 4] = sums[i];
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
        product.set_quad(r, q, add_chains<Splits>([&](int s) {
          return *reinterpret_cast<const float4*>(&shared.sums[weight][product.row(r)][s][column]);
        }));
      });
    }
  }
};

}  // namespace mpk
