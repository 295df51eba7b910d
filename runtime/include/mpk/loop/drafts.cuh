// The token loop with drafts. A request has Width rows: its own, and then its drafts, or idle ones.
//
// Every worker hears every row's token, and works out for itself what is kept and what is drafted next. So a round has
// no more meetings than a plain step. All workers append the same tokens to a history, and each reads its own writes.
#pragma once
#include <mpk/loop/decode.cuh>

namespace mpk {

template <int Width, int Longest>
class DraftLoop : public TokenLoop {
  static constexpr int kBatch = kRows / Width;
  static_assert(kRequests == kRows && kRows % Width == 0 && Width > 1 && !kCrowded);

 public:
  using TokenLoop::TokenLoop;

  // With `mpk_loop.look_up`.
  template <int PieceRows = 0>
  MPK_DEVICE bool begin_step() {
    return TokenLoop::begin_step<PieceRows>([&] {
#pragma unroll 1
      for (int request = 0; request < kBatch; ++request) look_up(request);
    });
  }

  MPK_DEVICE bool wants_token() const { return row() < kRows && control().slot[row()] >= 0; }

  // With `mpk_loop.accept`.
  template <bool EndsAtStop>
  MPK_DEVICE void commit(const Worker& worker, Strided<int> next_tokens) {
    hear_all_rows(worker, next_tokens);
    if (row() % Width == 0 && wants_token()) accept<EndsAtStop>(row() / Width);
  }

 protected:
  struct Scratch { uint32_t words[kRows], best[kWarps]; };
  static constexpr int kPlaceBits = 24, kLastPlace = (1 << kPlaceBits) - 1;

  // After the stop tokens come each request's place and length, and then the histories, with room to grow.
  struct History {
    int* tokens;
    int length, made;

    MPK_DEVICE History(const Launch& launch, int request) {
      int* first = const_cast<int*>(launch.stop_tokens) + launch.stop_count;
      made = control().position[request * Width] - launch.requests[kRows + request * Width];
      tokens = first + first[2 * request], length = first[2 * request + 1] + made;
    }
  };

  MPK_DEVICE void look_up(int request) const {
    Control& shared = control();
    const int first = request * Width, slot = shared.slot[first], own = ptx::thread_index();
    const History history(launch, request);
    const int* tokens = history.tokens;
    uint32_t best = 0;  // the length of a match, and how early its continuation starts
    for (int place = own + 1; place < history.length && slot >= 0; place += kThreads) {
      int matched = 0;
      while (matched < least(Longest, place) && tokens[place - 1 - matched] == tokens[history.length - 1 - matched]) ++matched;
      if (matched > best >> kPlaceBits) best = matched << kPlaceBits | kLastPlace - place;
    }
    best = ptx::warp_max(best);
    if (lane() == 0) scratch<Scratch>().best[warp()] = best;
    sync_compute_warps();
    best = ptx::warp_max(scratch<Scratch>().best[lane() % kWarps]);
    if (own > 0 && own < Width) {
      const int place = kLastPlace - (best & kLastPlace);
      const bool drafts = best != 0 && history.made + own < launch.requests[3 * kRows + first];
      shared.token[first + own] = drafts ? tokens[place + (own - 1) % (history.length - place)] : 0;
      shared.position[first + own] = drafts ? shared.position[first] + own : 0;
      shared.slot[first + own] = drafts ? slot : -1;
    }
    sync_compute_warps();
  }

  // Leaves their owners' words in the scratch space.
  MPK_DEVICE void hear_all_rows(const Worker& worker, Strided<int> next_tokens) const {
    sync_compute_warps();  // the sampler is done with that
    if (warp() * 32 < kRows) {
      const bool owned = row() < kRows && owns_row(launch, row());
      const uint32_t word = owned ? announce(worker.epoch, next_tokens) : 0;
      ptx::sync_warp();
      if (row() < kRows) scratch<Scratch>().words[row()] = hear(worker.epoch, owned, word);
    }
    sync_compute_warps();
  }

  // The owner's word goes on unless the launch must end.
  MPK_DEVICE uint32_t announce(uint32_t epoch, Strided<int> next_tokens) const {
    const bool cancelled = await_results(epoch), goes_on = !cancelled && !ptx::load_acquire(launch.faults);
    const uint32_t word = (wants_token() ? *next_tokens(row()) & kTokenBits : 0) | goes_on * kGoesOn | epoch << 31;
    ptx::store_release(decision(), word);
    return word;
  }

  // The host's table of new tokens has a column for each request. The first line of the next kBatch counts their steps.
  template <bool EndsAtStop>
  MPK_DEVICE void accept(int request) const {
    Control& shared = control();
    const History history(launch, request);
    const int first = request * Width, left = wanted - history.made;
    const bool sound = !stopping() && !ptx::load_acquire(launch.faults), tells_host = sound && ptx::block_index() == 0;
    if (tells_host) ptx::store_host(launch.new_tokens + kBatch + request, steps);
    int kept = 0, token = 0;
    bool goes_on = sound;
    for (bool drafted = sound; drafted;) {
      const uint32_t word = scratch<Scratch>().words[first + kept];
      if (!(goes_on = (word & kTokenBits) != (kWithheld & kTokenBits))) break;
      history.tokens[history.length + kept] = token = word & kTokenBits;
      if (tells_host) ptx::store_host(launch.new_tokens + (history.made + kept) * kRequests + request, token);
      const bool wants_more = ++kept < left && !(EndsAtStop && is_stop(token));
      goes_on = wants_more && (word & kGoesOn);  // a cancelled launch still keeps this step's drafts
      drafted = wants_more && kept < Width && shared.slot[first + kept] >= 0 && shared.token[first + kept] == token;
    }
    if (goes_on) shared.token[first] = token, shared.position[first] += kept, shared.steps_granted = steps;
    else shared.slot[first] = -1;
  }
};

}  // namespace mpk
