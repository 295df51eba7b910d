// The ring of shared-memory stages. The loader fills stages in the order in which the compute warps
// take them, and runs ahead of them across task boundaries: weights depend on no activation.
#pragma once
#include <mpk/core/boxes.cuh>
#include <mpk/core/warpgroup_mma.cuh>

namespace mpk {

struct StagePair { int first, second; };

struct RingCursor {
  int index = 0;
  uint32_t parity = 0;

  MPK_DEVICE void advance() {
    if (++index == kStages) index = 0, parity ^= 1;
  }
};

// A stage that a warp has taken, and may hold while it takes the next.
struct Lease {
  int stage_at, barrier_at;  // offsets, since a pointer that outlives a turn of a loop takes 64 bits

  Lease() = default;
  MPK_DEVICE Lease(char* stage, uint64_t* released)
      : stage_at(ptx::shared_offset(stage)), barrier_at(ptx::shared_offset(released)) {}
  MPK_DEVICE char* bytes() const { return ptx::shared_memory() + stage_at; }
  MPK_DEVICE uint64_t* released() const { return reinterpret_cast<uint64_t*>(ptx::shared_memory() + barrier_at); }
};

// For stages that only a warpgroup's MMA has read, once that has finished.
template <class... Leases>
MPK_DEVICE void release_after_mma(const Leases&... leases) {
  ptx::fence_after_warpgroup_mma();
  ptx::sync_warp();
  if (lane() == 0) (ptx::barrier_arrive(leases.released()), ...);
}

// A compute warp's end of the ring. Every warp takes and releases every stage.
class RingReader {
 public:
  uint32_t input_parities = 0;  // a bit for each stage of the input's ring, which InputReader keeps here between tasks

  MPK_DEVICE Lease lease() {
    wait_without_call(kSiteLoader, [&] { return ptx::barrier_passed(&control().landed[next.index], next.parity); });
    const Lease lease = {ring_stage(next.index), &control().released[next.index]};
    next.advance();
    return lease;
  }

  MPK_DEVICE char* take() {
    wait_until(kSiteLoader, [&] { return ptx::barrier_passed(&control().landed[next.index], next.parity); });
    return ring_stage(next.index);
  }

  // A read of the stage can be queued behind global loads, and the signal must not overtake it.
  MPK_DEVICE void release() {
    if constexpr (kBulkCopy) ptx::fence_shared_before_bulk();
    release_after(0);
  }

  // Cheaper than the fence: the signal's address depends on `word`, which must depend on every read.
  MPK_DEVICE void release_after(uint32_t word) {
    ptx::sync_warp();
    if (lane() == 0) ptx::barrier_arrive(&control().released[next.index + (word & zero())]);
    next.advance();
  }

  // Takes the next two stages with one wait. Unless there are `two`, both are the next.
  MPK_DEVICE StagePair take_pair(bool two) {
    RingCursor second = next;
    if (two) second.advance();
    const auto landed = [](RingCursor stage) { return ptx::barrier_passed(&control().landed[stage.index], stage.parity); };
    wait_until(kSiteLoader, [&] { return bool(landed(next) & landed(second)); });
    const StagePair pair = {next.index, second.index};
    next = second, next.advance();
    return pair;
  }

  MPK_DEVICE void release(StagePair pair) {
    if constexpr (kBulkCopy) ptx::fence_shared_before_bulk();
    release_after(0, pair);
  }

  MPK_DEVICE void release_after(uint32_t word, StagePair pair) {
    ptx::sync_warp();
    if (const int own = lane(); own == 0 || (own == 1 && pair.second != pair.first))
      ptx::barrier_arrive(&control().released[(own ? pair.second : pair.first) + (word & zero())]);
  }

 private:
  // One that no compiler can see through.
  MPK_DEVICE uint32_t zero() const { return kCrowded ? control().launch.patience_ms < 0 : kept_zero; }

  RingCursor next;
  uint32_t kept_zero = control().launch.patience_ms < 0;
};

// The compute warps' waits are bounded and they stop the block as they leave, so these are too.
class StoppableWaits {
 public:
  template <class Ready>
  MPK_DEVICE bool wait(Ready ready) {
    while (!stopped && !ready()) {
      stopped = stopping();
      ptx::spin();
    }
    if constexpr (kLoaderIsWarp) stopped = ptx::any(stopped);
    return !stopped;
  }

  MPK_DEVICE bool goes_on() const { return !stopped; }

 protected:
  bool stopped = false;
};

// With bulk copies the loader is one thread, and without them a warp.
class Loader : public StoppableWaits {
 public:
  int step = 0;
  uint32_t epoch = control().launch.epoch;

  // Fills the next stage with `count` pieces of `bytes` each, `pitch` apart. Piece n comes from `source(n)`.
  // `in_flight` bounds the stages on their way: a longer queue only delays the hand-offs behind it.
  template <int MostPieces, class Source>
  MPK_DEVICE void fetch(int count, int bytes, int pitch, int in_flight, Source source) {
    const char* from[MostPieces];
#pragma unroll
    for (int piece = 0; piece < MostPieces; ++piece) from[piece] = piece < count ? source(piece) : nullptr;
    fill(in_flight, [&](char* stage, uint64_t* landed) {
      if constexpr (kBulkCopy) {
        ptx::barrier_arrive_expecting(landed, count * bytes);
#pragma unroll
        for (int piece = 0; piece < MostPieces; ++piece)
          if (piece < count) ptx::copy_bulk(stage + piece * pitch, from[piece], bytes, landed);
      } else {
#pragma unroll 1
        for (int at = lane() * 16; at < bytes; at += 32 * 16)
#pragma unroll
          for (int piece = 0; piece < MostPieces; ++piece)
            if (piece < count) ptx::copy_async(stage + piece * pitch + at, from[piece] + at);
        ptx::barrier_arrive_after_copies(landed);
      }
    });
  }

