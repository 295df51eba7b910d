// How tiles and signals reach another rank. All ranks lay out their symmetric memory alike, so a place in a peer's
// lies at a fixed distance from the same place in one's own. A rank writes its peers' memory and never reads it.
#pragma once
#include <mpk/core/transfer.cuh>

// A far peer is one that no store reaches. If any rank has one, all define MPK_FAR: the bit that marks its distance.
#ifdef MPK_FAR
#include <mpk/core/nvshmem.cuh>
#else
#define MPK_FAR 0
#endif

namespace mpk {

MPK_DEVICE bool is_far(const Launch& launch, int peer) { return launch.peers[peer] & MPK_FAR; }

template <class Element>
MPK_DEVICE Element* on_peer(const Launch& launch, int peer, Element* own) {
  return reinterpret_cast<Element*>(reinterpret_cast<char*>(own) + (launch.peers[peer] & ~MPK_FAR));
}

#if MPK_FAR
// Sends rows of this rank's copy, and waits for them to land. So when the task ends its writes are done, as the
// verifier takes them to be, and its rows may be written again.
template <class Element>
MPK_COLD void send_rows(int peer, Strided<Element> own, int rows, int width) {
  for (int row = 0; row < rows; ++row)
    nvshmem::put(on_peer(control().launch, peer, own(row)), own(row), round_up(width, 4) * sizeof(Element), peer);
  nvshmem::quiet();
}
#endif

// Stores a tile in this rank's share of every rank's copy. `to` lies in the first share of its own.
template <int Share, int Rows, int Columns, class Element, class... Tag>
MPK_DEVICE void put(const Launch& launch, const Tile<Rows, Columns>& tile, Strided<Element> to, int width, Tag... tag) {
#pragma unroll 1
  for (int peer = 0; peer < kRanks; ++peer)
    if (!is_far(launch, peer) || peer == launch.rank)
      store(tile, strided(on_peer(launch, peer, to.first + int(launch.rank) * Share), to.pitch), width, tag...);
#if MPK_FAR
  sync_compute_warps();
  if (const int peer = ptx::thread_index(); peer < kRanks && is_far(launch, peer))
    send_rows(peer, strided(to.first + int(launch.rank) * Share, to.pitch), Rows, width);
  ptx::sync_warp();
#endif
}

// A line of `arrivals` has a word for each rank, which only that rank writes. NVSHMEM's signals have 64 bits.
constexpr int kArrivalPitch = MPK_FAR ? 2 : 1;
static_assert(kRanks * kArrivalPitch <= kCounterPitch);

MPK_DEVICE void arrive_at(const Launch& launch, int peer, int line, uint32_t word) {
  uint32_t* to = on_peer(launch, peer, launch.arrivals + line * kCounterPitch + launch.rank * kArrivalPitch);
#if MPK_FAR
  if (is_far(launch, peer)) {
    nvshmem::fence();
    return nvshmem::signal(reinterpret_cast<uint64_t*>(to), word, peer);
  }
#endif
  ptx::store_release_system(to, word);
}

// For a thread that has signalled. The host may clear the lines as soon as all kernels have ended.
MPK_DEVICE void finish_arrivals() {
#if MPK_FAR
  nvshmem::quiet();
#endif
}

MPK_DEVICE uint32_t arrival(const Launch& launch, int line, int rank) {
  return ptx::load_acquire_system(launch.arrivals + line * kCounterPitch + rank * kArrivalPitch);
}

// Follows the wait for a rank's word. An acquire does not cover what a network card wrote before that word.
MPK_DEVICE void accept_arrival(const Launch& launch, int line, int rank) {
#if MPK_FAR
  nvshmem::accept(reinterpret_cast<uint64_t*>(launch.arrivals + line * kCounterPitch) + rank);
#endif
}

}  // namespace mpk
