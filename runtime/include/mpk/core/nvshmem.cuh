// All calls of NVSHMEM. The emulator replaces this header with a host twin of the same name.
#pragma once
#include <nvshmem.h>
#include <nvshmemx.h>

#include <mpk/core/ptx.cuh>

namespace mpk::nvshmem {

// NVSHMEM numbers processes, and ranks that lie side by side share one.
MPK_DEVICE int process_of(int rank) { return rank * nvshmem_n_pes() / kRanks; }

// These two only start a transfer, and transfers may land in any order.
MPK_DEVICE void put(void* to, const void* from, int bytes, int rank) {
  nvshmem_putmem_nbi(to, from, bytes, process_of(rank));
}

MPK_DEVICE void signal(uint64_t* to, uint64_t word, int rank) {
  nvshmemx_signal_op(to, word, NVSHMEM_SIGNAL_SET, process_of(rank));
}

// This thread's stores and transfers reach a rank before its later ones.
MPK_DEVICE void fence() { nvshmem_fence(); }

// Waits until this thread's transfers have landed.
MPK_DEVICE void quiet() { nvshmem_quiet(); }

// Makes what landed before a signal visible to this GPU, as every test does that passes. NVSHMEM's waits have no bound.
MPK_DEVICE void accept(uint64_t* signal) { nvshmem_uint64_test(signal, NVSHMEM_CMP_GE, 0); }

}  // namespace mpk::nvshmem
