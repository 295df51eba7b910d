// A kernel's life: one step, or the token loop. Between steps all workers meet, and each row's owner decides
// what it does next. That meeting orders everything in one step before everything in the next.
#pragma once
#include <string.h>

#include <mpk/core/ranks.cuh>
#include <mpk/loop/segments.cuh>

namespace mpk {

// The owner's word about a row: the epoch's lowest bit, whether the row goes on, and its next token.
constexpr uint32_t kGoesOn = 1u << 30, kTokenBits = kGoesOn - 1;
// In place of a row's token, if its mask came too late. Its request ends for this launch.
constexpr int kWithheld = -2;

// The first kRequests rows make tokens, and any others are pieces of prompts. `requests` holds every row's token, then
// the positions, the slots and the counts of tokens wanted. If any row samples or has rules, a Sampling for each
// request lies between those and the stop tokens.
MPK_DEVICE const int* requests_end(const Launch& launch) { return launch.requests + 3 * kRows + kRequests; }
MPK_DEVICE bool samples(const Launch& launch) { return launch.stop_tokens != requests_end(launch); }

// Worker 0 owns all rows of a greedy launch. Otherwise the rows are dealt out, to be sampled side by side.
MPK_DEVICE bool owns_row(const Launch& launch, int row) {
  return ptx::block_index() == (samples(launch) ? row % kWorkers : 0);
}

// The ops of `mpk_loop`, from which the printer makes a kernel's loop. Thread r looks after row r.
class TokenLoop {
 public:
  MPK_DEVICE explicit TokenLoop(const Launch& launch) : launch(launch) {
    for (int own = row(); own < kRows; own += kThreads) {
      const int* request = launch.requests + own;
      control().token[own] = request[0];
      control().position[own] = request[kRows];
      control().slot[own] = request[2 * kRows];
    }
    if (row() < kRequests) wanted = launch.requests[3 * kRows + row()];
  }

  // Hands the loader the batch, and any segments in pieces. False when every row has finished, or after a fault.
  template <int PieceRows = 0>
  MPK_DEVICE bool begin_step() {
    return begin_step<PieceRows>([] {});
  }

  template <int PieceRows, class AddRows>
  MPK_DEVICE bool begin_step(AddRows add_rows) {
    sync_compute_warps();
    const bool stopped = stopping() || control().steps_granted < steps;
    // All threads must agree: a wait in the new step could stop the block while a slow one still looks.
    sync_compute_warps();
    if (!stopped) add_rows();
    if constexpr (PieceRows > 0)
      if (!stopped) list_pieces<PieceRows>();
    if (ptx::thread_index() == 0) stopped ? stop_block() : ptx::store_shared_release(&control().steps_begun, steps + 1);
    if constexpr (kCrowded) sync_compute_warps();  // all threads read that count, even in a worker with no task
    ++steps;
    return !stopped;
  }

  // Only arrives. Those who need the step's results, the rows' owners, wait for all arrivals as they take them.
  MPK_DEVICE void meet(Worker& worker) {
    worker.epoch = next_epoch(worker);
    if constexpr (kCrowded) recall();
    if (ptx::thread_index() == 0) ptx::increment_release(launch.meeting);
    if constexpr (kSpansRanks)
      if (ptx::block_index() == 0 && warp() == 0) tell_ranks(launch, worker.epoch);
  }

  MPK_DEVICE bool wants_token() const { return steps <= wanted; }

  template <bool EndsAtStop>
  MPK_DEVICE void commit(const Worker& worker, Strided<int> next_tokens) {
    if (warp() * 32 < kRequests) {
      // Owners wait for each other's words, so each gives all of its own first.
      const bool owned = row() < kRequests && owns_row(launch, row());
      const uint32_t word = owned ? decide<EndsAtStop>(worker.epoch, next_tokens) : 0;
      ptx::sync_warp();
      if (row() < kRequests && advance_row(hear(worker.epoch, owned, word))) control().steps_granted = steps;
    }
  }

 protected:
  MPK_DEVICE static int row() { return ptx::thread_index(); }
  MPK_DEVICE uint32_t* decision() const { return launch.meeting + kCounterPitch + row(); }

  // A row that has not advanced in every step has ended, and wants no more.
  MPK_DEVICE void recall() {
    steps = control().steps_begun, wanted = 0;
    if (row() < kRequests && control().position[row()] - launch.requests[kRows + row()] == steps - 1) wanted = launch.requests[3 * kRows + row()];
  }

  // True if the host has cancelled the launch.
  MPK_DEVICE bool await_results(uint32_t epoch) const {
    const bool cancelled = kSpansRanks ? hear_ranks(launch, epoch) : ptx::load_host(launch.cancel);
    await_count(kSiteMeeting, launch.meeting, epoch * kWorkers);
    return cancelled;
  }

