// The token loop. Between steps all workers meet, and worker 0 decides what each row does next.
// That meeting orders everything in one step before everything in the next.
#pragma once
#include <mpk/transfer.cuh>
#include <mpk/worker.cuh>

namespace mpk {

// Worker 0's word about a row: the epoch's lowest bit, whether the row goes on, and its next token.
constexpr uint32_t kEpochBit = 1u << 31, kGoesOn = 1u << 30;

// Lane r of warp 0 looks after row r.
class TokenLoop {
 public:
  MPK_DEVICE TokenLoop(const Launch& launch, const int* next_tokens, int pitch)
      : launch(launch), next_token(next_tokens + lane() * pitch) {
    if (warp() == 0 && lane() < kRows) {
      const int* request = launch.requests + lane();
      control().token[lane()] = request[0];
      control().position[lane()] = request[kRows];
      control().slot[lane()] = request[2 * kRows];
      wanted = request[3 * kRows];
    }
    begin_step();
  }

  // Ends a step. False when every row has finished, or after a fault.
  MPK_DEVICE bool advance(Worker& worker) {
    ++worker.epoch;
    if (warp() == 0) {
      if (lane() == 0) ptx::increment_release(launch.meeting);
      const bool goes_on = lane() < kRows && advance_row(worker.epoch);
      if (!ptx::any(goes_on)) stop_block();
    }
    return begin_step();
  }

 private:
  MPK_DEVICE bool advance_row(uint32_t epoch) {
    uint32_t* decision = launch.meeting + kCounterPitch + lane();
    uint32_t word;
    if (ptx::block_index() == 0) {
      word = decide(epoch) | epoch << 31;
      ptx::store_release(decision, word);
    } else {
      wait_until(kSiteMeeting, [&] { return (word = ptx::load_acquire(decision)) >> 31 == (epoch & 1); });
    }
    // The loader reads the positions, so they hold still until it is done with this step.
    wait_until(kSiteLoader, [&] { return ptx::load_shared_acquire(&control().steps_fetched) >= steps; });
    // A finished row repeats its last step, which rewrites the same key and value.
    if (!(word & kGoesOn) || stopping()) return false;
    control().token[lane()] = word & ~(kEpochBit | kGoesOn);
    ++control().position[lane()];
    return true;
  }

  MPK_DEVICE uint32_t decide(uint32_t epoch) {
    const bool cancelled = ptx::load_host(launch.cancel);
    await_count(kSiteMeeting, launch.meeting, epoch * kWorkers);
    // A worker that gave up still arrives, with meaningless results.
    if (steps > wanted || ptx::load_acquire(launch.faults)) return 0;
    const int token = *next_token;
    ptx::store_host(launch.new_tokens + (steps - 1) * kRows + lane(), token);
    for (int n = 0; n < launch.stop_count; ++n)
      if (token == launch.stop_tokens[n]) wanted = steps;
    return steps < wanted && !cancelled ? token | kGoesOn : 0;
  }

  MPK_DEVICE bool begin_step() {
    sync_compute_warps();
    const bool stopped = stopping();
    // All threads must agree: a wait in the new step could stop the block while a slow one still looks.
    sync_compute_warps();
    if (!stopped && ptx::thread_index() == 0) ptx::store_shared_release(&control().steps_begun, steps + 1);
    ++steps;
    return !stopped;
  }

  const Launch& launch;
  const int* next_token;
  int steps = 0, wanted = 0;
};

// Runs a decode step until every row has its tokens or a stop token, or the host cancels.
template <int Vocabulary, class Logit, class Fetch, class Compute>
MPK_DEVICE void run_token_loop(const Launch& launch, Strided<Logit> logits, Strided<int> next_tokens, Fetch fetch,
                               Compute compute) {
  const auto fetch_steps = [&](auto& fetcher) {
    // Fetching starts on a step before it is known to be needed.
    while (fetcher.await_steps(fetcher.step)) {
      fetch(fetcher);
      fetcher.finish_step();
    }
  };
  if (!start_block(launch) || run_fetchers(fetch_steps)) return;
  Worker worker = {{}, uint32_t(launch.epoch)};
  TokenLoop loop(launch, next_tokens.first, next_tokens.pitch);
  do compute(worker);
  while (loop.advance(worker));
}

}  // namespace mpk
