// All inline PTX but warpgroup_mma.cuh's. The emulator replaces both headers with host twins of the same names.
#pragma once
#include <math.h>
#include <stdint.h>

#define MPK_DEVICE __device__ __forceinline__
#define MPK_COLD __device__ __noinline__

namespace mpk::ptx {

constexpr unsigned kWholeWarp = 0xffffffffu;

// Threads

// Hidden from the front end, which would work out every task's addresses before the loop over layers
// and run out of registers. ptxas sees through it, and hoists only what it has room for.
MPK_DEVICE int thread_index() {
  int index = threadIdx.x;
  asm volatile("" : "+r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

MPK_DEVICE int block_index() {
  int index = blockIdx.x;
  asm volatile("" : "+r"(index));
  return index;
}

MPK_DEVICE int block_row() { return blockIdx.y; }

MPK_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

extern __shared__ __align__(1024) char declared_shared_memory[];

// On sm_90 the declared address involves the block's rank in its cluster, and ptxas reads that slow
// register before every other access. With no clusters the address is a constant; kernels check it.
MPK_DEVICE char* shared_memory() {
#if __CUDA_ARCH__ == 900
  if constexpr (!kPairs) return static_cast<char*>(__cvta_shared_to_generic(1024));
#endif
  return declared_shared_memory;
}

MPK_DEVICE int shared_offset(const void* pointer) { return shared_address(pointer) - shared_address(shared_memory()); }

MPK_DEVICE bool shared_memory_is_in_place() {
  return shared_address(shared_memory()) == shared_address(declared_shared_memory);
}

MPK_DEVICE void sync_warp() { __syncwarp(); }

template <int Barrier, int Threads>
MPK_DEVICE void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(Barrier), "n"(Threads) : "memory");
}

// In a block of three warpgroups on Hopper, the third gives registers to the first two. Relocatable code cannot.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(__CUDACC_RDC__)
constexpr int kComputeRegisters = 224;
MPK_DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kComputeRegisters)); }
MPK_DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(3 * 168 - 2 * kComputeRegisters)); }
#else
constexpr int kComputeRegisters = 168;
MPK_DEVICE void take_registers() {}
MPK_DEVICE void give_registers() {}
#endif

MPK_DEVICE bool any(bool vote) { return __any_sync(kWholeWarp, vote); }
MPK_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kWholeWarp, vote); }
MPK_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(kWholeWarp, value); }
MPK_DEVICE float shuffle(float value, int lane) { return __shfl_sync(kWholeWarp, value, lane); }
MPK_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(kWholeWarp, value, mask); }

// Marks one failed turn of a wait. The emulator switches threads here.
MPK_DEVICE void spin() {}

MPK_DEVICE void nap(int nanoseconds) { __nanosleep(nanoseconds); }

MPK_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Arithmetic

MPK_DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
MPK_DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }
MPK_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }
MPK_DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }
MPK_DEVICE float rsqrt(float value) { return rsqrtf(value); }
MPK_DEVICE float log2(float value) { return __log2f(value); }
MPK_DEVICE float divide(float top, float bottom) { return __fdividef(top, bottom); }

MPK_DEVICE float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

MPK_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

MPK_DEVICE uint32_t pack_f16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

MPK_DEVICE float widen_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

MPK_DEVICE uint32_t multiply_add_bf16_pairs(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Adding -0 changes nothing.
MPK_DEVICE uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) { return multiply_add_bf16_pairs(a, b, 0x80008000u); }

// One half of a word, twice. As a factor of a pair it costs no instruction.
MPK_DEVICE uint32_t repeat_half(uint32_t word, bool high) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[high]));
  return word;
}

// (value & mask) | other, in one instruction even where mask and other are both constants.
MPK_DEVICE uint32_t and_or(uint32_t value, uint32_t mask, uint32_t other) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(other));
  return value;
}

// `set` where the mask is, and `clear` elsewhere. Unlike a select, ptxas keeps it from sharing a register with either.
MPK_DEVICE uint32_t blend(uint32_t mask, uint32_t set, uint32_t clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xca;" : "+r"(mask) : "r"(set), "r"(clear));
  return mask;
}