  // Fills the next stage as `copy_boxes` does.
  template <int Count>
  MPK_DEVICE void fetch_boxes(const Boxes (&regions)[Count], int k, int lines, bool once, int in_flight) {
    fill(in_flight, [&](char* stage, uint64_t* landed) { copy_boxes(aligned_for_boxes(stage), regions, k, lines, once, landed); });
  }

  // Waits for the next stage to be free, or else for the memory to have time for so many more bytes. True for the latter.
  MPK_DEVICE bool may_prefetch(uint32_t bytes) {
    const auto is_free = [&] { return ptx::barrier_passed_now(&control().released[next.index], next.parity ^ 1); };
    if (stopped || is_free()) return false;
    drain_to(1);
    const uint32_t pause = bytes * 1000 / kScoutBytesPerMicrosecond;
    while (uint32_t(ptx::nanoseconds()) - last_prefetch < pause)
      if (is_free()) return false;
    last_prefetch = ptx::nanoseconds();
    return true;
  }

  // Once the next stage is free, `copy(stage, landed)` starts the copies into it. Each thread arrives at that barrier.
  template <class Copy>
  MPK_DEVICE void fill(int in_flight, Copy copy) {
    if (!wait([&] { return ptx::barrier_passed(&control().released[next.index], next.parity ^ 1); })) return;
    drain_to(least(in_flight + (unscouted ? kUnscoutedStages : 0), kStages) - 1);
    copy(ring_stage(next.index), &control().landed[next.index]);
    next.advance();
    ++pending, requested += !unscouted;
    if constexpr (kScoutStages > 0) ptx::store_shared_relaxed(&control().stages_requested, requested);
  }

  // Waits until the compute warps have begun `count` steps; false if they stop first.
  MPK_DEVICE bool await_steps(int count) {
    return wait([&] { return ptx::load_shared_acquire(&control().steps_begun) >= count; });
  }

  // Waits for this step's positions, and for the keys and values that the last step wrote.
  MPK_DEVICE bool await_cache() {
    if (cache_steps <= step && await_steps(step + 1)) {
      if constexpr (kBulkCopy) ptx::fence_before_bulk();
      cache_steps = step + 1;
    }
    return !stopped;
  }

  // The loader is also its worker's local scheduler, since it knows when there is room for more work.
  // Claims the next of a grid's `count` tasks for the compute warps; `count` or more if none is left.
  MPK_DEVICE int claim(uint32_t* counter, int count) {
    // In every step, every worker also makes one claim that fails.
    return claim_by([&] { return ptx::increment(counter) - epoch * (count + kWorkers); }, count);
  }

  template <class Draw>
  MPK_DEVICE int claim_by(Draw draw, int count) {
    Control& shared = control();
    const int made = shared.claims_made;
    if (!await_cache() || !wait([&] { return made - ptx::load_shared_acquire(&shared.claims_taken) < kClaims; })) return count;
    if (!kLoaderIsWarp || lane() == 0) {
      shared.claims[made & (kClaims - 1)] = draw();
      ptx::store_shared_release(&shared.claims_made, made + 1);
    }
    if constexpr (kLoaderIsWarp) ptx::sync_warp();
    const int task = shared.claims[made & (kClaims - 1)];
    unscouted = kScoutStages > 0 && task < count;
    return task;
  }

  // Runs `fetch(*this)` for stages that depend on what this step computes, and so are hidden from the scout.
  template <class Fetch>
  MPK_DEVICE void unforeseen(Fetch fetch) {
    unscouted = kScoutStages > 0;
    fetch(*this);
    unscouted = false;
  }

  // Gives up running ahead: waits for the next announce_inputs().
  MPK_DEVICE void await_inputs() {
    ++tasks;
    wait([&] { return ptx::load_shared_acquire(&control().tasks_ready) >= tasks; });
  }

  MPK_DEVICE void finish_step() {
    if constexpr (kLoaderIsWarp) ptx::sync_warp();
    ++step, ++epoch;
    if (!kLoaderIsWarp || lane() == 0) ptx::store_shared_release(&control().steps_fetched, step);
  }

  // A block must not end while a copy into its shared memory is on its way.
  MPK_DEVICE void finish() { drain_to(0); }

 private:
  MPK_DEVICE void drain_to(int most) {
    for (; pending > most; --pending, oldest.advance())
      while (!ptx::barrier_passed(&control().landed[oldest.index], oldest.parity)) ptx::spin();
  }

  // The scout cannot know what will be claimed or chosen, so such stages come from further away, and need a longer queue.
  static constexpr int kUnscoutedStages = 2;

  bool unscouted = false;
  RingCursor next, oldest;
  int pending = 0, tasks = 0, cache_steps = 0;
  uint32_t requested = 0, last_prefetch = 0;
};

}  // namespace mpk
