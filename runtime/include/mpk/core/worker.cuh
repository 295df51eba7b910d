// A worker's compute warps: which tasks are theirs, and counter events.
#pragma once
#include <mpk/core/inputs.cuh>
#include <mpk/core/scout.cuh>

namespace mpk {

struct Worker {
  RingReader ring;
  uint32_t epoch;  // steps run since the buffers were zeroed; tags and counters go on from there
};

// This worker's first task of a grid whose task 0 runs on worker `first`.
MPK_DEVICE int first_task(int first) {
  if constexpr (kCrowded) return uint32_t(control().worker + kWorkers - first) % kWorkers;
  const int task = ptx::block_index() - first;
  return task < 0 ? task + kWorkers : task;
}

// The next task that the local scheduler has claimed. After a fault, one beyond every grid.
MPK_DEVICE int take_claim() {
  Control& shared = control();
  if (ptx::thread_index() == 0) {
    const int taken = shared.claims_taken;
    wait_until(kSiteLoader, [&] { return ptx::load_shared_acquire(&shared.claims_made) != taken; });
    shared.claimed = stopping() ? INT32_MAX : shared.claims[taken & (kClaims - 1)];
    ptx::store_shared_release(&shared.claims_taken, taken + 1);
  }
  sync_compute_warps();
  const int task = shared.claimed;
  sync_compute_warps();
  return task;
}

MPK_DEVICE constexpr uint32_t site(int wait, int layer) { return layer * kSitesPerLayer + wait; }

MPK_DEVICE void await_count(uint32_t site, const uint32_t* counter, uint32_t target) {
  wait_until(site, [&] { return int(ptx::load_acquire(counter) - target) >= 0; });
}

MPK_DEVICE uint32_t next_epoch(const Worker& worker) {
  return kCrowded ? uint32_t(control().launch.epoch) + control().steps_begun : worker.epoch + 1;
}

// Counters hold every step's signals so far. The caller follows its waits with a barrier.
MPK_DEVICE void await_event(const Worker& worker, uint32_t site, const uint32_t* counter, int count) {
  if (ptx::thread_index() == 0) await_count(site, counter, next_epoch(worker) * count);
}

// Follows the barrier that ends a task, so that the release covers every thread's stores.
MPK_DEVICE void signal_event(uint32_t* counter, int tasks) {
  if (ptx::thread_index() == 0 && tasks > 0) ptx::increment_release(counter, tasks);
}

// The tag of a buffer's write number `write` in this step, of `writes` in every step.
template <class Role>
MPK_DEVICE uint32_t tag(const Role& role, int writes, int write) { return (role.epoch * writes + write) & 0xffff; }

MPK_DEVICE void announce_inputs() {
  sync_compute_warps();
  if (ptx::thread_index() == 0) ptx::store_shared_release(&control().tasks_ready, control().tasks_ready + 1);
}

MPK_DEVICE void record_time(uint64_t* to) {
  if (ptx::thread_index() == 0) *to = (ptx::nanoseconds() << kWorkerBits & INT64_MAX) | ptx::block_index();
}

// Gives `program` to the loader and the scout, and starts any feeder.
template <class Program>
MPK_DEVICE void run_fetchers(Program program) {
  if (warp() == kLoaderWarp) {
    if (kLoaderIsWarp || ptx::elect()) {
      Loader loader;
      program(loader);
      loader.finish();
    }
  } else if (kWide && warp() == kFeederWarp) {
    if (kLoaderIsWarp || ptx::elect()) Feeder().run();
  } else if constexpr (kScoutStages > 0) {
    if (Scout scout; ptx::elect()) program(scout);
  }
}

}  // namespace mpk
