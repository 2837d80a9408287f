#include "engine/transfers.hpp"

#include <algorithm>

#include "engine/strand.hpp"
#include "select/topology.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t chunk = chunk_bytes(Collective::send, 2);
constexpr std::size_t remote_chunk = std::size_t{128} << 10;
// A loan ends only with the matching receive, and programs count on small sends not to wait for it.
constexpr std::size_t largest_eager = std::size_t{64} << 10;
constexpr std::size_t most_bytes_obliged = std::size_t{4} << 20;
constexpr std::size_t aside_overhead = 128;
// For each peer in one `advance`, so that none can keep the others waiting.
constexpr unsigned chunks_in_a_turn = Port::cell_count;

Signature signature_of(const Request& request) {
  return request.shape.signature.marked(static_cast<std::uint32_t>(request.call->tag));
}

std::size_t bytes_of(Signature signature) { return signature.count * size_of(signature.type()); }

}  // namespace

Transfers::Transfers(Mailbox& mailbox, const Kernels& kernels)
    : mailbox_(mailbox),
      kernels_(kernels),
      lane_(mailbox, transfer_lane, chunk, chunk * (Port::cell_count + 1) / 2),
      peers_(mailbox.size()) {}

int& Transfers::waiting_receives(const Request& request) {
  const int source = request.call->peer;
  return source == any_source ? receives_from_any_ : peers_[source].receives;
}

void Transfers::add(Request& request) {
  if (request.call->collective == Collective::send) return sends_.push(request);
  receives_.push(request);
  ++waiting_receives(request);
  has_new_receives_ = true;
}

bool Transfers::advance(Endings& endings) {
  const std::uint64_t before = steps_taken_;
  small_send_is_stuck_ = false;
  for (Request** link = sends_.head(); *link != nullptr;) {
    if (push(**link)) {
      Request& request = sends_.remove(link);
      finish(request, request.call->peer, endings);
    } else {
      small_send_is_stuck_ |= (*link)->shape.in_bytes <= largest_eager;
      link = &(*link)->next;
    }
  }
  if (std::exchange(has_new_receives_, false)) take_from_asides(endings);
  if (mailbox_.exchange() != nullptr && busy()) mailbox_.exchange()->poll();
  // In turn, so that a receive from any source starves nobody.
  for (int i = 0, rank = first_served_; i < mailbox_.size(); ++i) {
    pull(rank, endings);
    if (++rank == mailbox_.size()) rank = 0;
  }
  return steps_taken_ != before;
}

std::size_t Transfers::chunk_for(int rank) const {
  return mailbox_.is_remote(rank) ? remote_chunk : chunk;
}

bool Transfers::send_chunk(const Request& request, std::size_t position, std::size_t length) {
  const int rank = request.call->peer;
  const std::byte* from = request.shape.in + position;
  if (mailbox_.is_remote(rank)) {
    std::array<iovec, 2> pieces{{{}, {const_cast<std::byte*>(from), length}}};
    return lane_.send_remote(rank, mailbox_.network() * most_stripes, signature_of(request),
                             pieces) == nobody;
  }
  const Message message{signature_of(request), length,
                        request.shape.in_bytes > largest_eager ? from : nullptr, false};
  const auto fill = [&](std::byte* to) { kernels_.copy(from, to, length, Stores::cached); };
  return lane_.send({&rank, 1}, message, fill) == nobody;
}

// Whether the send has completed.
bool Transfers::push(const Request& request) {
  const int rank = request.call->peer;
  Peer& peer = peers_[rank];
  if (peer.sending == nullptr) peer.sending = &request;
  if (peer.sending != &request) return false;

  const std::size_t bytes = request.shape.in_bytes;
  for (unsigned turn = 0; !peer.all_posted; ++turn, count_step(peer)) {
    const std::size_t length = std::min(chunk_for(rank), bytes - peer.sent);
    if (turn == chunks_in_a_turn || !send_chunk(request, peer.sent, length)) return false;
    peer.sent += length;
    peer.all_posted = peer.sent == bytes;
  }
  if (lane_.borrows(rank)) return false;
  peer.sending = nullptr;
  peer.sent = 0;
  peer.all_posted = false;
  return true;
}

bool Transfers::wants(int rank) const {
  const Peer& peer = peers_[rank];
  // Nobody else could take a message to ourselves, so it must not wait for its receive.
  return peer.receiving != nullptr || peer.receives > 0 || receives_from_any_ > 0 ||
         (rank == mailbox_.rank() && peer.sending != nullptr);
}