// Bytes First and First + 2, each extended by its sign to a half.
template <int First>
MPK_DEVICE uint32_t spread_bytes(uint32_t word) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(0xa280 + 0x1111 * First));
  return word;
}

// Tensor cores

// sum[16 x 8] += a[16 x 16] * b[16 x 8], with bfloat16 factors.
MPK_DEVICE void mma(float (&sum)[4], uint4 a, uint2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

MPK_DEVICE void mma_f16(float (&sum)[4], uint4 a, uint2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Four 8 x 8 matrices of 16-bit values; lane n points at row n % 8 of matrix n / 8.
MPK_DEVICE uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)) : "memory");
  return m;
}

MPK_DEVICE uint4 load_matrices_transposed(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)) : "memory");
  return m;
}

// Only the first two matrices.
MPK_DEVICE uint2 load_two_matrices(const void* row) {
  uint2 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(m.x), "=r"(m.y) : "r"(shared_address(row)) : "memory");
  return m;
}

MPK_DEVICE uint2 load_two_matrices_transposed(const void* row) {
  uint2 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];" : "=r"(m.x), "=r"(m.y) : "r"(shared_address(row)) : "memory");
  return m;
}

MPK_DEVICE uint32_t transpose_matrix(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// Memory that other workers, other warps or the host watch

MPK_DEVICE uint4 load_relaxed(const uint4* address) {
  uint4 v;
  if constexpr (kSpansRanks)
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address) : "memory");
  else
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address) : "memory");
  return v;
}

MPK_DEVICE void store_relaxed(uint4* address, uint4 v) {
  if constexpr (kSpansRanks)
    asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1,%2,%3,%4};"
                 ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
  else
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};"
                 ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

MPK_DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

MPK_DEVICE uint32_t load_acquire(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

MPK_DEVICE void store_release(uint32_t* address, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

MPK_DEVICE uint32_t load_acquire_system(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

MPK_DEVICE void store_release_system(uint32_t* address, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

MPK_DEVICE void increment_release(uint32_t* address, uint32_t amount = 1) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(address), "r"(amount) : "memory");
}

// A release and an acquire. Returns the value from before.
MPK_DEVICE uint32_t increment_ordered(uint32_t* address, uint32_t amount) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(address), "r"(amount) : "memory");
  return before;
}

// Both return the value from before, and order nothing.
MPK_DEVICE uint32_t increment(uint32_t* address, uint32_t amount = 1) { return atomicAdd(address, amount); }
MPK_DEVICE uint32_t increment_wrapping(uint32_t* address, uint32_t last) { return atomicInc(address, last); }
MPK_DEVICE uint32_t swap(uint32_t* address, uint32_t value) { return atomicExch(address, value); }
MPK_DEVICE uint32_t add_shared(uint32_t* address, uint32_t amount) { return atomicAdd(address, amount); }

MPK_DEVICE int load_shared_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.cta.shared.s32 %0, [%1];" : "=r"(value) : "r"(shared_address(address)) : "memory");
  return value;
}

MPK_DEVICE void store_shared_release(int* address, int value) {
  asm volatile("st.release.cta.shared.s32 [%0], %1;" ::"r"(shared_address(address)), "r"(value) : "memory");
}

MPK_DEVICE void store_shared_relaxed(int* address, int value) {
  asm volatile("st.relaxed.cta.shared.s32 [%0], %1;" ::"r"(shared_address(address)), "r"(value) : "memory");
}

MPK_DEVICE int load_host(const int* address) {
  int value;
  asm volatile("ld.relaxed.sys.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

MPK_DEVICE uint4 load_host_quad(const uint4* address) {
  uint4 v;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address) : "memory");
  return v;
}

MPK_DEVICE void store_host(int* address, int value) {
  asm volatile("st.relaxed.sys.global.s32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

MPK_DEVICE void fence_system() { __threadfence_system(); }

// Between polls of the host's memory. The emulator's host runs in real time.
MPK_DEVICE void await_host() {}

// Barriers in shared memory, and the asynchronous copies that complete on them

MPK_DEVICE void barrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

MPK_DEVICE void barrier_arrive(uint64_t* barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }"
               ::"r"(shared_address(barrier)) : "memory");
}

