#include "bootstrap/store_rendezvous.hpp"

#include <cstring>
#include <memory>

#include "base/fail.hpp"
#include "bootstrap/door.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/token.hpp"

namespace shoal::detail {
namespace {

constexpr std::chrono::milliseconds store_poll_period{20};
constexpr std::string_view no_request = "none";
// The address at which the asking rank reaches the store follows, if it knows that.
constexpr std::string_view listen_request = "listen ";

class StoreRendezvous {
 public:
  StoreRendezvous(Store& store, std::string key, const Settings& settings)
      : store_(store), key_(std::move(key)), settings_(settings) {}

  Credentials publish() {
    info_ = make_token_with_door_on_request();
    secret_ = read_token(info_, "the token");
    // Set first, so that reading it never blocks.
    store_.set(request_key(), std::string(no_request));
    store_.set(key_, std::string(bytes_in(info_)));
    return {.token = secret_};
  }

  std::vector<Descriptor> listen_if_asked() {
    if (Clock::now() < next_poll_) return {};
    const std::string request = store_.get(request_key());
    next_poll_ = deadline_after(store_poll_period);
    if (!request.starts_with(listen_request)) return {};
    next_poll_ = Clock::time_point::max();
    // The store's own host may know it only by a loopback address.
    std::vector<Descriptor> door = open_reserved(reserve_door(
        settings_, {store_.server_host(), request.substr(listen_request.size()), meeting_host()}));
    store_.set(key_, std::string(bytes_in(with_door(info_, addresses_of(door)))));
    return door;
  }

  std::optional<Credentials> fetch() {
    if (secret_.empty() && !store_.is_set(key_)) return std::nullopt;
    info_ = {};
    store_.get(key_).copy(reinterpret_cast<char*>(info_.bytes.data()), info_.bytes.size());
    secret_ = read_token(info_, fmt::format("the store's value for \"{}\"", key_));
    return Credentials{.token = secret_};
  }

  std::vector<Endpoint> find_door() {
    if (must_request_door(info_) && std::exchange(asked_for_, secret_) != secret_) {
      const std::string server = store_.server_host();
      const auto addresses = Endpoint::resolve(server.empty() ? meeting_host() : server, 0);
      store_.set(request_key(),
                 std::string(listen_request) + (addresses.empty() ? "" : addresses[0].host()));
    }
    return door_of(info_);
  }

 private:
  // One for each token, since the store may hold an earlier job's request.
  std::string request_key() const {
    std::uint64_t id = 0;
    std::memcpy(&id, mac_of(secret_, {"store request"}).data(), sizeof id);
    return fmt::format("{}/listen/{:016x}", key_, id);
  }

  Store& store_;
  std::string key_;
  const Settings& settings_;
  RootInfo info_{};
  std::string secret_;
  std::string asked_for_;
  Clock::time_point next_poll_ = deadline_after(store_poll_period);
};

}  // namespace

Meeting meeting_by_store(Store& store, const std::string& key, const Settings& settings, int rank,
                         int size) {
  chosen_port();
  const auto state = std::make_shared<StoreRendezvous>(store, key, settings);
  if (rank == 0 && size > 1) {
    return {.rank = rank,
            .size = size,
            .credentials = [credentials = state->publish()] { return credentials; },
            .open_door = [state] { return state->listen_if_asked(); }};
  }
  return {.rank = rank,
          .size = size,
          .credentials = [state] { return state->fetch(); },
          .may_host = false,
          .find_door = [state] { return state->find_door(); }};
}

}  // namespace shoal::detail
