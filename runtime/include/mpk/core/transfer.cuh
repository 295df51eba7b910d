// Tiles to and from global memory. A load has two halves, the request and `tile()`, so that all of a
// task's loads share one trip to L2. Rows are padded in memory, so whole quads always move.
#pragma once
#include <mpk/core/tile.cuh>

namespace mpk {

struct f16 { uint16_t bits; };

// An element whose every 32-bit word holds 16 bits of the value above a 16-bit tag. The tag tells
// which write the word came from, so the data is its own signal.
template <class Element>
struct Tagged { uint32_t words[sizeof(Element) / 2]; };

constexpr uint32_t kPayload = 0xffff0000u;

MPK_DEVICE uint2 read_quad(const bf16* from) { return *reinterpret_cast<const uint2*>(from); }
MPK_DEVICE float4 read_quad(const float* from) { return *reinterpret_cast<const float4*>(from); }
MPK_DEVICE int4 read_quad(const int* from) { return *reinterpret_cast<const int4*>(from); }
MPK_DEVICE uint32_t read_quad(const bool* from) { return *reinterpret_cast<const uint32_t*>(from); }

struct HalfQuad { uint2 words; };
MPK_DEVICE HalfQuad read_quad(const f16* from) { return {*reinterpret_cast<const uint2*>(from)}; }

MPK_DEVICE float4 widen(uint32_t truths) {
  return {float(truths & 1), float(truths >> 8 & 1), float(truths >> 16 & 1), float(truths >> 24 & 1)};
}

MPK_DEVICE float4 widen(HalfQuad quad) {
  const uint2 words = quad.words;
  return {ptx::widen_f16(words.x), ptx::widen_f16(words.x >> 16), ptx::widen_f16(words.y), ptx::widen_f16(words.y >> 16)};
}

MPK_DEVICE float4 widen(float4 quad) { return quad; }
MPK_DEVICE float4 widen(int4 quad) { return {float(quad.x), float(quad.y), float(quad.z), float(quad.w)}; }
MPK_DEVICE float4 widen(uint2 quad) {
  return {ptx::as_float(quad.x << 16), ptx::as_float(quad.x & kPayload), ptx::as_float(quad.y << 16),
          ptx::as_float(quad.y & kPayload)};
}

// Rows that lie `pitch` elements apart; a pitch of 0 repeats one row.
template <class Element>
struct Strided {
  Element* first;
  int pitch;

  MPK_DEVICE Element* operator()(int row) const { return first + row * pitch; }
};

template <class Element>
MPK_DEVICE Strided<Element> strided(Element* first, int pitch) { return {first, pitch}; }

// Rows of a table, chosen by indices that lie `index_pitch` apart.
template <class Element, class Index = int>
struct Gathered {
  const Element* table;
  int pitch;
  const Index* indices;
  int index_pitch;

  MPK_DEVICE const Element* operator()(int row) const { return table + int64_t(indices[row * index_pitch]) * pitch; }
};

template <int Rows, int Columns, class Element>
class Load {
 public:
  using Result = Tile<Rows, Columns>;

  template <class Source>
  MPK_DEVICE Load(Source source, int width) : width(width) {
    Result::each_quad([&](int r, int q) {
      quads[r][q] = {};
      if (Result::holds(r, q, width)) quads[r][q] = read_quad(Result::quad_in(source(Result::row(r)), q));
    });
  }

  MPK_DEVICE Result tile() const {
    Result result;
    result.width = width;
    Result::each_quad([&](int r, int q) { result.set_quad(r, q, widen(quads[r][q])); });
    return result;
  }

 private:
  decltype(read_quad(static_cast<const Element*>(nullptr))) quads[Result::kOwnRows][Result::kOwnQuads];
  int width;
};

MPK_DEVICE float untag(const void*, uint32_t upper, uint32_t lower) { return ptx::as_float((upper & kPayload) | lower >> 16); }
MPK_DEVICE float untag(const int*, uint32_t upper, uint32_t lower) { return float(int((upper & kPayload) | lower >> 16)); }
MPK_DEVICE float untag(const f16*, uint32_t word, uint32_t) { return ptx::widen_f16(word >> 16); }

template <int Rows, int Columns, class Element>
class TaggedLoad {
 public:
  using Result = Tile<Rows, Columns>;

  MPK_DEVICE TaggedLoad(Strided<Tagged<Element>> source, int width, uint32_t tag)
      : source(source), width(width), tag(tag) {
    each_vector([&](uint4& vector, bool held, const uint4* from) {
      vector = {tag, tag, tag, tag};
      if (held) vector = ptx::load_relaxed(from);
    });
  }

