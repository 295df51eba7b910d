// How ranks wait for each other: remote events, and the meeting between steps.
#pragma once
#include <mpk/core/peers.cuh>
#include <mpk/core/worker.cuh>

namespace mpk {

// A kernel's parameter. Ranks that share a GPU are the rows of one grid; a rank that has its own is row 0.
template <class Parameter>
struct OfRanks {
  Parameter of_row[kRanks];

  MPK_DEVICE const Parameter& own() const { return of_row[ptx::block_row()]; }
};

// Waits until every rank has passed the event on. The caller follows its waits with a barrier.
MPK_DEVICE void await_remote_event(const Worker& worker, const Launch& launch, uint32_t site, int line) {
  if (const int rank = ptx::thread_index(); rank < kRanks) {
    wait_until(site, [&] { return int(arrival(launch, line, rank) - worker.epoch) > 0; });
    accept_arrival(launch, line, rank);
  }
}

// A warp that waits for this rank's producers of an event, and tells every rank: lane r tells rank r.
// Compute warps then pay for no fence at system scope.
class RemoteScheduler {
 public:
  MPK_DEVICE explicit RemoteScheduler(const Launch& launch) : launch(launch) {}

  // Its own block may end before the producers do, so it gives up only after a fault.
  MPK_DEVICE void pass_on(const uint32_t* counter, int count, int line) {
    while (int(ptx::load_acquire(counter) - (epoch() + 1) * count) < 0) {
      if (stopping() && ptx::load_acquire(launch.faults)) return;
      ptx::spin();
    }
    arrive_at(launch, lane(), line, epoch() + 1);
  }

  // False once the block has stopped, and every step that it began is served.
  MPK_DEVICE bool next_step() {
    for (++step;; ptx::spin()) {
      const bool stopped = stopping();
      if (ptx::load_shared_acquire(&control().steps_begun) > step) return true;
      if (stopped) return false;
      ptx::nap(100);
    }
  }

 private:
  MPK_DEVICE uint32_t epoch() const { return uint32_t(launch.epoch) + step; }

  const Launch& launch;
  int step = -1;
};

// Gives `program` to the scheduler's warp, if the block has a scheduler. False in the other warps.
template <class Program>
MPK_DEVICE bool run_remote_scheduler(const Launch& launch, Program program) {
  if (kRemoteSchedulers == 0 || warp() != kSchedulerWarp) return false;
  if (ptx::block_index() < kRemoteSchedulers && lane() < kRanks) {
    for (RemoteScheduler scheduler(launch); scheduler.next_step();) program(scheduler);
    finish_arrivals();
  }
  return true;
}

// Starts the block, and gives each warp its role. True in the compute warps, and false once any other has ended.
template <class Fetch, class Serve>
MPK_DEVICE bool start_roles(const Launch& launch, Fetch fetch, Serve serve) {
  if constexpr (kWide) prepare_inputs(launch);
  if (!start_block(launch)) return false;
  if constexpr (kPairs) ptx::sync_pair();
  if (warp() < kWarps) {
    if constexpr (kWide) ptx::take_registers();
    return true;
  }
  if constexpr (kWide) ptx::give_registers();
  if (!run_remote_scheduler(launch, serve)) run_fetchers(fetch);
  return false;
}

// Between steps the ranks meet too. Each says whether it was cancelled or gave up, and all hear the same,
// so all end on one step. A rank is at most one meeting ahead, so the first two lines take turns.
constexpr uint32_t kCancelled = 1, kFaulted = 2, kNewsBits = 2;

// For one whole warp of each rank. The host may cancel at any moment, so one lane looks for all.
MPK_DEVICE void tell_ranks(const Launch& launch, uint32_t epoch) {
  const bool cancelled = ptx::any(lane() == 0 && ptx::load_host(launch.cancel));
  if (lane() < kRanks) {
    await_count(kSiteMeeting, launch.meeting, epoch * kWorkers);
    const uint32_t news = (cancelled ? kCancelled : 0) | (ptx::load_acquire(launch.faults) ? kFaulted : 0);
    arrive_at(launch, lane(), epoch & 1, epoch << kNewsBits | news);
    finish_arrivals();
  }
  ptx::sync_warp();
}

// Whether any rank was cancelled. Another rank's fault becomes one here, since its tiles were meaningless.
MPK_DEVICE bool hear_ranks(const Launch& launch, uint32_t epoch) {
  uint32_t news = 0;
#pragma unroll 1
  for (int rank = 0; rank < kRanks; ++rank) {
    uint32_t word;
    wait_until(kSiteRanks, [&] { return ((word = arrival(launch, epoch & 1, rank)) ^ epoch << kNewsBits) >> kNewsBits == 0; });
    accept_arrival(launch, epoch & 1, rank);
    news |= word;
  }
  if ((news & kFaulted) && !ptx::load_acquire(launch.faults)) report_fault(launch, kSiteRanks);
  return news & kCancelled;
}

}  // namespace mpk
