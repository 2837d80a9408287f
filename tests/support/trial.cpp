#include "support/trial.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <sstream>
#include <stdexcept>

#include "support/machine.hpp"

namespace shoal::test {
namespace {

using C = Collective;
constexpr std::size_t guard_bytes = 64;

bool is_one_of(C collective, std::initializer_list<C> list) {
  return std::find(list.begin(), list.end(), collective) != list.end();
}

// Gives the `Call` that a public method would run.
struct Describe : Calls<Describe> {
  Call run(const Call& call) const { return call; }
};

void choose_type_and_operator(Case& what) {
  what.type = static_cast<DataType>(mix(what.seed, 1) % data_type_count);
  what.op = static_cast<Reduce>(mix(what.seed, 2) % reduce_count);
  if (!can_reduce(what.type, what.op)) what.op = Reduce::sum;
}

// The reference adds in rank order, which a network keeps only in the reproducible mode.
Floats floats_for(const Case& what) {
  return over_network() && std::getenv("SHOAL_REPRODUCIBLE") == nullptr ? Floats::exact
                                                                        : what.floats;
}

}  // namespace

Trial::Trial(const Case& what, const Communicator& group)
    : case_(what),
      rank_(group.rank()),
      size_(group.size()),
      sent_(layout_of(rank_, true)),
      received_(layout_of(rank_, false)) {
  const std::size_t width = size_of(what.type);
  const bool aliased = what.in_place && what.collective != C::send &&
                       (rank_ == what.root || !is_one_of(what.collective, {C::gather, C::scatter}));
  Output in;
  Output out;
  if (aliased) {
    in = out = make_buffer(buffers_[0], std::max(sent_.total, received_.total));
    const auto own_part = [&](Output whole, const Layout& parts) {
      return Output(static_cast<std::byte*>(whole.data) + parts.offsets[rank_] * width,
                    parts.counts[rank_], what.type);
    };
    if (received_.divided && !sent_.divided) in = own_part(out, received_);
    if (sent_.divided && !received_.divided) out = own_part(in, sent_);
  } else {
    in = make_buffer(buffers_[0], sent_.total);
    out = make_buffer(buffers_[1], received_.total);
  }

  const Sequences& sequences = Sequences::of(what.type, what.op, size_, floats_for(what));
  const std::size_t phase = mix(what.seed) >> 32;
  sequences.write(rank_, phase, in.count, static_cast<std::byte*>(in.data));
  std::memcpy(buffers_[0].expected.data(), buffers_[0].memory.get(), buffers_[0].expected.size());
  Buffer& target = buffers_[aliased ? 0 : 1];
  std::byte* expected = &target.expected[static_cast<std::byte*>(out.data) - target.memory.get()];
  for (const Piece& piece : pieces()) {
    sequences.write(piece.source, phase + piece.from, piece.count, expected + piece.to * width);
  }
  make_call(in, out);
}

// A buffer is one part, or a part for each rank.
Trial::Layout Trial::layout_of(int rank, bool sending) const {
  const C collective = case_.collective;
  const bool uneven =
      is_one_of(collective, {C::all_gather_v, C::reduce_scatter_v, C::all_to_all_v});
  const auto count_between = [&](int from, int to) -> std::size_t {
    if (!uneven) return case_.count;
    if (collective == C::all_gather_v) to = from;
    if (collective == C::reduce_scatter_v) from = to;
    if (case_.in_place && from > to) std::swap(from, to);
    const std::uint64_t random = mix(case_.seed, from, to);
    if (random % 4 == 0) return 0;
    return random % 4 == 1 ? (random >> 8) % (case_.count + 1) : case_.count;
  };
  const bool divided =
      is_one_of(collective, {C::all_to_all, C::all_to_all_v}) ||
      (sending ? is_one_of(collective, {C::scatter, C::reduce_scatter, C::reduce_scatter_v})
               : is_one_of(collective, {C::gather, C::all_gather, C::all_gather_v}));
  if (!divided) return {{count_between(rank, rank)}, {0}, count_between(rank, rank)};

  // Each rank may choose its own gaps and order, but a reduction's reference needs them equal.
  const std::uint64_t style = mix(case_.seed, collective == C::reduce_scatter_v ? 0 : rank + 1,
                                  sending || case_.in_place ? 100 : 101);
  Layout layout{std::vector<std::size_t>(size_), std::vector<std::size_t>(size_)};
  layout.divided = true;
  layout.packed = !uneven || style % 3 == 0;
  for (int place = 0; place < size_; ++place) {
    const int peer = !layout.packed && style % 3 == 1 ? size_ - 1 - place : place;
    layout.counts[peer] = sending ? count_between(rank, peer) : count_between(peer, rank);
    layout.offsets[peer] = layout.total;
    layout.total += layout.counts[peer] + (layout.packed ? 0 : mix(style, place) % 5);
  }
  return layout;
}

Output Trial::make_buffer(Buffer& buffer, std::size_t count) {
  const std::uint64_t random = mix(case_.seed, rank_, 200 + (&buffer - buffers_.data()));
  buffer.margin = guard_bytes + (case_.unaligned ? (random >> 8) % 64 : 0);
  const std::size_t bytes = buffer.margin + count * size_of(case_.type) + guard_bytes;
  if (case_.memory == Memory::allocator || (case_.memory == Memory::mixed && random % 2 == 0)) {
    buffer.memory = {static_cast<std::byte*>(allocate(bytes)), deallocate};
  } else {
    buffer.memory = {static_cast<std::byte*>(std::malloc(bytes)), std::free};
  }
  if (!buffer.memory) throw std::bad_alloc();
  // Differs by rank, so that a peer's guard or gap cannot pass for this one's.
  const int filler = 0xa0 + rank_ % 64;
  std::memset(buffer.memory.get(), filler, bytes);
  buffer.expected = {buffer.memory.get(), buffer.memory.get() + bytes};
  return {buffer.memory.get() + buffer.margin, count, case_.type};
}

std::vector<Trial::Piece> Trial::pieces() const {
  const std::size_t count = case_.count;
  const int root = case_.root;
  if (rank_ != root && is_one_of(case_.collective, {C::reduce, C::gather})) return {};
  std::vector<Piece> pieces;
  switch (case_.collective) {
    case C::all_reduce:
    case C::reduce: return {{Sequences::reduced, 0, 0, count}};
    case C::broadcast: return {{root, 0, 0, count}};
    case C::scatter: return {{root, rank_ * count, 0, count}};
    case C::reduce_scatter:
    case C::reduce_scatter_v:
      return {{Sequences::reduced, sent_.offsets[rank_], 0, sent_.counts[rank_]}};
    case C::send: return {{(rank_ + size_ - root) % size_, 0, 0, count}};
    case C::barrier: return {};
    default:
      for (int peer = 0; peer < size_; ++peer) {
        const std::size_t from = sent_.divided ? layout_of(peer, true).offsets[rank_] : 0;
        pieces.push_back({peer, from, received_.offsets[peer], received_.counts[peer]});
      }
      return pieces;
  }
}

void Trial::make_call(Input in, Output out) {
  const int root = case_.root;
  const Reduce op = case_.op;
  // What only the root uses, the others give or leave out.
  const bool omit = rank_ != root && mix(case_.seed, rank_, 300) % 2 == 0;
  const auto parts = [](const Layout& layout) {
    return layout.packed ? Parts(layout.counts) : Parts(layout.counts, layout.offsets);
  };
  const Describe calls;
  switch (case_.collective) {
    case C::all_reduce: call_ = calls.all_reduce(in, out, op); break;
    case C::reduce: call_ = calls.reduce(in, omit ? Output() : out, root, op); break;
    case C::broadcast:
      call_ = case_.in_place ? calls.broadcast(out, root)
                             : calls.broadcast(omit ? Input() : in, out, root);
      break;
    case C::all_gather: call_ = calls.all_gather(in, out); break;
    case C::reduce_scatter: call_ = calls.reduce_scatter(in, out, op); break;
    case C::gather: call_ = calls.gather(in, omit ? Output() : out, root); break;
    case C::scatter: call_ = calls.scatter(omit ? Input() : in, out, root); break;
    case C::all_to_all: call_ = calls.all_to_all(in, out); break;
    case C::barrier: call_ = calls.barrier(); break;
    case C::all_gather_v: call_ = calls.all_gather_v(in, out, parts(received_)); break;
    case C::reduce_scatter_v: call_ = calls.reduce_scatter_v(in, parts(sent_), out, op); break;
    case C::all_to_all_v:
      call_ = calls.all_to_all_v(in, parts(sent_), out, parts(received_));
      break;
    default: {
      const auto tag = static_cast<int>(case_.seed % 3);
      batch_.send(in, (rank_ + root) % size_, tag).recv(out, (rank_ + size_ - root) % size_, tag);
    }
  }
}

void Trial::compare(const Buffer& buffer, std::size_t begin, std::size_t end) const {
  const std::byte* actual = buffer.memory.get();
  if (std::memcmp(actual + begin, &buffer.expected[begin], end - begin) == 0) return;
  const auto [found, wanted] = std::mismatch(actual + begin, actual + end, &buffer.expected[begin]);
  std::ostringstream text;
  text << to_string(case_.collective) << " of " << case_.count << " x " << to_string(case_.type)
       << " (" << to_string(case_.op) << "), root " << case_.root << ", seed " << case_.seed
       << (case_.in_place ? ", in place" : "") << (case_.unaligned ? ", unaligned" : "")
       << ", on rank " << rank_ << " of " << size_ << ": byte "
       << found - actual - static_cast<std::ptrdiff_t>(buffer.margin) << " of the "
       << (&buffer == buffers_.data() ? "first" : "second") << " buffer is "
       << static_cast<int>(*found) << ", not " << static_cast<int>(*wanted);
  throw std::runtime_error(text.str());
}

void Trial::check() const {
  for (const Buffer& buffer : buffers_) {
    if (buffer.memory) compare(buffer, 0, buffer.expected.size());
  }
}

void Trial::check_guards() const {
  for (const Buffer& buffer : buffers_) {
    if (!buffer.memory) continue;
    compare(buffer, 0, buffer.margin);
    compare(buffer, buffer.expected.size() - guard_bytes, buffer.expected.size());
  }
}

void run_case(const Communicator& group, const Case& what) {
  const Trial trial(what, group);
  trial.start(group);
  trial.check();
}

std::vector<std::size_t> threshold_sizes(std::size_t most) {
  std::vector<std::size_t> sizes = {0, 1};
  for (const std::size_t threshold : {232, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20}) {
    if (threshold <= most) sizes.insert(sizes.end(), {threshold - 1, threshold, threshold + 1});
  }
  return sizes;
}

void sweep(const Communicator& group, const std::vector<std::size_t>& sizes, const Case& like) {
  Case what = like;
  for (const std::size_t bytes : sizes) {
    for (const C collective : every_collective) {
      for (const bool in_place : {false, true}) {
        what.seed = mix(what.seed, group.size());
        choose_type_and_operator(what);
        what.collective = collective;
        what.in_place = in_place;
        what.root = static_cast<int>(mix(what.seed, 3) % group.size());
        // One byte over or under a threshold becomes one element.
        const std::size_t width = size_of(what.type);
        what.count = bytes / width + (width > 1 && bytes % width == 1 ? 1 : 0);
        run_case(group, what);
      }
    }
  }
}

void check_works(const Communicator& group) {
  sweep(group, {24, 1000, 20'000}, {.memory = Memory::mixed, .floats = Floats::exact});
}

Case random_case(std::uint64_t seed, int ranks) {
  Case what{.memory = Memory::mixed, .seed = seed};
  std::uint64_t draws = 2;
  const auto below = [&](std::size_t limit) { return mix(seed, ++draws) % limit; };
  choose_type_and_operator(what);
  what.collective = every_collective[below(every_collective.size())];
  what.root = static_cast<int>(below(ranks));
  what.in_place = below(2) == 0;
  what.unaligned = below(4) == 0;

  const std::size_t kind = below(1000);
  std::size_t bytes = kind < 300   ? below(232)
                      : kind < 600 ? 232
                      : kind < 750 ? below(4096)
                      : kind < 930 ? 4096
                      : kind < 980 ? 16 << 10
                      : kind < 998 ? 64 << 10
                                   : 256 << 10;
  // A threshold applies to a whole message or to one rank's slice of it.
  if (is_one_of(what.collective, {C::all_reduce, C::reduce, C::broadcast}) && below(3) == 0) {
    bytes *= ranks;
  }
  what.count = std::max<std::size_t>(bytes / size_of(what.type) + below(5), 2) - 2;
  return what;
}

}  // namespace shoal::test
