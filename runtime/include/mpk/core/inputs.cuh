// The input of a wide matmul. It passes through a ring of its own in the scratch space, a box at a time.
//
// Unlike weights it cannot be fetched ahead of the task's events. So the compute warps, once they have waited for
// those, hand the feeder an order, and it keeps that ring full while they multiply.
//
// With many rows, L2 cannot deliver boxes as fast as the tensor cores take them. So a pair of workers whose tasks have
// the same input take turns to copy a box, and each copy lands in both.
#pragma once
#include <mpk/core/ring.cuh>

namespace mpk {

// The boxes along K of some chains of a sum, in the order of that sum: see matmul.cuh.
struct Chains {
  int first, count, k;

  // How many boxes a chain has.
  MPK_DEVICE int length(int chain) const {
    constexpr int kRound = kWarps * kSlice;
    const int rest = k % kRound - chain * kSlice;
    return (k / kRound * kSlice + (k % kRound && rest > 0 ? least(rest, kSlice) : 0)) / kBoxColumns;
  }

  struct Place { int chain, column; };
  MPK_DEVICE Place start() const { return {first, first * kSlice}; }
  MPK_DEVICE bool holds(Place at) const { return at.chain < first + count && at.column < k; }

  MPK_DEVICE Place after(Place at) const {
    const int column = at.column + (at.column % kSlice ? kWarps * kSlice - kBoxColumns : kBoxColumns);
    return column < k ? Place{at.chain, column} : Place{at.chain + 1, (at.chain + 1) * kSlice};
  }

  // Calls `visit` with the first column of each box.
  template <class Visit>
  MPK_DEVICE void each_box(Visit visit) const {
#pragma unroll 1
    for (Place at = start(); holds(at); at = after(at)) visit(at.column);
  }
};
static_assert(kSlice == 2 * kBoxColumns);

struct InputOrder {
  Boxes input[1];
  Chains chains;
  int lines, stages;
};

struct InputControl {
  uint64_t ordered, partner_ready, landed[kInputStages], released[kInputStages];
  InputOrder order;
  int partners_last_word;
};
static_assert(!kWide || sizeof(Control) + sizeof(InputControl) <= kControlBytes);

MPK_DEVICE InputControl& input_control() {
  return reinterpret_cast<InputControl*>(reinterpret_cast<char*>(&control()) + kControlBytes)[-1];
}

MPK_DEVICE char* input_stage(int index, int lines) { return aligned_for_boxes(ring_stage(kStages)) + index * lines * kLineBytes; }

// Before the barrier that starts the block.
MPK_DEVICE void prepare_inputs(const Launch& launch) {
  InputControl& shared = input_control();
  if (const int index = ptx::thread_index(); index < kInputStages) {
    if (index == 0) ptx::barrier_init(&shared.ordered, 1), ptx::barrier_init(&shared.partner_ready, 1), shared.partners_last_word = 0;
    ptx::barrier_init(&shared.landed[index], kLoaderIsWarp ? 32 : 1);
    ptx::barrier_init(&shared.released[index], kWarps);
    if constexpr (kBulkCopy) ptx::fence_shared_before_bulk();
  }
  if constexpr (kBulkCopy)
    for (int map = ptx::thread_index(); map < kTensorMaps; map += kBlockThreads) ptx::acquire_tensor_map(launch.tensor_maps + map);
}

// A compute warp's end of the input's ring. Every warp must take all of the boxes, and the scratch space must be free.
template <int Lines, int Stages>
class InputReader {
 public:
  static constexpr int kBytes = Stages * Lines * kLineBytes + 512;
  static_assert(Lines % 8 == 0 && Stages <= kInputStages && kBytes <= kScratchBytes);

  MPK_DEVICE InputReader(RingReader& ring, Boxes input, Chains chains) : parities(ring.input_parities) {
    if (ptx::thread_index() != 0) return;
    input_control().order = {{input}, chains, Lines, Stages};
    ptx::barrier_arrive(&input_control().ordered);
  }

  MPK_DEVICE Lease lease() {
    InputControl& shared = input_control();
    wait_without_call(kSiteLoader, [&] { return ptx::barrier_passed(&shared.landed[next], parities >> next & 1); });
    const Lease lease = {input_stage(next, Lines), &shared.released[next]};
    parities ^= 1 << next;
    next = next + 1 == Stages ? 0 : next + 1;
    return lease;
  }

 private:
  uint32_t& parities;
  int next = 0;
};

// It is a thread or a warp, as the loader is.
class Feeder : StoppableWaits {
 public:
  // Serves orders until the block stops.
  MPK_DEVICE void run() {
    for (uint32_t orders = 0; wait([&] { return ptx::barrier_passed(&shared.ordered, orders & 1); }); ++orders) {
      const InputOrder order = shared.order;
      // After a fault the compute warps wait for nothing, so they may have been writing their next order.
      if (!wait([] { return !stopping(); })) break;
      if constexpr (kBulkCopy) ptx::fence_before_bulk(), ptx::fence_shared_before_bulk();
      int next = 0;
      order.chains.each_box([&](int k) {
        if (!wait([&] { return ptx::barrier_passed(&shared.released[next], ~parities >> next & 1); })) return;
        char* stage = input_stage(next, order.lines);
        if (!kPairs || !order.input->paired) copy_boxes(stage, order.input, k, order.lines, false, &shared.landed[next]);
        else if (!take_turn(stage, order, k, next)) return;
        parities ^= 1 << next;
        next = next + 1 == order.stages ? 0 : next + 1;
      });
    }
    finish();
  }

 private:
  // One of the pair says that its stage is free, and the other then copies.
  MPK_DEVICE bool take_turn(char* stage, const InputOrder& order, int k, int index) {
    if constexpr (kPairs) {
      const bool copies = (turns ^ ptx::block_index()) & 1;
      const auto ready = [&] {
        if (ptx::barrier_passed(&shared.partner_ready, turns >> 1 & 1)) return true;
        if (ptx::load_from_partners_store(&shared.partners_last_word)) stop_block();  // only a fault ends it so early
        return false;
      };
      if (copies && !wait(ready)) return false;
      ptx::barrier_arrive_expecting(&shared.landed[index], order.lines * kLineBytes);
      if (copies) ptx::copy_box_to_pair(stage, order.input->map, order.input->column + k, order.input->row, &shared.landed[index]);
      else ptx::barrier_arrive_at_partner(&shared.partner_ready), offered = index;
      ++turns;
    }
    return true;
  }

  // A block must not end while a copy or a signal is on its way to it. The last word says how many turns were taken.
  MPK_DEVICE void finish() {
    if constexpr (kPairs) {
      ptx::store_at_partner(&shared.partners_last_word, turns << 1 | 1);
      uint32_t word;
      while (!(word = ptx::load_from_partners_store(&shared.partners_last_word))) ptx::spin();
      if (word == ((turns - 1) << 1 | 1)) parities ^= 1 << offered;  // the partner stopped before it made that copy
    }
    for (int index = 0; index < kInputStages; ++index)
      while (!ptx::barrier_passed(&shared.landed[index], ~parities >> index & 1)) ptx::spin();
  }

  InputControl& shared = input_control();
  uint32_t parities = 0;  // orders differ in their stages, so each stage has its own
  uint32_t turns = 0;
  int offered = 0;
};

}  // namespace mpk
