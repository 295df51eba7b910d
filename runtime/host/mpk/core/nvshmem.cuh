// The host twin of include/mpk/core/nvshmem.cuh. All ranks share one process, so an address alone says where a put goes.
#pragma once
#include <mpk/machine.cuh>

namespace mpk::nvshmem {

inline void put(void* to, const void* from, int bytes, int) { machine::start_put(to, from, bytes, false); }
inline void signal(uint64_t* to, uint64_t word, int) { machine::start_put(to, &word, sizeof word, true); }
inline void fence() { machine::fence_puts(); }
inline void quiet() { machine::await_own_puts(); }
inline void accept(uint64_t*) {}

}  // namespace mpk::nvshmem
