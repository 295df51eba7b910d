// One thread block: its warps' roles, its shared memory, and the watchdog that bounds its waits.
// The printed kernel defines the k-constants and Launch before it includes any header.
#pragma once
#include <mpk/core/ptx.cuh>

namespace mpk {

struct bf16 { uint16_t bits; };

// For bulk copies on a GPU, the driver's own form fills all of it.
struct TensorMap {
  struct Matrix {
    const char* first;
    int64_t rows, pitch_bytes, box_rows;
  } matrix;
  char rest[128 - sizeof(Matrix)];
};

// Warps 0 to kWarps - 1 compute. After them come the loader, the scout, any remote scheduler, and in a wide step the feeder.
constexpr int kThreads = kWarps * 32;
constexpr int kLoaderWarp = kWarps, kSchedulerWarp = kWarps + 2, kFeederWarp = kWarps + 3;
constexpr int kBlockThreads = kThreads + (kWide ? 128 : kRemoteSchedulers ? 96 : 64);

MPK_DEVICE constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
MPK_DEVICE constexpr int round_up(int count, int size) { return ceil_div(count, size) * size; }
MPK_DEVICE constexpr int least(int a, int b) { return a < b ? a : b; }

template <int... Values>
MPK_DEVICE int nth(int n) {
  int chosen = 0;
  ((chosen = n-- == 0 ? Values : chosen), ...);
  return chosen;
}

MPK_DEVICE int lane() { return ptx::thread_index() & 31; }
MPK_DEVICE int warp() { return ptx::thread_index() >> 5; }
MPK_DEVICE void sync_compute_warps() { ptx::sync_threads<1, kThreads>(); }

// How many tasks a local scheduler may have claimed that the compute warps have not begun.
constexpr int kClaims = 2;

// Neighbouring rows of one segment, which attend together.
struct Piece {
  static constexpr int kFar = (1 << 13) - 1;
  uint32_t first : 11, rows : 8, fresh_before : 13;  // the positions before its own that the same step writes, up to kFar

  MPK_DEVICE int first_fresh(int position) const { return fresh_before == kFar ? 0 : position - fresh_before; }
};

struct Control {
  uint64_t landed[kStages], released[kStages];
  Launch launch;
  int stopping;  // once set, every wait in this block returns at once
  int steps_begun, steps_fetched, tasks_ready, stages_requested;
  int steps_granted;  // the last step after which some row goes on
  int claims[kClaims], claims_made, claims_taken, claimed;
  int token[kRows], position[kRows], slot[kRows];
  int piece_count;
  Piece pieces[kPieceRows > 0 ? kRows : 1];
  int worker;
};
static_assert(sizeof(Control) <= kControlBytes);

MPK_DEVICE char* ring_stage(int index) { return ptx::shared_memory() + index * kStageBytes; }

// Every task may use the scratch space from its start to its end.
template <class Layout>
MPK_DEVICE Layout& scratch() {
  static_assert(sizeof(Layout) <= kScratchBytes);
  return *reinterpret_cast<Layout*>(ring_stage(kStages));
}

MPK_DEVICE Control& control() { return *reinterpret_cast<Control*>(ring_stage(kStages) + kScratchBytes); }
MPK_DEVICE bool stopping() { return ptx::load_shared_acquire(&control().stopping); }
MPK_DEVICE void stop_block() { ptx::store_shared_release(&control().stopping, 1); }

MPK_DEVICE void report_fault(const Launch& launch, uint32_t site) {
  ptx::store_release(launch.faults + 1 + ptx::block_index(), site);
  ptx::store_release(launch.faults, 1);
}

MPK_DEVICE bool start_block(const Launch& launch) {
  if (!ptx::shared_memory_is_in_place()) {
    report_fault(launch, kSiteStart);
    return false;
  }
  Control& shared = control();
  if (ptx::thread_index() < kStages) {
    ptx::barrier_init(&shared.landed[ptx::thread_index()], kLoaderIsWarp ? 32 : 1);
    ptx::barrier_init(&shared.released[ptx::thread_index()], kWarps);
    if constexpr (kBulkCopy) ptx::fence_shared_before_bulk();
  }
  if (ptx::thread_index() == 0) {
    shared.launch = launch;
    if constexpr (kCrowded) shared.worker = ptx::block_index();
    shared.stopping = shared.steps_begun = shared.steps_fetched = shared.tasks_ready = shared.stages_requested = 0;
    shared.steps_granted = shared.claims_made = shared.claims_taken = 0;
  }
  ptx::sync_threads<0, kBlockThreads>();
  return true;
}

// Looks at a wait that began at `since` (0 on the first look), and stops the block if it is hopeless.
// Times are in units of 2^20 ns, about a millisecond.
MPK_DEVICE uint32_t watch(uint32_t site, uint32_t since) {
  const Launch& launch = control().launch;
  const uint32_t now = uint32_t(ptx::nanoseconds() >> 20) | 1;
  if (since == 0) return now;
  const uint32_t waited = now - since;
  if (waited < 4) return since;
  // A warp that waits for the loader is only held up by another, which should be the one to report.
  // A cancellation is heeded only between steps: a step that is cut short would leave garbage in the cache.
  const bool hopeless = site == kSiteLoader ? waited > 2 * launch.patience_ms
                                            : waited > launch.patience_ms || ptx::load_acquire(launch.faults);
  if (hopeless) {
    report_fault(launch, site);
    stop_block();
  }
  return since;
}

MPK_COLD uint32_t watchdog(uint32_t site, uint32_t since) { return watch(site, since); }

// Spins until `ready()`. After a fault it returns early, and the step runs to its end on meaningless
// values: no thread leaves a barrier short, and no address depends on those values.
template <class Ready>
MPK_DEVICE void wait_until(uint32_t site, Ready ready) {
  uint32_t spins = 0, since = 0;
  while (!ready() && !stopping()) {
    ptx::spin();
    if (++spins % 64 == 0) since = watchdog(site, since);
  }
}

// The same, for use while a warpgroup's MMA runs: ptxas finishes every MMA at once if a call could come between.
template <class Ready>
MPK_DEVICE void wait_without_call(uint32_t site, Ready ready) {
  for (uint32_t spins = 0, since = 0; __builtin_expect(!ready(), 0) && !stopping(); ptx::spin())
    if (__builtin_expect(++spins % 64 == 0, 0)) since = watch(site, since);
}

}  // namespace mpk
