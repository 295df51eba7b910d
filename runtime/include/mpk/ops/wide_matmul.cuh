// Matmul's products, bit for bit, for up to 128 rows of x. Weights are the 64-row operand of a warpgroup's MMA, and
// the rows of x its N, so a weight is read from shared memory once for all rows.
//
// A step takes 64 elements of K. A stage holds that much of 128 outputs, 64 for each warpgroup, and the compute
// warps copy that much of x into the scratch space, some steps ahead. Chains run one after another. With Parts,
// a task takes only one part of the chains, so that its outputs can be that many more, and x is read less often.
#pragma once
#include <mpk/core/transfer.cuh>
#include <mpk/ops/matmul.cuh>

namespace mpk {

template <int Rows, int Columns, int K, int Count, int Parts = 1>
class WideMatmul {
  using Format = Matmul<Columns, K, Count>;
  static constexpr int kDepth = 64, kLineBytes = 2 * kDepth, kStageOutputs = 128, kTileBytes = 64 * kLineBytes;
  static constexpr int kN = Rows <= 16 ? 16 : Rows <= 32 ? 32 : Rows <= 64 ? 64 : 128;
  static constexpr int kOutputs = Count * Columns, kTiles = ceil_div(kOutputs, kStageOutputs);
  static constexpr int kAhead = least(kWideInputBytes / (kN * kLineBytes), 8);
  static_assert(K % kDepth == 0 && Columns % 4 == 0 && Rows <= kN && kN * kTiles <= 128 && kWarps == 8);
  static_assert(2 * kTileBytes + 512 <= kStageBytes && kStageBytes % 512 == 0);

  // The steps of one part, in the order of the sum.
  struct Steps {
    int chain, end, k;

    MPK_DEVICE explicit Steps(int part) : chain(part * (kWarps / Parts)), end(chain + kWarps / Parts), k(chain * kSlice) {}
    MPK_DEVICE bool done() const { return chain == end || (K < kChunk && k >= K); }

    // True at the end of a chain.
    MPK_DEVICE bool advance() {
      k += k % kSlice ? kChunk - kDepth : kDepth;
      if (k < K) return false;
      k = ++chain * kSlice;
      return true;
    }
  };

 public:
  using Products = typename Format::template Products<Rows>;

  template <class Fetcher>
  MPK_DEVICE static void fetch(Fetcher& fetcher, const typename Format::Weight (&weights)[Count], int pitch_bytes, int width,
                               int part = 0) {
    constexpr int kInFlight = least(kStages, ceil_div(kStagesInFlight * kTiles * kStageOutputs, kOutputs));
    const int line = lane() / 8;
    const char* firsts[Count];
#pragma unroll
    for (int n = 0; n < Count; ++n) firsts[n] = weights[n].piece(0, line, pitch_bytes, lane() % 8 * 16, 0);
#pragma unroll 1
    for (Steps step(part); !step.done(); step.advance())
#pragma unroll
      for (int first = 0; first < kOutputs; first += kStageOutputs)
        fetcher.fill(kInFlight, [&](char* stage, uint64_t* landed) {
          const int end = least(kOutputs, first + kStageOutputs);
          const auto copy = [&](int output, const char* from) {
            char* to = swizzled(aligned(stage) + (output - first) / 8 * 1024, output % 8 + line, lane() % 8);
            ptx::copy_async_streaming(to, from + 2 * step.k + int64_t(output % Columns) * pitch_bytes);
          };
          if (width == Columns) {  // a test for each copy would halve the loader's speed
#pragma unroll
            for (int output = first; output < end; output += 4) copy(output, firsts[output / Columns]);
          } else {
#pragma unroll
            for (int output = first; output < end; output += 4)
              if (output % Columns + line < width) copy(output, firsts[output / Columns]);
          }
          ptx::barrier_arrive_after_copies(landed);
        });
  }

  MPK_DEVICE static Products run(RingReader& ring, Strided<const bf16> x, int width, int part = 0) {
    char* inputs = aligned(scratch<Scratch>().bytes);
    Steps ahead(part);
    const auto request = [&](int place) {
      if (!ahead.done()) copy_x(x, ahead.k, inputs + place * kN * kLineBytes), ahead.advance();
      ptx::commit_copies();
    };
#pragma unroll 1
    for (int place = 0; place < kAhead - 1; ++place) request(place);

    float totals[kTiles][kN / 2] = {}, chains[kTiles][kN / 2] = {};
    int place = 0;
#pragma unroll 1
    for (Steps step(part); !step.done(); place = (place + 1) % kAhead) {
      ptx::await_groups_of_copies<kAhead - 2>();
      ptx::fence_before_warpgroup_mma();
      sync_compute_warps();  // all of this step's x has landed, and the last step's is free
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const char* weights = aligned(ring.take()) + warp() / 4 * kTileBytes;
        ptx::fence_before_warpgroup_mma();
        ptx::sync_warp();
        // A warpgroup with no outputs multiplies whatever the stage holds. A branch would cost more.
        ptx::start_warpgroup_mma(chains[tile], weights, inputs + place * kN * kLineBytes);
        if (tile == 0) request((place + kAhead - 1) % kAhead);
        ptx::finish_warpgroup_mma(chains[tile]);
        ring.release_after(0);
      }
      if (!step.advance()) continue;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
#pragma unroll
        for (int i = 0; i < kN / 2; ++i) totals[tile][i] += chains[tile][i], chains[tile][i] = 0;
    }
    return as_tiles(totals, width);
  }

 private:
  static constexpr int kPitch = round_up(kOutputs, 16) + 4;  // a warp's stores fall on different banks

  union Scratch {
    char bytes[kAhead * kN * kLineBytes + 512];
    float sums[Rows][kPitch];
  };

  // The swizzle repeats every 1,024 bytes of the address.
  MPK_DEVICE static char* aligned(char* memory) { return memory + ((memory - ptx::shared_memory()) & 512); }

  MPK_DEVICE static char* swizzled(char* tile, int line, int piece) { return tile + line * kLineBytes + (piece ^ line % 8) * 16; }

  MPK_DEVICE static void copy_x(Strided<const bf16> x, int k, char* to) {
    const int own = ptx::thread_index() / 8, piece = ptx::thread_index() % 8;
#pragma unroll
    for (int first = 0; first < Rows; first += kThreads / 8)
      if (first + own < Rows) ptx::copy_async(swizzled(to + first * kLineBytes, own, piece), x(first + own) + k + piece * 8);
  }

  MPK_DEVICE static Products as_tiles(const float (&totals)[kTiles][kN / 2], int width) {
    auto& sums = scratch<Scratch>().sums;
    sync_compute_warps();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
#pragma unroll
      for (int i = 0; i < kN / 2; ++i) {
        const int row = i / 4 * 8 + lane() % 4 * 2 + i % 2;
        const int output = tile * kStageOutputs + warp() * 16 + i / 2 % 2 * 8 + lane() / 4;
        if (row < Rows && output < kOutputs) sums[row][output] = totals[tile][i];
      }
    sync_compute_warps();
    Products products = {};
#pragma unroll
    for (int weight = 0; weight < Count; ++weight) {
      auto& product = products.of[weight];
      product.width = width;
      product.each_quad([&](int r, int q) {
        if (product.holds(r, q, width))
          product.set_quad(r, q, *reinterpret_cast<const float4*>(&sums[product.row(r)][weight * Columns + product.column(q)]));
      });
    }
    return products;
  }
};

}  // namespace mpk
