// Routing, and matmuls with the experts that rows have chosen.
//
// A task takes its columns of every chosen expert, in the order of their numbers. So each expert is read once
// for the whole batch, all tasks are the same size, and a row's sum has one order whatever the others choose.
#pragma once
#include <mpk/ops/batch_matmul.cuh>

namespace mpk {

// Each row's Count largest values, and their columns. As in torch, NaN counts as largest.
template <int Count, int Rows, int Columns>
MPK_DEVICE Pair<Tile<Rows, Count>, Tile<Rows, Count>> top_k(const Tile<Rows, Columns>& tile) {
  using Layout = Tile<Rows, Columns>;
  static_assert(Layout::kNarrow);
  constexpr uint32_t kSign = 1u << 31;
  Pair<Tile<Rows, Count>, Tile<Rows, Count>> result = {};
  result.first.width = result.second.width = Count;
#pragma unroll
  for (int r = 0; r < Layout::kOwnRows; ++r) {
    if (tile.row(r) >= Rows) continue;
    uint32_t keys[Layout::kOwnQuads * 4];  // in the order of the values; 0 is out of the running
#pragma unroll
    for (int n = 0; n < Layout::kOwnQuads * 4; ++n) {
      const float value = tile.values[r][n / 4][n % 4];
      const uint32_t bits = value != value ? ~kSign : ptx::as_bits(value + 0.0f);
      keys[n] = !tile.counts(n / 4, n % 4) ? 0 : bits & kSign ? ~bits : bits | kSign;
    }
#pragma unroll
    for (int place = 0; place < Count; ++place) {
      uint32_t own = 0, own_column = 0;
#pragma unroll
      for (int n = 0; n < Layout::kOwnQuads * 4; ++n)
        if (keys[n] > own) own = keys[n], own_column = tile.column(n / 4) + n % 4;
      const uint32_t best = ptx::warp_max(own), column = ~ptx::warp_max(own == best ? ~own_column : 0);
#pragma unroll
      for (int n = 0; n < Layout::kOwnQuads * 4; ++n)
        if (tile.column(n / 4) + n % 4 == column) keys[n] = 0;
      if (lane() == place / 4 % 32) {
        result.first.values[r][place / 128][place % 4] = ptx::as_float(best & kSign ? best ^ kSign : ~best);
        result.second.values[r][place / 128][place % 4] = column;
      }
    }
  }
  return result;
}

// The rows of x that chose one expert. A row of Parts parts has 8 columns of each in turn.
template <int Rows, int Parts>
struct ChosenRows {
  const bf16* own[(Rows + 7) / 8];  // null for a row that did not
};

template <int Rows, int Parts>
MPK_DEVICE uint4 read_plane(const ChosenRows<Rows, Parts>& x, int first_row, int k, int end) {
  const bf16* row = x.own[least(first_row, Rows - 1) / 8];
  return row && k + lane() % 4 * 8 < end ? *reinterpret_cast<const uint4*>(row + (k + lane() % 4 * 8) * Parts) : uint4{};
}

template <int Rows, int Chosen, int Group, int AllExperts, int Columns, int K, int Count>
class Experts {
  using Product = BatchMatmul<Rows, Group, Columns, K, Count, Unordered>;
  using Weight = typename Matmul<Columns, K, Count, Unordered>::Weight;
  using Choices = Tile<Rows, Chosen>;
  static_assert(Rows <= 32, "lane r looks after row r");

 public:
  template <int Width>
  struct Products { Tile<Rows, Width> of[Count]; };

  template <class Fetcher>
  MPK_DEVICE static void fetch(Fetcher& fetcher, Strided<Tagged<bf16>> choices, uint32_t tag, const Weight (&weights)[Count],
                               int64_t expert_bytes, int pitch_bytes, int width) {
    fetcher.unforeseen([&](auto& loader) {
      uint32_t wanted[(AllExperts + 31) / 32] = {};
      read_choices(loader, choices, tag, [&](int expert) {
#pragma unroll
        for (int n = 0; n * 32 < AllExperts; ++n) wanted[n] |= uint32_t(expert / 32 == n) << expert % 32;
      });
#pragma unroll 1
      for (int first = 0; first < AllExperts; first += 32) {
        uint32_t left = 0;
#pragma unroll
        for (int n = 0; n * 32 < AllExperts; ++n) left |= n * 32 == first ? wanted[n] : 0;
#pragma unroll 1
        for (; left; left &= left - 1) {
          Weight own[Count];
#pragma unroll
          for (int n = 0; n < Count; ++n)
            own[n] = {static_cast<const char*>(weights[n].matrix) + (first + ptx::lowest_bit(left)) * expert_bytes, weights[n].row};
          Product::fetch(loader, own, pitch_bytes, width);
        }
      }
    });
  }

  // Each row's product with each of its experts.
  template <class Input>
  MPK_DEVICE static Products<Chosen * Columns> spread(RingReader& ring, const Input& x, const Choices& choices, int width) {
    Products<Chosen * Columns> products = {};
    each_expert<1>(ring, x, choices, width, [&](int group, int own_part) {
#pragma unroll
      for (int weight = 0; weight < Count; ++weight) {
        auto& product = products.of[weight];
        product.width = Chosen * width;
        product.each_quad([&](int r, int q) {
          const int at = product.column(q), column = at / (8 * Chosen) * 8 + at % 8;
          const bool mine = part_of(product.row(r), own_part) == at / 8 % Chosen;
          if (mine && product.holds(r, q, product.width) && Product::is_summed(group, weight, column))
            product.set_quad(r, q, Product::sum_at(group, weight, product.row(r), column));
        });
      }
    });
    return products;
  }

