// Two ranks' UCX transports in one process. The test is their control plane, and may delay it.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "shoal/error.hpp"
#include "support/machine.hpp"
#include "transport/ucx/transport.hpp"

namespace shoal::test {

// Bytes that differ by seed and position, in pages of their own.
class Pages {
 public:
  explicit Pages(std::size_t bytes, unsigned seed = 0)
      : bytes_(bytes),
        start_(static_cast<unsigned char*>(
            mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
    fill(seed);
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { munmap(start_, bytes_ + 1); }

  void* data() const { return start_; }
  std::size_t size() const { return bytes_; }
  iovec piece(std::size_t from, std::size_t to) const { return {start_ + from, to - from}; }
  iovec whole() const { return piece(0, bytes_); }
  void fill(unsigned seed) const { std::memcpy(start_, pattern(seed), bytes_); }
  bool holds(unsigned seed) const { return matches(start_, bytes_, seed); }
  // Any later access is a fault, as after `free`.
  void revoke() const { checked(mprotect(start_, bytes_, PROT_NONE), "mprotect"); }

  static bool matches(const void* data, std::size_t bytes, unsigned seed) {
    return std::memcmp(data, pattern(seed), bytes) == 0;
  }

 private:
  static const std::uint32_t* pattern(unsigned seed) {
    constexpr std::size_t seeds = 4096;
    static const std::vector<std::uint32_t> words = [] {
      std::vector<std::uint32_t> all(mib + seeds);
      for (std::uint32_t index = 0; index < all.size(); ++index) all[index] = index * 2654435761U;
      return all;
    }();
    return &words[seed % seeds];
  }

  std::size_t bytes_;
  unsigned char* start_;
};

class UcxPair : public testing::Test {
 protected:
  using Blob = std::vector<std::byte>;

  struct Rank : detail::ControlPlane {
    void send_blob(int peer, std::span<const std::byte> blob) override {
      const std::lock_guard lock(pair->mutex_);
      pair->blobs_.emplace_back(peer, Blob(blob.begin(), blob.end()));
      if (!pair->is_holding_) pair->deliver();
    }
    bool has_ended(int /*peer*/) const override { return false; }
    void report_unreachable(int /*peer*/) override { has_given_up = true; }
    bool is_too_late(std::uint64_t group, int /*peer*/, detail::Signature /*theirs*/) override {
      return group == retired_group;
    }

    UcxPair* pair = nullptr;
    std::atomic<bool> has_given_up{false};
    detail::Doorbell doorbell;
    std::unique_ptr<detail::MessageTransport> transport;
  };
  static constexpr std::uint64_t retired_group = 999'999;

  void SetUp() override {
    setenv("UCX_TLS", "tcp", /*replace=*/0);
    setenv("UCX_NET_DEVICES", "lo", 1);
    for (const int rank : {0, 1}) {
      Rank& each = ranks_.at(rank);
      each.pair = this;
      try {
        each.transport = detail::make_ucx_transport({rank, each, each.doorbell});
      } catch (const Error& error) {
        if (error.code() != ErrorCode::unsupported) throw;
        GTEST_SKIP() << error.what();
      }
    }
  }
  void TearDown() override {
    hold_blobs();
    for (Rank& each : ranks_) each.transport.reset();
  }

  detail::MessageTransport& transport(int rank) { return *ranks_.at(rank).transport; }
  detail::MessageChannel& channel(int rank, std::uint64_t group = 1, int channel_set = 0) {
    return transport(rank).channel(group, 1 - rank, channel_set);
  }
  bool has_given_up(int rank) const { return ranks_.at(rank).has_given_up; }

  void hold_blobs() {
    const std::lock_guard lock(mutex_);
    is_holding_ = true;
  }
  void release_blobs() {
    const std::lock_guard lock(mutex_);
    is_holding_ = false;
    deliver();
  }
  void alter_blobs(std::function<void(Blob&)> change) {
    const std::lock_guard lock(mutex_);
    alter_ = std::move(change);
  }

  void poll() {
    for (const int rank : {0, 1}) transport(rank).poll();
  }
  // Whether the condition comes true while both ranks poll.
  bool comes_true(const std::function<bool()>& condition,
                  std::chrono::milliseconds limit = std::chrono::seconds(30)) {
    for (const auto end = std::chrono::steady_clock::now() + limit; !condition(); poll()) {
      if (std::chrono::steady_clock::now() > end) return false;
    }
    return true;
  }

 private:
  void deliver() {
    for (auto& [peer, blob] : std::exchange(blobs_, {})) {
      if (alter_) alter_(blob);
      transport(peer).on_blob(1 - peer, blob);
    }
  }

  std::mutex mutex_;
  std::vector<std::pair<int, Blob>> blobs_;
  bool is_holding_ = false;
  std::function<void(Blob&)> alter_;
  std::array<Rank, 2> ranks_;
};

}  // namespace shoal::test