void Transfers::pull(int rank, Endings& endings) {
  Peer& peer = peers_[rank];
  for (unsigned turn = 0; turn < chunks_in_a_turn; ++turn, count_step(peer)) {
    const bool under_way = peer.receiving != nullptr || peer.aside != nullptr;
    const bool wanted = wants(rank);
    // Ranks that all send many small messages before they receive would otherwise wait for ever.
    const bool obliges = small_send_is_stuck_ && aside_bytes_ < most_bytes_obliged;
    const Cell* cell = wanted || obliges ? lane_.peek(rank) : nullptr;
    if (cell == nullptr || (!wanted && bytes_of(cell->signature) > largest_eager)) return;
    if (!under_way) route(rank, cell->signature);

    const std::size_t bytes = bytes_of(cell->signature);
    const std::size_t length = std::min(chunk_for(rank), bytes - peer.received);
    if (peer.aside != nullptr) peer.aside->data.resize(peer.received + length);
    std::byte* to = peer.aside != nullptr ? peer.aside->data.data() : peer.receiving->shape.out;
    const auto copy = [&] {
      kernels_.copy(lane_.payload(rank, *cell), to + peer.received, length, Stores::cached);
    };
    if (is_loan(cell->protocol)) {
      const Lane::Borrowing borrowing(lane_, {&rank, 1});
      copy();
      borrowing.confirm();
    } else {
      copy();
    }
    lane_.take(rank, length);
    peer.received += length;
    if (peer.received < bytes) continue;
    peer.received = 0;
    peer.aside = nullptr;
    if (Request* request = std::exchange(peer.receiving, nullptr)) finish(*request, rank, endings);
  }
}

// Decides where a new message goes.
void Transfers::route(int rank, Signature signature) {
  Peer& peer = peers_[rank];
  peer.receiving = match(rank, signature);
  if (peer.receiving != nullptr) return;
  peer.aside = &asides_.emplace_back(Aside{rank, signature, {}});
  peer.aside->data.reserve(bytes_of(signature));
  aside_bytes_ += bytes_of(signature) + aside_overhead;
}

// The oldest receive for this message, if any, which then counts as arriving.
Request* Transfers::match(int rank, Signature signature) {
  for (Request** link = receives_.head(); *link != nullptr; link = &(*link)->next) {
    const Call& call = *(*link)->call;
    if (call.tag != signature.tag() || (call.peer != rank && call.peer != any_source)) continue;
    if (call.out.count != signature.count || call.out.type != signature.type()) {
      throw Disagreement{rank, signature, signature_of(**link)};
    }
    if (call.peer == any_source) first_served_ = (rank + 1) % mailbox_.size();
    Request& request = receives_.remove(link);
    --waiting_receives(request);
    arriving_.push(request);
    return &request;
  }
  return nullptr;
}

void Transfers::take_from_asides(Endings& endings) {
  for (auto aside = asides_.begin(); aside != asides_.end() && !receives_.empty();) {
    Request* request = match(aside->peer, aside->signature);
    if (request == nullptr) {
      ++aside;
      continue;
    }
    std::copy(aside->data.begin(), aside->data.end(), request->shape.out);
    Peer& peer = peers_[aside->peer];
    if (peer.aside == &*aside) {
      peer.aside = nullptr;
      peer.receiving = request;
    } else {
      finish(*request, aside->peer, endings);
    }
    aside_bytes_ -= bytes_of(aside->signature) + aside_overhead;
    aside = asides_.erase(aside);
  }
}

void Transfers::finish(Request& request, int rank, Endings& endings) {
  if (request.call->collective == Collective::recv) {
    Request** link = arriving_.head();
    while (*link != &request) link = &(*link)->next;
    arriving_.remove(link);
    if (request.call->source != nullptr) *request.call->source = rank;
  }
  mailbox_.post().last_transfer.set(signature_of(request), rank);
  count_step(peers_[rank]);
  if (!busy()) mailbox_.post().pending_transfer.peer.store(nobody, std::memory_order_relaxed);
  endings.end(request);
}

void Transfers::fail(Endings& endings, const std::exception_ptr& error) {
  for (RequestList* list : {&sends_, &receives_, &arriving_}) {
    while (!list->empty()) endings.fail(list->pop(), error);
  }
  asides_.clear();
}

template <class Wanted>
std::optional<Transfers::Pending> Transfers::find(Wanted wanted) const {
  for (int rank = 0; rank < mailbox_.size(); ++rank) {
    const Request* request = peers_[rank].receiving;
    if (request != nullptr && wanted(rank)) return Pending{signature_of(*request), rank};
  }
  for (const RequestList* list : {&receives_, &sends_}) {
    for (const Request* request = list->front(); request != nullptr; request = request->next) {
      if (wanted(request->call->peer)) return Pending{signature_of(*request), request->call->peer};
    }
  }
  return std::nullopt;
}

Transfers::Pending Transfers::first_pending() const {
  return *find([](int /*peer*/) { return true; });
}

std::optional<Transfers::Pending> Transfers::pending_on(int rank) const {
  return find([&](int peer) { return peer == rank; });
}

}  // namespace shoal::detail