  // The sum of the products of each row's parts with their experts, each times its share.
  template <class Input>
  MPK_DEVICE static Products<Columns> sum(RingReader& ring, const Input& x, const Choices& choices, const Choices& shares, int width) {
    publish(shares, scratch<Routes>().shares);
    Products<Columns> products = {};
    each_expert<Chosen>(ring, x, choices, width, [&](int group, int own_part) {
#pragma unroll
      for (int weight = 0; weight < Count; ++weight) {
        auto& product = products.of[weight];
        product.width = width;
        product.each_quad([&](int r, int q) {
          const int row = product.row(r), part = part_of(row, own_part);
          if (part < 0 || !product.holds(r, q, width) || !Product::is_summed(group, weight, product.column(q))) return;
          const float share = scratch<Routes>().shares[row][part];
          const float4 v = Product::sum_at(group, weight, row, product.column(q)), old = product.quad(r, q);
          product.set_quad(r, q, {fmaf(share, v.x, old.x), fmaf(share, v.y, old.y), fmaf(share, v.z, old.z), fmaf(share, v.w, old.w)});
        });
      }
    });
    return products;
  }

 private:
  static constexpr int kQuads = (Chosen + 3) / 4;

  struct Routes {
    typename Product::Scratch sums;
    float choices[Rows][4 * kQuads], shares[Rows][4 * kQuads];
  };

  // Whatever a choice holds, it names an expert that exists.
  MPK_DEVICE static int expert_of(float choice) { return choice >= 0 && choice < AllExperts ? int(choice) : 0; }

  MPK_DEVICE static int part_of(int row, int own_part) { return int(ptx::shuffle(own_part, row)); }

  template <class Loader, class Visit>
  MPK_DEVICE static void read_choices(Loader& loader, Strided<Tagged<bf16>> choices, uint32_t tag, Visit visit) {
    constexpr int kAtOnce = Rows * kQuads < 8 ? Rows * kQuads : 8;
#pragma unroll 1
    for (int first = 0; first < Rows * kQuads; first += kAtOnce) {
      uint4 quads[kAtOnce];
      const auto place = [&](int n) { return least(first + n, Rows * kQuads - 1); };
      const bool arrived = loader.wait([&] {
        uint32_t differences = 0;
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n)
          quads[n] = ptx::load_relaxed(reinterpret_cast<const uint4*>(choices(place(n) / kQuads)) + place(n) % kQuads);
#pragma unroll
        for (const uint4& quad : quads) differences |= (quad.x ^ tag) | (quad.y ^ tag) | (quad.z ^ tag) | (quad.w ^ tag);
        return (differences & ~kPayload) == 0;
      });
      if (!arrived) return;
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const uint32_t words[] = {quads[n].x, quads[n].y, quads[n].z, quads[n].w};
#pragma unroll
        for (int e = 0; e < 4; ++e)
          if (Chosen % 4 == 0 || place(n) % kQuads * 4 + e < Chosen) visit(expert_of(ptx::as_float(words[e] & kPayload)));
      }
    }
  }

  MPK_DEVICE static void publish(const Choices& tile, float (&to)[Rows][4 * kQuads]) {
    tile.each_quad([&](int r, int q) {
      if (tile.holds(r, q, Chosen)) *reinterpret_cast<float4*>(&to[tile.row(r)][tile.column(q)]) = tile.quad(r, q);
    });
  }

  MPK_DEVICE static Strided<const bf16> in_memory(Strided<const bf16> x) { return x; }

  template <int Width>
  MPK_DEVICE static Strided<const bf16> in_memory(const Tile<Rows, Width>& x) {
    constexpr int kPitch = (Width + 7) / 8 * 8 + 8;  // neighbouring rows fall on different banks
    struct Staged : Routes { bf16 x[Rows][kPitch]; };
    auto& staged = scratch<Staged>().x;
    x.each_quad([&](int r, int q) {
      if (x.holds(r, q, Width)) *reinterpret_cast<uint2*>(&staged[x.row(r)][x.column(q)]) = x.packed_quad(r, q);
    });
    return {staged[0], kPitch};
  }

  // `collect(group, part)` is told, in lane r, which of row r's choices the expert is; -1 if none.
  template <int Parts, class Input, class Collect>
  MPK_DEVICE static void each_expert(RingReader& ring, const Input& input, const Choices& choices, int width, Collect collect) {
    const Strided<const bf16> x = in_memory(input);
    publish(choices, scratch<Routes>().choices);
    sync_compute_warps();
    int own[Chosen];
#pragma unroll
    for (int part = 0; part < Chosen; ++part) own[part] = expert_of(scratch<Routes>().choices[least(lane(), Rows - 1)][part]);
#pragma unroll 1
    for (int expert = -1;;) {
      int next = AllExperts, own_part = -1;
#pragma unroll
      for (int part = 0; part < Chosen; ++part)
        if (own[part] > expert && own[part] < next) next = own[part], own_part = part;
      expert = ~ptx::warp_max(~uint32_t(next));
      if (expert == AllExperts) return;
      if (next != expert) own_part = -1;
      ChosenRows<Rows, Parts> rows;
#pragma unroll
      for (int first = 0; first < Rows; first += 8) {
        const int row = least(first + lane() / 4, Rows - 1), part = part_of(row, own_part);
        rows.own[first / 8] = part < 0 ? nullptr : x(row) + (Parts > 1 ? 8 * part : 0);
      }
      Product::multiply(ring, rows, width, {}, [&](int group) { collect(group, own_part); });
      sync_compute_warps();
    }
  }
};

}  // namespace mpk
