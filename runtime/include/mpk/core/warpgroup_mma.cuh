// A warpgroup's sum[64 x N] += a[64 x 64] * b[N x 64]^T. The factors lie in shared memory in lines of 128 bytes, in which
// piece p of 16 bytes of line r is at place p ^ r % 8. Each warp holds 16 rows of the sum, as `mma` does, 8 columns at a time.
// Unless it `adds`, the sum starts from 0. It may not be touched between the start and the finish, which waits for all
// but the latest `Pending` starts.
#pragma once
#include <mpk/core/ptx.cuh>

namespace mpk::ptx {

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

}  // namespace mpk::ptx
