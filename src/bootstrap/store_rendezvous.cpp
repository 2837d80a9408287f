#include "bootstrap/store_rendezvous.hpp"

#include <memory>

#include "base/fail.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/ports.hpp"
#include "bootstrap/root_info.hpp"

namespace shoal::detail {
namespace {

constexpr std::chrono::milliseconds store_poll_period{20};
constexpr std::string_view no_request = "none";
// A request is this text, then the address at which the asking rank reaches the store, if known.
constexpr std::string_view listen_request = "listen ";

class StoreRendezvous {
 public:
  StoreRendezvous(Store& store, std::string key, const Settings& settings)
      : store_(store), key_(std::move(key)), settings_(settings) {}

  // Rank 0 calls this and `listen_if_asked`. The other ranks call `fetch` and `find_server`.
  Credentials publish() {
    info_ = new_root_info_listening_on_request();
    token_ = token_of(info_, "the token");
    // The request key is set first, so that reading it never blocks.
    store_.set(request_key(), std::string(no_request));
    store_.set(key_, std::string(bytes_in(info_)));
    return {.token = token_};
  }

  std::vector<Descriptor> listen_if_asked() {
    if (Clock::now() < next_poll_) return {};
    const std::string request = store_.get(request_key());
    next_poll_ = deadline_after(store_poll_period);
    if (!request.starts_with(listen_request)) return {};
    next_poll_ = Clock::time_point::max();
    // The store's own host may know it only by a loopback address.
    std::vector<Descriptor> listeners = listen_on_reserved(reserve_ports(
        settings_, {store_.server_host(), request.substr(listen_request.size()), master_host()}));
    store_.set(key_, std::string(bytes_in(with_addresses(info_, addresses_of(listeners)))));
    return listeners;
  }

  std::optional<Credentials> fetch() {
    if (token_.empty() && !store_.is_set(key_)) return std::nullopt;
    info_ = from_bytes<RootInfo>(store_.get(key_));
    token_ = token_of(info_, fmt::format("the store's value for \"{}\"", key_));
    return Credentials{.token = token_};
  }

  std::vector<Endpoint> find_server() {
    if (must_request_listening(info_) && std::exchange(requested_token_, token_) != token_) {
      const std::string server = store_.server_host();
      const auto addresses = Endpoint::resolve(server.empty() ? master_host() : server, 0);
      store_.set(request_key(),
                 std::string(listen_request) + (addresses.empty() ? "" : addresses[0].host()));
    }
    return remote_addresses_of(info_);
  }

 private:
  // The key depends on the token, since the store may still hold an earlier job's request.
  std::string request_key() const {
    const auto id = from_bytes<std::uint64_t>(bytes_in(mac_of(token_, {"store request"})));
    return fmt::format("{}/listen/{:016x}", key_, id);
  }

  Store& store_;
  std::string key_;
  const Settings& settings_;
  RootInfo info_{};
  std::string token_;
  std::string requested_token_;
  Clock::time_point next_poll_ = deadline_after(store_poll_period);
};

}  // namespace

Bootstrap bootstrap_by_store(Store& store, const std::string& key, const Settings& settings,
                             int rank, int size) {
  configured_port();  // Throws if SHOAL_PORT is invalid.
  const auto state = std::make_shared<StoreRendezvous>(store, key, settings);
  if (rank == 0 && size > 1) {
    return {.rank = rank,
            .size = size,
            .credentials = [credentials = state->publish()] { return credentials; },
            .open_listeners = [state] { return state->listen_if_asked(); }};
  }
  return {.rank = rank,
          .size = size,
          .credentials = [state] { return state->fetch(); },
          .may_serve = false,
          .find_server = [state] { return state->find_server(); }};
}

}  // namespace shoal::detail