  MPK_DEVICE bool is_stop(int token) const {
    bool found = false;
    // ptxas unrolls the loop unless it can end early, and then spills in a crowded kernel.
    for (int n = 0; n < launch.stop_count && !(kCrowded && found); ++n) found |= token == launch.stop_tokens[n];
    return found;
  }

  // Gives the owner's word, once the row may change.
  MPK_DEVICE uint32_t hear(uint32_t epoch, bool owned, uint32_t word) const {
    if (!owned) wait_until(kSiteMeeting, [&] { return (word = ptx::load_acquire(decision())) >> 31 == (epoch & 1); });
    // The loader reads the positions, so they hold still until it is done with this step.
    wait_until(kSiteLoader, [&] { return ptx::load_shared_acquire(&control().steps_fetched) >= steps; });
    return word;
  }

  MPK_DEVICE bool advance_row(uint32_t word) {
    // A finished row repeats its last step, which rewrites the same key and value.
    if (!(word & kGoesOn) || stopping()) return false;
    control().token[row()] = word & kTokenBits;
    ++control().position[row()];
    return true;
  }

  template <bool EndsAtStop>
  MPK_DEVICE uint32_t decide(uint32_t epoch, Strided<int> next_tokens) {
    const bool cancelled = await_results(epoch);
    // A worker that gave up still arrives, with meaningless results.
    const bool made = wants_token() && !ptx::load_acquire(launch.faults);
    const int token = *next_tokens(row());
    const bool ends = (EndsAtStop && is_stop(token)) || !made || cancelled || token == kWithheld;
    if (ends) wanted = least(wanted, steps);  // for good: another owner may see a cancellation a step later
    const uint32_t word = (steps < wanted ? token | kGoesOn : 0) | epoch << 31;
    ptx::store_release(decision(), word);
    // Second, or the release would wait for this trip to the host.
    if (made) ptx::store_host(launch.new_tokens + (steps - 1) * kRequests + row(), token);
    return word;
  }

  const Launch& launch;
  int steps = 0, wanted = 0;
};

// All ones are NaN in every float type. A bool has no such value.
template <class Element>
MPK_COLD void fill_with_nan(Element* result, int64_t count) {
  memset(result, sizeof(Element) == sizeof(bool) ? 1 : 0xff, count * sizeof(Element));
}

// A CUDA graph repeats a launch's parameters, so a program that is called once keeps its epoch on the device.
MPK_DEVICE volatile uint32_t& calls_ended(const Launch& launch) { return launch.meeting[1]; }

// Whether this block must poison the results. The last to leave does, if any has given up since the host's last reset.
// The meeting's word counts the blocks that have ever left, and below them the faults.
MPK_DEVICE bool leave(const Launch& launch, uint32_t epoch) {
  constexpr uint32_t kLeft = 4 << kWorkerBits;
  const uint32_t own = kLeft + stopping();
  const uint32_t tally = ptx::increment_ordered(launch.meeting, own) + own - epoch * kWorkers * kLeft;
  const uint32_t left = tally / kLeft, faults = tally % kLeft;
  if (left < kWorkers) return false;
  if (left > kWorkers) {  // two launches have read the same epoch, so they ran at once
    report_fault(launch, kSiteMeeting);
    return true;
  }
  calls_ended(launch) = epoch + 1;
  if (faults > 1) ptx::increment(launch.meeting, 1 - faults);  // or they would reach the count above
  return faults > 0;
}

// Runs a program that is called once. Nobody waits for it, so after a fault its results must not look right.
template <class Fetch, class Compute, class Serve, class Poison>
MPK_DEVICE void run_once(const Launch& launch, Fetch fetch, Compute compute, Serve serve, Poison poison_results) {
  const auto fetch_step = [&](auto& fetcher) {
    fetcher.epoch = calls_ended(launch);  // in time if it is needed, since a task then waits for the loader
    fetch(fetcher);
  };
  if (!start_roles(launch, fetch_step, serve)) return;
  if (ptx::thread_index() == 0) ptx::store_shared_release(&control().steps_begun, 1);
  Worker worker = {{}, calls_ended(launch)};
  compute(worker);
  sync_compute_warps();
  if (ptx::thread_index() != 0) return;
  if (leave(launch, worker.epoch)) poison_results();
  stop_block();
}

// True in the compute warps, which go on to the loop. The others return from here once it has ended.
template <class Fetch, class Serve>
MPK_DEVICE bool start_token_loop(const Launch& launch, Fetch fetch, Serve serve) {
  const auto fetch_steps = [&](auto& fetcher) {
    // Fetching starts on a step before it is known to be needed.
    while (fetcher.await_steps(fetcher.step)) {
      fetch(fetcher);
      fetcher.finish_step();
    }
  };
  return start_roles(launch, fetch_steps, serve);
}

}  // namespace mpk
