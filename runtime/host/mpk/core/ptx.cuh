// The host twin of include/mpk/core/ptx.cuh: the same functions, on the emulated machine.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <mpk/machine.cuh>

#define MPK_DEVICE inline
#define MPK_COLD inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

namespace mpk::ptx {

using machine::await_host;
using machine::await_own_copies;
using machine::barrier_arrive_after_copies;
using machine::barrier_init;
using machine::barrier_passed;
using machine::block_index;
using machine::block_row;
using machine::commit_copies;
using machine::copy_async;
using machine::copy_bulk;
using machine::nanoseconds;
using machine::shared_memory;
using machine::spin;
using machine::thread_index;

inline void copy_async_streaming(void* to, const void* from) { copy_async(to, from); }

template <int Pending>
void await_groups_of_copies() { machine::await_groups_of_copies(Pending); }

inline float as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

inline uint32_t as_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}

inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }
inline int lowest_bit(uint32_t bits) { return __builtin_ffs(bits) - 1; }
inline float rsqrt(float value) { return 1 / sqrtf(value); }
inline float log2(float value) { return log2f(value); }
inline float exp2(float value) { return exp2f(value); }
inline float divide(float top, float bottom) { return top / bottom; }

inline uint32_t pack_bf16(float low, float high) {
  const auto round = [](float value) {
    const uint32_t bits = as_bits(value);
    return isnan(value) ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline uint32_t pack_f16(float low, float high) {
  const auto round = [](float value) -> uint32_t {
    const uint32_t sign = as_bits(value) >> 16 & 0x8000;
    if (!(fabsf(value) < 65520)) return isnan(value) ? 0x7fff : sign | 0x7c00;
    // A mantissa that rounds up to the next power of two carries into the exponent.
    const int exponent = ilogbf(fmaxf(fabsf(value), 0x1p-14f));
    return sign | (((exponent + 14) << 10) + int(nearbyintf(ldexpf(fabsf(value), 10 - exponent))));
  };
  return round(low) | round(high) << 16;
}

inline float widen_f16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float finite = exponent ? ldexpf(1024 + mantissa, exponent - 25) : ldexpf(mantissa, -24);
  return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : mantissa ? NAN : INFINITY);
}

inline uint32_t multiply_add_bf16_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) { return as_float(a >> shift << 16) * as_float(b >> shift << 16) + as_float(c >> shift << 16); };
  return pack_bf16(half(0), half(16));
}

inline uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) { return multiply_add_bf16_pairs(a, b, 0x80008000u); }

inline uint32_t repeat_half(uint32_t word, bool high) { return uint16_t(word >> 16 * high) * 0x10001u; }
inline uint32_t blend(uint32_t mask, uint32_t set, uint32_t clear) { return (mask & set) | (~mask & clear); }
inline uint32_t and_or(uint32_t value, uint32_t mask, uint32_t other) { return (value & mask) | other; }

template <int First>
uint32_t spread_bytes(uint32_t word) { return (word >> 8 * First & 0x00ff00ffu) | (word >> 8 * First & 0x00800080u) * 0x1fe; }

inline int own_lane() { return thread_index() % 32; }
inline void sync_warp() { machine::exchange({}); }

template <int Barrier, int Threads>
void sync_threads() { machine::sync_threads(Barrier, Threads); }

inline bool any(bool vote) {
  const machine::Offer* offers = machine::exchange({{vote}});
  for (int lane = 0; lane < 32; ++lane) vote |= offers[lane].words[0];
  return vote;
}

inline uint32_t ballot(bool vote) {
  const machine::Offer* offers = machine::exchange({{vote}});
  uint32_t votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= offers[lane].words[0] << lane;
  return votes;
}

inline uint32_t warp_max(uint32_t value) {
  const machine::Offer* offers = machine::exchange({{value}});
  for (int lane = 0; lane < 32; ++lane) value = offers[lane].words[0] > value ? offers[lane].words[0] : value;
  return value;
}

inline float shuffle(float value, int lane) { return as_float(machine::exchange({{as_bits(value)}})[lane & 31].words[0]); }
inline float shuffle_xor(float value, int mask) { return shuffle(value, own_lane() ^ mask); }

// An 8 x 8 matrix lies in one word of each lane: lane 4 r + c holds columns 2 c and 2 c + 1 of row r.
inline uint32_t matrix_element(const machine::Offer* offers, int word, int row, int column) {
  return offers[row * 4 + column / 2].words[word] >> column % 2 * 16 & 0xffff;
}

template <class Widen>
void mma_by(Widen widen, float (&sum)[4], uint4 a, uint2 b) {
  const machine::Offer* offers = machine::exchange({{a.x, a.y, a.z, a.w, b.x, b.y}});
  for (int i = 0; i < 4; ++i) {
    const int row = own_lane() / 4, column = own_lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k)
      sum[i] += widen(matrix_element(offers, i / 2 + k / 8 * 2, row, k % 8)) * widen(matrix_element(offers, 4 + k / 8, column, k % 8));
  }
}

inline void mma(float (&sum)[4], uint4 a, uint2 b) { mma_by([](uint32_t bits) { return as_float(bits << 16); }, sum, a, b); }
inline void mma_f16(float (&sum)[4], uint4 a, uint2 b) { mma_by(widen_f16, sum, a, b); }