  // Whether every word has arrived. Those that have not are requested again.
  MPK_DEVICE bool arrived() {
    bool all = true;
    each_vector([&](uint4& vector, bool, const uint4* from) {
      if (((vector.x ^ tag) | (vector.y ^ tag) | (vector.z ^ tag) | (vector.w ^ tag)) & ~kPayload) {
        vector = ptx::load_relaxed(from);
        all = false;
      }
    });
    return all;
  }

  MPK_DEVICE Result tile() const {
    Result result;
    result.width = width;
    Result::each_quad([&](int r, int q) {
      const uint4 high = vectors[r][q][0], low = kVectors == 2 ? vectors[r][q][kVectors - 1] : uint4{};
      const auto join = [](uint32_t upper, uint32_t lower) { return untag(static_cast<Element*>(nullptr), upper, lower); };
      result.set_quad(r, q, {join(high.x, low.x), join(high.y, low.y), join(high.z, low.z), join(high.w, low.w)});
    });
    return result;
  }

 private:
  static constexpr int kVectors = sizeof(Element) / 2;

  template <class Visit>
  MPK_DEVICE void each_vector(Visit visit) {
    Result::each_quad([&](int r, int q) {
      const uint4* from = reinterpret_cast<const uint4*>(Result::quad_in(source(Result::row(r)), q));
#pragma unroll
      for (int v = 0; v < kVectors; ++v) visit(vectors[r][q][v], Result::holds(r, q, width), from + v);
    });
  }

  uint4 vectors[Result::kOwnRows][Result::kOwnQuads][kVectors];
  Strided<Tagged<Element>> source;
  int width;
  uint32_t tag;
};

template <class... Loads>
MPK_DEVICE void await_tags(uint32_t site, Loads&... loads) {
  wait_until(site, [&] { return (int(loads.arrived()) & ...); });
  ptx::sync_warp();
}

MPK_DEVICE void write_quad(bf16* to, float4 v) {
  *reinterpret_cast<uint2*>(to) = {ptx::pack_bf16(v.x, v.y), ptx::pack_bf16(v.z, v.w)};
}

MPK_DEVICE void write_quad(f16* to, float4 v) {
  *reinterpret_cast<uint2*>(to) = {ptx::pack_f16(v.x, v.y), ptx::pack_f16(v.z, v.w)};
}

MPK_DEVICE void write_quad(bool* to, float4 v) {
  *reinterpret_cast<uint32_t*>(to) = (v.x != 0) | (v.y != 0) << 8 | (v.z != 0) << 16 | (v.w != 0) << 24;
}

MPK_DEVICE void write_quad(float* to, float4 v) { *reinterpret_cast<float4*>(to) = v; }
MPK_DEVICE void write_quad(int* to, float4 v) { *reinterpret_cast<int4*>(to) = {int(v.x), int(v.y), int(v.z), int(v.w)}; }

MPK_DEVICE void write_quad(Tagged<bf16>* to, float4 v, uint32_t tag) {
  const auto word = [&](float value) { return ptx::pack_bf16(0, value) | (tag & ~kPayload); };
  ptx::store_relaxed(reinterpret_cast<uint4*>(to), {word(v.x), word(v.y), word(v.z), word(v.w)});
}

MPK_DEVICE void write_quad(Tagged<f16>* to, float4 v, uint32_t tag) {
  const auto word = [&](float value) { return ptx::pack_f16(0, value) | (tag & ~kPayload); };
  ptx::store_relaxed(reinterpret_cast<uint4*>(to), {word(v.x), word(v.y), word(v.z), word(v.w)});
}

MPK_DEVICE uint32_t bits_as(const Tagged<float>*, float value) { return ptx::as_bits(value); }
MPK_DEVICE uint32_t bits_as(const Tagged<int>*, float value) { return int(value); }

// An element of 32 bits takes two words: a quad's upper halves, and then its lower ones.
template <class Element>
MPK_DEVICE void write_quad(Tagged<Element>* to, float4 v, uint32_t tag) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto word = [&](float value) { return (bits_as(to, value) << 16 * half & kPayload) | (tag & ~kPayload); };
    ptx::store_relaxed(reinterpret_cast<uint4*>(to) + half, {word(v.x), word(v.y), word(v.z), word(v.w)});
  }
}

template <int Rows, int Columns, class Element, class... Tag>
MPK_DEVICE void store(const Tile<Rows, Columns>& tile, Strided<Element> to, int width, Tag... tag) {
  tile.each_quad([&](int r, int q) {
    if (tile.holds(r, q, width)) write_quad(tile.quad_in(to(tile.row(r)), q), tile.quad(r, q), tag...);
  });
}

}  // namespace mpk