// Whether the latest phase of that parity has completed.
MPK_DEVICE bool barrier_passed(uint64_t* barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile("{ .reg .pred p;"
#if __CUDA_ARCH__ >= 900
               "mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"
#else
               "mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
#endif
               "selp.u32 %0, 1, 0, p; }"
               : "=r"(passed) : "r"(shared_address(barrier)), "r"(parity) : "memory");
  return passed;
}

// The same, but it never pauses for the phase to complete.
MPK_DEVICE bool barrier_passed_now(uint64_t* barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed) : "r"(shared_address(barrier)), "r"(parity) : "memory");
  return passed;
}

// Copies 16 bytes.
MPK_DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// The same, where the next 128 bytes are wanted soon. It gives no eviction policy, since ptxas 13.0 can make an
// illegal instruction of cp.async with one.
MPK_DEVICE void copy_async_streaming(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Ends a group of this thread's copies.
MPK_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all groups but the latest `Pending`.
template <int Pending>
MPK_DEVICE void await_groups_of_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

MPK_DEVICE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Arrives once this thread's earlier copy_async calls have landed.
MPK_DEVICE void barrier_arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// The rest needs sm_90. Older targets never call it.

// True in one lane. Unlike a test of the lane, it tells ptxas so, which then issues bulk copies without a loop.
MPK_DEVICE bool elect() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

MPK_DEVICE void barrier_arrive_expecting(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// On sm_120 a copy that may land in another block becomes a call into the driver. The other form needs CUDA 12.8, which
// Hopper does not.
#if __CUDA_ARCH__ > 900
#define MPK_OWN_SHARED "shared::cta"
#else
#define MPK_OWN_SHARED "shared::cluster"
#endif

// Streamed bytes are read once a step, so they are the first to leave L2.
MPK_DEVICE void copy_bulk(void* to, const void* from, int bytes, uint64_t* barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk." MPK_OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy) : "memory");
}

MPK_DEVICE void prefetch_to_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// The host wrote the map, perhaps where an earlier kernel had another.
MPK_DEVICE void acquire_tensor_map(const void* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
}

// Copies the box of a tensor map's matrix that starts at that column and row.
MPK_DEVICE void copy_box(void* to, const void* map, int column, int row, uint64_t* barrier, bool evict_first) {
  uint64_t policy;
  if (evict_first) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.2d." MPK_OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
      ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)), "l"(policy) : "memory");
}

MPK_DEVICE void prefetch_box_to_l2(const void* map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(column), "r"(row));
}

// In a kernel of pairs, blocks 2 n and 2 n + 1 are a cluster, and each is the other's partner.

MPK_DEVICE void sync_pair() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

MPK_DEVICE uint32_t partners_address(const void* own) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(~blockIdx.x & 1));
  return address;
}

MPK_DEVICE void barrier_arrive_at_partner(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(partners_address(barrier)) : "memory");
}

MPK_DEVICE void store_at_partner(int* address, int value) {
  asm volatile("st.release.cluster.shared::cluster.s32 [%0], %1;" ::"r"(partners_address(address)), "r"(value) : "memory");
}

MPK_DEVICE int load_from_partners_store(const int* address) {
  int value;
  asm volatile("ld.relaxed.cluster.shared.s32 %0, [%1];" : "=r"(value) : "r"(shared_address(address)) : "memory");
  return value;
}

// Reads the box once. It lands at the same place in both blocks, and completes on the barrier of each.
MPK_DEVICE void copy_box_to_pair(void* to, const void* map, int column, int row, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
      ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)), "h"(uint16_t(3)) : "memory");
}

// Orders ordinary accesses before later bulk copies.
MPK_DEVICE void fence_before_bulk() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
MPK_DEVICE void fence_shared_before_bulk() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace mpk::ptx