inline uint32_t transpose_matrix(uint32_t matrix) {
  const machine::Offer* offers = machine::exchange({{matrix}});
  const int row = own_lane() % 4 * 2, column = own_lane() / 4;
  return matrix_element(offers, 0, row, column) | matrix_element(offers, 0, row + 1, column) << 16;
}

inline uint4 load_matrices(const void* row, bool transposed = false) {
  machine::Offer own = {};
  memcpy(own.words, row, 16);
  const machine::Offer* rows = machine::exchange(own);
  const int major = own_lane() / 4, minor = own_lane() % 4;
  const auto load = [&](int matrix) {
    const auto element = [&](int r, int c) { return rows[matrix * 8 + r].words[c / 2] >> c % 2 * 16 & 0xffff; };
    return transposed ? element(2 * minor, major) | element(2 * minor + 1, major) << 16
                      : element(major, 2 * minor) | element(major, 2 * minor + 1) << 16;
  };
  return {load(0), load(1), load(2), load(3)};
}

inline uint4 load_matrices_transposed(const void* row) { return load_matrices(row, true); }

inline uint2 load_two_matrices(const void* row, bool transposed = false) {
  const uint4 four = load_matrices(row, transposed);
  return {four.x, four.y};
}

inline uint2 load_two_matrices_transposed(const void* row) { return load_two_matrices(row, true); }

inline uint4 load_relaxed(const uint4* address) { return *address; }
inline uint32_t load_acquire(const uint32_t* address) { return *address; }
inline int load_shared_acquire(const int* address) { return *address; }
inline int load_host(const int* address) { return *static_cast<const volatile int*>(address); }
inline uint4 load_host_quad(const uint4* address) { return *address; }
inline void store_host(int* address, int value) { *static_cast<volatile int*>(address) = value; }
inline void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

// The GPU promises no more than that each word arrives whole.
inline void store_relaxed(uint4* address, uint4 v) {
  address->x = v.x, address->w = v.w;
  machine::wrote_global();
  address->y = v.y, address->z = v.z;
  machine::wrote_global();
}

inline void store_release(uint32_t* address, uint32_t value) {
  *address = value;
  machine::wrote_global();
}

inline uint32_t load_acquire_system(const uint32_t* address) { return __atomic_load_n(address, __ATOMIC_ACQUIRE); }
inline void store_release_system(uint32_t* address, uint32_t value) { store_release(address, value); }
inline uint32_t increment(uint32_t* address, uint32_t amount = 1) { return (*address += amount) - amount; }
inline uint32_t increment_ordered(uint32_t* address, uint32_t amount) { return increment(address, amount); }
inline uint32_t increment_wrapping(uint32_t* address, uint32_t last) { return increment(address, *address >= last ? -*address : 1); }
inline uint32_t swap(uint32_t* address, uint32_t value) { return increment(address, value - *address); }
inline uint32_t add_shared(uint32_t* address, uint32_t amount) { return (*address += amount) - amount; }
inline void increment_release(uint32_t* address, uint32_t amount = 1) { store_release(address, *address + amount); }

inline void store_shared_release(int* address, int value) {
  *address = value;
  machine::wrote_shared();
}

inline void store_shared_relaxed(int* address, int value) { store_shared_release(address, value); }
inline int shared_offset(const void* pointer) { return static_cast<const char*>(pointer) - shared_memory(); }
inline bool shared_memory_is_in_place() { return true; }
inline bool elect() { return own_lane() == 0; }
inline void nap(int) {}
constexpr int kComputeRegisters = 224;
inline void take_registers() {}
inline void give_registers() {}
inline void acquire_tensor_map(const void*) {}

inline void copy_box(void* to, const void* map, int column, int row, uint64_t* barrier, bool) {
  machine::copy_box(to, *static_cast<const machine::TensorMap*>(map), column, row, barrier);
}

using machine::sync_pair;

inline void barrier_arrive_at_partner(uint64_t* barrier) {
  const machine::AtPartner partner;
  machine::barrier_arrive(partner(barrier), 0);
}

inline void store_at_partner(int* address, int value) {
  *machine::AtPartner()(address) = value;
  machine::wrote_global();
}

inline int load_from_partners_store(const int* address) { return *address; }

inline void copy_box_to_pair(void* to, const void* map, int column, int row, uint64_t* barrier) {
  copy_box(to, map, column, row, barrier, false);
  const machine::AtPartner partner;
  copy_box(partner(to), map, column, row, partner(barrier), false);
}

inline bool barrier_passed_now(uint64_t* barrier, uint32_t parity) { return barrier_passed(barrier, parity); }
inline void prefetch_box_to_l2(const void*, int, int) {}
inline void prefetch_to_l1(const void*) {}
inline void prefetch_to_l2(const void*, int) {}
inline void barrier_arrive(uint64_t* barrier) { machine::barrier_arrive(barrier, 0); }
inline void barrier_arrive_expecting(uint64_t* barrier, int bytes) { machine::barrier_arrive(barrier, bytes); }
inline void fence_before_bulk() {}
inline void fence_shared_before_bulk() {}

}  // namespace mpk::ptx
