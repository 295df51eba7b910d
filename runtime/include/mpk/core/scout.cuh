// The scout walks the same stages as the loader, further ahead, and asks for them to be brought into L2.
//
// While the compute warps wait for a hand-off, the ring is full and the loader idle. The scout keeps
// the memory busy meanwhile, and the loader then catches up at the speed of L2. It goes by the clock, just
// below the memory's own rate, so that no queue forms for hand-offs to wait in.
//
// The scout is one thread, and nothing depends on it.
#pragma once
#include <mpk/core/block.cuh>

namespace mpk {

class Scout {
 public:
  int step = 0;
  uint32_t epoch = 0;  // it reads no tags

  template <int MostPieces, class Source>
  MPK_DEVICE void fetch(int count, int bytes, int, int, Source source) {
    const uint32_t duration = uint32_t(count * bytes) * 1000 / kScoutBytesPerMicrosecond;
    uint32_t now;
    int lead;
    wait([&] {
      now = uint32_t(ptx::nanoseconds());
      lead = int(stage - ptx::load_shared_acquire(&control().stages_requested));
      return lead < 1 || (lead < kScoutStages && due - now > kLongestPause);
    });
    ++stage;
    if (lead < 1) {  // the loader is as good as there
      due = now + duration / 2;
    } else if (!stopped) {
      due = (now - due < kSlack ? due : now - kSlack) + duration;
#pragma unroll
      for (int piece = 0; piece < MostPieces; ++piece)
        if (piece < count) ptx::prefetch_to_l2(source(piece), bytes);
    }
  }

  MPK_DEVICE bool await_steps(int count) {
    wait([&] { return ptx::load_shared_acquire(&control().steps_begun) >= count; });
    return !stopped;
  }

  MPK_DEVICE bool goes_on() const { return !stopped; }
  MPK_DEVICE bool await_cache() { return await_steps(step + 1); }
  MPK_DEVICE int claim(uint32_t*, int count) { return count; }
  template <class Fetch>
  MPK_DEVICE void unforeseen(Fetch) {}
  MPK_DEVICE void await_inputs() {}
  MPK_DEVICE void finish_step() { ++step; }

 private:
  // In nanoseconds. Lateness up to kSlack is made up for; a `due` beyond kLongestPause lies in the past.
  static constexpr uint32_t kSlack = 150, kLongestPause = 1 << 20;

  template <class Ready>
  MPK_DEVICE void wait(Ready ready) {
    while (!ready() && !(stopped = stopping())) {
      ptx::nap(40);
      ptx::spin();
    }
  }

  bool stopped = false;
  uint32_t stage = 0, due = 0;
};

}  // namespace mpk
