// All inline PTX. The emulator replaces this one header with a host twin of the same name.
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

// A warpgroup's sum[64 x N] += a[64 x 64] * b[N x 64]^T. The factors lie in shared memory in lines of 128 bytes, in which
// piece p of 16 bytes of line r is at place p ^ r % 8. Each warp holds 16 rows of the sum, as `mma` does, 8 columns at a time.
// Unless it `adds`, the sum starts from 0. It may not be touched between the start and the finish, which waits for all
// but the latest `Pending` starts.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

MPK_DEVICE void fence_before_warpgroup_mma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#define MPK_8(n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3]), "+f"(d[n + 4]), "+f"(d[n + 5]), "+f"(d[n + 6]), "+f"(d[n + 7])
#define MPK_REGISTERS_16 MPK_8(0)
#define MPK_REGISTERS_32 MPK_REGISTERS_16, MPK_8(8)
#define MPK_REGISTERS_48 MPK_REGISTERS_32, MPK_8(16)
#define MPK_REGISTERS_64 MPK_REGISTERS_48, MPK_8(24)
#define MPK_REGISTERS_80 MPK_REGISTERS_64, MPK_8(32)
#define MPK_REGISTERS_96 MPK_REGISTERS_80, MPK_8(40)
#define MPK_REGISTERS_112 MPK_REGISTERS_96, MPK_8(48)
#define MPK_REGISTERS_128 MPK_REGISTERS_112, MPK_8(56)
#define MPK_REGISTERS_144 MPK_REGISTERS_128, MPK_8(64)
#define MPK_REGISTERS_160 MPK_REGISTERS_144, MPK_8(72)
#define MPK_REGISTERS_176 MPK_REGISTERS_160, MPK_8(80)
#define MPK_REGISTERS_192 MPK_REGISTERS_176, MPK_8(88)
#define MPK_SUMS_16 "%3,%4,%5,%6,%7,%8,%9,%10"
#define MPK_SUMS_32 MPK_SUMS_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define MPK_SUMS_48 MPK_SUMS_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define MPK_SUMS_64 MPK_SUMS_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define MPK_SUMS_80 MPK_SUMS_64 ",%35,%36,%37,%38,%39,%40,%41,%42"
#define MPK_SUMS_96 MPK_SUMS_80 ",%43,%44,%45,%46,%47,%48,%49,%50"
#define MPK_SUMS_112 MPK_SUMS_96 ",%51,%52,%53,%54,%55,%56,%57,%58"
#define MPK_SUMS_128 MPK_SUMS_112 ",%59,%60,%61,%62,%63,%64,%65,%66"
#define MPK_SUMS_144 MPK_SUMS_128 ",%67,%68,%69,%70,%71,%72,%73,%74"
#define MPK_SUMS_160 MPK_SUMS_144 ",%75,%76,%77,%78,%79,%80,%81,%82"
#define MPK_SUMS_176 MPK_SUMS_160 ",%83,%84,%85,%86,%87,%88,%89,%90"
#define MPK_SUMS_192 MPK_SUMS_176 ",%91,%92,%93,%94,%95,%96,%97,%98"
// The factors are listed as results only to come first, and so have the same numbers for every N.
#define MPK_WGMMA(n)                                                                                                 \
  MPK_DEVICE void wgmma(float (&d)[n / 2], uint64_t a, uint64_t b, int adds) {                                       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;"                                                             \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" MPK_SUMS_##n "}, %0, %1, p, 1, 1, 0, 0; }" \
                 : "+l"(a), "+l"(b), "+r"(adds), MPK_REGISTERS_##n::"memory");                                       \
  }
MPK_WGMMA(16) MPK_WGMMA(32) MPK_WGMMA(48) MPK_WGMMA(64) MPK_WGMMA(80) MPK_WGMMA(96)
MPK_WGMMA(112) MPK_WGMMA(128) MPK_WGMMA(144) MPK_WGMMA(160) MPK_WGMMA(176) MPK_WGMMA(192)

// The same with `a` in registers, whose numbers follow those of the sum.
#define MPK_WGMMA_FROM_REGISTERS(n, x, y, z, w, transposed)                                                      \
  template <int Transposed = 0>                                                                                  \
  MPK_DEVICE void wgmma(float (&d)[n / 2], uint4 a, uint64_t b, int adds) {                                      \
    const auto [a0, a1, a2, a3] = a;                                                                             \
    int unused;                                                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16" \
                 "{" MPK_SUMS_##n "}, {%" #x ",%" #y ",%" #z ",%" #w "}, %1, p, 1, 1, %" #transposed "; }"       \
                 : "=r"(unused), "+l"(b), "+r"(adds), MPK_REGISTERS_##n                                          \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "n"(Transposed) : "memory");                              \
  }
MPK_WGMMA_FROM_REGISTERS(16, 11, 12, 13, 14, 15) MPK_WGMMA_FROM_REGISTERS(32, 19, 20, 21, 22, 23)
MPK_WGMMA_FROM_REGISTERS(48, 27, 28, 29, 30, 31) MPK_WGMMA_FROM_REGISTERS(64, 35, 36, 37, 38, 39)
MPK_WGMMA_FROM_REGISTERS(80, 43, 44, 45, 46, 47) MPK_WGMMA_FROM_REGISTERS(96, 51, 52, 53, 54, 55)
MPK_WGMMA_FROM_REGISTERS(112, 59, 60, 61, 62, 63) MPK_WGMMA_FROM_REGISTERS(128, 67, 68, 69, 70, 71)

// Keeps the compiler from moving a use of the sum across the instructions around it.
template <int Count>
MPK_DEVICE void pin(float (&sum)[Count]) {
#pragma unroll
  for (float& each : sum) asm volatile("" : "+f"(each)::"memory");
}

