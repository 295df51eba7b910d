// The host twin of include/mpk/core/warpgroup_mma.cuh.
#pragma once
#include <mpk/core/ptx.cuh>

namespace mpk::ptx {

// The factors are read only at the finish, so that a stage or a piece of x that is given up too early shows.
inline void fence_before_warpgroup_mma() {}
inline void fence_after_warpgroup_mma() {}

template <int Count>
void start_warpgroup_mma(float (&sum)[Count], const char* a, const char* b, bool adds = true) {
  machine::start_mma({sum, Count, a, b, adds});
}

template <int Count>
void start_warpgroup_mma(float (&sum)[Count], uint4 (&a)[4], const char* b, bool adds) {
  machine::Mma mma = {sum, Count, nullptr, b, adds};
  for (int n = 0; n < 4; ++n) {
    const machine::Offer* offers = machine::exchange({{a[n].x, a[n].y, a[n].z, a[n].w}});
    for (int k = 0; k < 16; ++k)
      for (int half = 0; half < 2; ++half) mma.rows[half][16 * n + k] = matrix_element(offers, half + k / 8 * 2, own_lane() / 4, k % 8);
  }
  machine::start_mma(mma);
}

template <int AlongK, int AlongN, bool Transposed, int Count, int Steps, class Offset>
void start_warpgroup_mma(float (&sum)[Count], uint4 (&a)[Steps], const char* b, Offset offset, bool adds) {
  for (int step = 0; step < Steps; ++step) {
    const machine::Offer* offers = machine::exchange({{a[step].x, a[step].y, a[step].z, a[step].w}});
    for (int i = 0; i < Count; ++i) {
      const int n = i / 4 * 8 + own_lane() % 4 * 2 + i % 2;
      if (!adds && step == 0) sum[i] = 0;
      for (int k = 0; k < 16; ++k) {
        const uint16_t* matrix = reinterpret_cast<const uint16_t*>(b + offset(step) + k / 8 * AlongK + n / 8 * AlongN);
        sum[i] += as_float(matrix_element(offers, i / 2 % 2 + k / 8 * 2, own_lane() / 4, k % 8) << 16) *
                  as_float(matrix[Transposed ? k % 8 * 8 + n % 8 : n % 8 * 8 + k % 8] << 16);
      }
    }
  }
}

template <int Pending = 0, class... Sums>
void finish_warpgroup_mma(Sums&...) {
  sync_warp();
  machine::finish_mmas(Pending);
}

}  // namespace mpk::ptx
