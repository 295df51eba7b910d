// The emulator's twin of ptx.cuh on a GPU that is shared: it is paused at random, and cancels land between any two
// reads. DISTURBANCE, in the environment, is the seed; 0 disturbs nothing.
#pragma once
#include <stdlib.h>

#define ptx undisturbed
#include <mpk/undisturbed.cuh>
#undef ptx

namespace mpk::ptx {

using namespace undisturbed;

static uint64_t seed, state, paused;
static int busy_spins;
static bool cancelled;

static bool one_in(int chances) {
  state = state * 6364136223846793005 + 1442695040888963407;
  return seed && (state >> 33) % chances == 0;
}

static int load_host(const int* cancel) {
  if (const uint64_t given = atoi(getenv("DISTURBANCE")); given != seed) state = seed = given;
  const int before = undisturbed::load_host(cancel);
  if (one_in(8)) *const_cast<int*>(cancel) = 1;
  cancelled = undisturbed::load_host(cancel);
  return before;
}

// Another process's time slice.
static uint64_t nanoseconds() {
  if (one_in(4)) paused += 5'000'000;
  return undisturbed::nanoseconds() + paused;
}

// A GPU's threads poll many times in a wait, and so come to look at the clock. The emulator's would sleep.
static void spin() {
  if (busy_spins) --busy_spins;
  else if (one_in(cancelled ? 20 : 2000)) busy_spins = 200;
  else undisturbed::spin();
}

}  // namespace mpk::ptx