// For elements 16 n on: the address, 1,024 bytes from one 8 lines to the next, and the 128-byte swizzle.
MPK_DEVICE uint64_t descriptor(const char* tile, int n) {
  return (((shared_address(tile) & (kPairs ? 0xfffff : ~0u)) >> 4) + (1 << 16) + 2 * n) | 64ull << 32 | 1ull << 62;
}

// Here `a` is this warp's 16 rows, as `mma` takes them.
template <int Count>
MPK_DEVICE void start_warpgroup_mma(float (&sum)[Count], uint4 (&a)[4], const char* b, bool adds) {
  pin(sum);
#pragma unroll
  for (uint4& each : a) asm volatile("" : "+r"(each.x), "+r"(each.y), "+r"(each.z), "+r"(each.w));  // ready before the fence
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int n = 0; n < 4; ++n) wgmma(sum, a[n], descriptor(b, n), adds || n > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Count>
MPK_DEVICE void start_warpgroup_mma(float (&sum)[Count], const char* a, const char* b, bool adds = true) {
  pin(sum);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int n = 0; n < 4; ++n) wgmma(sum, descriptor(a, n), descriptor(b, n), adds || n > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Here `b` is not swizzled, and `a[n]` multiplies its part at `offset(n)`. It is made of 8 x 8 matrices, which lie
// AlongK and AlongN bytes apart. Their lines run along K, or if Transposed along N.
template <int AlongK, int AlongN, bool Transposed, int Count, int Steps, class Offset>
MPK_DEVICE void start_warpgroup_mma(float (&sum)[Count], uint4 (&a)[Steps], const char* b, Offset offset, bool adds) {
  const uint32_t first = __reduce_max_sync(~0u, (shared_address(b) & 0xfffff) / 16 + (AlongK / 16 << 16));  // uniform, to ptxas
  pin(sum);
#pragma unroll
  for (uint4& each : a) asm volatile("" : "+r"(each.x), "+r"(each.y), "+r"(each.z), "+r"(each.w));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int n = 0; n < Steps; ++n) wgmma<Transposed>(sum, a[n], (first + offset(n) / 16) | uint64_t(AlongN / 16) << 32, adds || n > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending = 0, class... Sums>
MPK_DEVICE void finish_warpgroup_mma(Sums&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(finished), ...);
}

MPK_DEVICE void fence_after_warpgroup_mma() {}

#else  // Only Hopper has wgmma.

MPK_DEVICE void fence_before_warpgroup_mma() {}

// For elements 16 n on. The lane's part of an address is added first, so that the rest costs no register.
template <int Count>
MPK_DEVICE void add_step(float (&sum)[Count], uint4 a, const char* b, int n) {
  const int lane = thread_index() % 32;
  const char* line = b + ((lane / 16 * 8 + lane % 8) * 128 + ((2 * n + lane / 8 % 2) ^ lane % 8) * 16);
#pragma unroll
  for (int i = 0; i < Count; i += 8) {
    const uint4 columns = load_matrices(line + 2 * i * 128);
    mma(reinterpret_cast<float (&)[4]>(sum[i]), a, {columns.x, columns.y});
    mma(reinterpret_cast<float (&)[4]>(sum[i + 4]), a, {columns.z, columns.w});
  }
}

template <int Count>
MPK_DEVICE void start_warpgroup_mma(float (&sum)[Count], uint4 (&a)[4], const char* b, bool adds) {
#pragma unroll
  for (float& each : sum) each = adds ? each : 0;
#pragma unroll
  for (int n = 0; n < 4; ++n) add_step(sum, a[n], b, n);
}

template <int Count>
MPK_DEVICE void start_warpgroup_mma(float (&sum)[Count], const char* a, const char* b, bool adds = true) {
  const int lane = thread_index() % 32, line = thread_index() / 32 % 4 * 16 + lane % 16;
#pragma unroll
  for (float& each : sum) each = adds ? each : 0;
  // Given several steps at once, ptxas loads ahead until no register is left, and then spills.
#pragma unroll(Count > 32 ? 1 : 4)
  for (int n = 0; n < 4; ++n) add_step(sum, load_matrices(a + line * 128 + ((2 * n + lane / 16) ^ lane % 8) * 16), b, n);
}

template <int AlongK, int AlongN, bool Transposed, int Count, int Steps, class Offset>
MPK_DEVICE void start_warpgroup_mma(float (&sum)[Count], uint4 (&a)[Steps], const char* b, Offset offset, bool adds) {
  const int lane = threadIdx.x % 32, own = lane / 16 * AlongN + lane / 8 % 2 * AlongK + lane % 8 * 16;
#pragma unroll
  for (float& each : sum) each = adds ? each : 0;
#pragma unroll
  for (int n = 0; n < Steps; ++n) {
#pragma unroll
    for (int i = 0; i < Count; i += 8) {
      const char* line = b + offset(n) + i / 4 * AlongN + own;
      const uint4 columns = Transposed ? load_matrices_transposed(line) : load_matrices(line);
      mma(reinterpret_cast<float (&)[4]>(sum[i]), a[n], {columns.x, columns.y});
      mma(reinterpret_cast<float (&)[4]>(sum[i + 4]), a[n], {columns.z, columns.w});
    }
  }
}

template <int Pending = 0, class... Sums>
MPK_DEVICE void finish_warpgroup_mma(Sums&...) {}

// Orders the reads of the factors, which here are ordinary ones, before later bulk copies.
MPK_DEVICE void fence_after_warpgroup_mma() {
  if constexpr (kBulkCopy) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#endif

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
