// Decoders from stored weights to bfloat16. runtime/weights/codecs.py defines the formats.
//
// A slice is 128 elements of one row, stored as planes of 32 16-bit cells. Cell n of the planes
// decodes to cell n of four planes. Each of four lanes holds 8 cells of every plane, in the order of the MMA's
// operands: word j of lane c in plane p has elements 32 p + 8 j + 2 c and the next.
#pragma once
#include <mpk/core/block.cuh>

namespace mpk {

static_assert(kSlice == 128);

template <int Planes>
struct Slice {
  uint4 planes[Planes];
  uint32_t header;

  // A word that depends on each of the reads.
  MPK_DEVICE uint32_t digest() const {
    uint32_t word = header;
#pragma unroll
    for (const uint4& plane : planes) word |= plane.x;
    return word;
  }
};

MPK_DEVICE uint32_t both_halves(uint32_t bits) { return bits * 0x10001u; }

template <class Function, class... Vectors>
MPK_DEVICE uint4 each_word(Function function, Vectors... v) {
  return {function(v.x...), function(v.y...), function(v.z...), function(v.w...)};
}

struct Plain {
  static constexpr int kPlanes = 4, kHeaderBytes = 0, kChunksPerPiece = 1;
  static constexpr bool kByMatrices = true;  // ldmatrix puts the elements in that order

  MPK_DEVICE Slice<4> decode(const Slice<4>& slice) const { return slice; }
};

// Each lane takes 8 neighbouring elements of both factors as they lie. That is quicker, but another order of sums.
struct Unordered : Plain {
  static constexpr bool kByMatrices = false;
};

struct Int4 {
  static constexpr int kPlanes = 1, kHeaderBytes = 2, kChunksPerPiece = 4;
  static constexpr bool kByMatrices = false;

  MPK_DEVICE Slice<4> decode(const Slice<1>& slice) const {
    constexpr uint32_t k128 = 0x43004300u;  // a nibble in the low bits of 128 adds itself to it
    const uint32_t zero = both_halves(slice.header & 15) | k128, scale = both_halves(slice.header >> 4 << 3);
    Slice<4> result;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      result.planes[j] = each_word([&](uint32_t word) {
        return ptx::multiply_bf16_pairs(ptx::subtract_bf16_pairs(ptx::and_or(word >> 4 * j, 0x000f000fu, k128), zero), scale);
      }, slice.planes[0]);
    return result;
  }
};

// E4M3's fields, moved into those of a bfloat16, are its value times 2^-120. No FP8 hardware is needed.
struct Fp8 {
  static constexpr int kPlanes = 2, kHeaderBytes = 2, kChunksPerPiece = 2;
  static constexpr bool kByMatrices = false;

  MPK_DEVICE Slice<4> decode(const Slice<2>& slice) const {
    const uint32_t scale = both_halves(slice.header + (120 << 7));
    Slice<4> result;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      result.planes[j] = each_word([&](uint32_t word) {
        const uint32_t high = j % 2 ? word : word << 8;
        return ptx::multiply_bf16_pairs(ptx::and_or(high >> 4, 0x07f007f0u, high & 0x80008000u), scale);
      }, slice.planes[j / 2]);
    return result;
  }
};

struct Packed {
  static constexpr int kPlanes = 3, kHeaderBytes = 4, kChunksPerPiece = 1;
  static constexpr bool kByMatrices = false;
  static constexpr uint32_t kSpilled = 1u << 31, kEscaped = 1u << 30;

  const char* spills;

  MPK_DEVICE Slice<4> decode(const Slice<3>& slice) const {
    const uint32_t scale = both_halves(((slice.header >> 23 & 127) + 127) << 7);
    Slice<4> result;
#pragma unroll
    for (int j = 0; j < 3; ++j)
      result.planes[j] = each_word([&](uint32_t word) { return ptx::multiply_bf16_pairs(word & 0x87ff87ffu, scale); },
                                   slice.planes[j]);
    result.planes[3] = each_word([&](uint32_t first, uint32_t second, uint32_t third) {
      uint32_t code = first >> 11 & 0x000f000fu;
      code = ptx::and_or(second >> 7, 0x00f000f0u, code);
      code = ptx::and_or(third >> 3, 0x07000700u, code);
      return ptx::multiply_bf16_pairs(ptx::and_or(third << 1, 0x80008000u, code), scale);
    }, slice.planes[0], slice.planes[1], slice.planes[2]);
    if (ptx::any(slice.header & (kSpilled | kEscaped))) mend(result, slice.header);
    return result;
  }

 private:
  MPK_DEVICE void mend(Slice<4>& result, uint32_t header) const {
    const int k = header >> 16 & 127;
    const bool own = (header & kEscaped) && k / 8 % 4 == lane() % 4;
    const uint32_t escape = own ? (header & 0xffff) << k % 2 * 16 : 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto at = [&](int word) { return k / 32 * 4 + k / 2 % 4 == j * 4 + word ? escape : 0; };
      uint4& plane = result.planes[j];
      plane = {plane.x | at(0), plane.y | at(1), plane.z | at(2), plane.w | at(3)};
    }
    // After a fault a stage may hold anything, so its headers are no addresses.
    if ((header & kSpilled) && !stopping()) {
      const uint4* whole = reinterpret_cast<const uint4*>(spills + int64_t(header & ~kSpilled) * 2 * kSlice);
#pragma unroll
      for (int j = 0; j < 4; ++j) result.planes[j] = whole[j * 4 + lane() % 4];
    }
    ptx::sync_warp();
  }
};

}  // namespace mpk
