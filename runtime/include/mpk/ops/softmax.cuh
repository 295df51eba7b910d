// Attention's one order of sums, which gives a row the same bits alone, in a batch and in a prompt. Scores are in base 2.
//
// A stripe takes its spans in order. For each it finds the new peak, fades its sums, and adds the blocks' values and
// weights with one MMA after another. Its average is rounded to bfloat16, and the stripes are then merged in order.
// Positions that a row does not see have weight 0, and change no bit whether they are added or left out.
#pragma once
#include <mpk/core/transfer.cuh>

namespace mpk {

constexpr float kNoPeak = -1e30f;        // finite, so that a span of which a row sees nothing gives no NaN
constexpr uint32_t kOnes = 0x3f803f80u;  // as a factor of an MMA, they add up the weights

// Rounded by itself: a compiler may fuse a plain product with the next addition in one kernel, and not in another.
MPK_DEVICE float scaled(float dot, float scale) { return fmaf(dot, scale, 0); }

MPK_DEVICE float inverse_or_zero(float total) { return total > 0 ? ptx::divide(1, total) : 0; }

// The running merge of one head's stripes.
struct Merge {
  float peak = kNoPeak, total = 0, old_share, new_share;

  // Begins the next stripe.
  MPK_DEVICE void weigh(float log_weight) {
    const float lesser = ptx::exp2(-fabsf(log_weight - peak));
    const bool rises = log_weight > peak;
    old_share = rises ? lesser : 1, new_share = rises ? 1 : lesser, peak = fmaxf(peak, log_weight);
    total = add(total, 1);
  }

  MPK_DEVICE float add(float sum, float average) const { return fmaf(sum, old_share, average * new_share); }
  MPK_DEVICE float finish(float sum) const { return sum * inverse_or_zero(total); }
};

template <int Heads, int Size>
class MergedHeads {
  using Result = Tile<Heads, Size>;

 public:
  // `average(head, column)` gives a quad of the next stripe.
  template <class Average, class LogWeight>
  MPK_DEVICE void add(Average average, LogWeight log_weight) {
    Result::each_quad([&](int r, int q) {
      if (!Result::holds(r, q, Size)) return;
      Merge& merge = merges[r];
      if (q == 0) merge.weigh(log_weight(Result::row(r)));
      const float4 sum = sums.quad(r, q), v = average(Result::row(r), Result::column(q));
      sums.set_quad(r, q, {merge.add(sum.x, v.x), merge.add(sum.y, v.y), merge.add(sum.z, v.z), merge.add(sum.w, v.w)});
    });
  }

  MPK_DEVICE Result tile() const {
    Result result;
    result.width = Size;
    result.each([&](int r, int q, int e) { result.values[r][q][e] = merges[r].finish(sums.values[r][q][e]); });
    return result;
  }

 private:
  Merge merges[Result::kOwnRows];
  Result sums = {};
};

// Joins the stripes' averages, one in each row, by their log weights.
template <int Stripes, int Size>
MPK_DEVICE Tile<1, Size> merge_stripes(const Tile<Stripes, Size>& averages, const Tile<Stripes, 1>& log_weights) {
  struct alignas(16) Parts { float averages[Stripes][round_up(Size, 4)], log_weights[Stripes]; };
  auto& parts = scratch<Parts>();
  averages.each_quad([&](int r, int q) {
    if (!averages.holds(r, q, Size)) return;
    write_quad(&parts.averages[averages.row(r)][averages.column(q)], averages.quad(r, q));
    if (averages.column(q) == 0) parts.log_weights[averages.row(r)] = log_weights.values[r][0][0];
  });
  sync_compute_warps();
  MergedHeads<1, Size> merged;
  if (Tile<1, Size>::holds(0, 0, Size)) {
#pragma unroll
    for (int stripe = 0; stripe < Stripes; ++stripe)
      merged.add([&](int, int column) { return read_quad(&parts.averages[stripe][column]); },
                 [&](int) { return parts.log_weights[stripe]; });
  }
  return merged.tile();
}

// merge_stripes for several heads, whose stripes lie side by side in memory.
template <int Heads, int Size, int Stripes>
MPK_DEVICE Tile<Heads, Size> merge_heads(Strided<const bf16> averages, Strided<const float> log_weights) {
  MergedHeads<Heads, Size> merged;
  if (Tile<Heads, Size>::holds(0, 0, Size)) {
#pragma unroll
    for (int stripe = 0; stripe < Stripes; ++stripe)
      merged.add([&](int head, int column) { return widen(read_quad(averages(head) + stripe * Size + column)); },
                 [&](int head) { return log_weights(head)[stripe]; });
  }
  return merged.tile();
}

}  // namespace mpk
