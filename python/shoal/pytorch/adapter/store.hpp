// Adapts PyTorch's key-value store to the interface through which Shoal bootstraps.
#pragma once

#include <chrono>
#include <exception>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "shoal/init.hpp"

namespace shoal::pytorch {

// The keys through which a new group and its subgroups bootstrap if they have no working parent.
inline c10::intrusive_ptr<c10d::Store> store_within(const c10::intrusive_ptr<c10d::Store>& store,
                                                    const std::string& name) {
  return c10::make_intrusive<c10d::PrefixStore>(name, store);
}

class TorchStore final : public Store {
 public:
  TorchStore(c10::intrusive_ptr<c10d::Store> store, std::chrono::milliseconds timeout)
      : store_(std::move(store)), timeout_(timeout) {}

  void set(const std::string& key, const std::string& value) override {
    is_used_ = true;
    store_->set(key, value);
  }
  std::string get(const std::string& key) override {
    is_used_ = true;
    store_->wait({key}, timeout_);
    return store_->get_to_str(key);
  }
  bool is_set(const std::string& key) override {
    try {
      return store_->check({key});
    } catch (const std::exception&) {
      // A store written in Python may lack `check`. Any other fault will show in `get`.
      return true;
    }
  }
  std::string server_host() override {
    c10::intrusive_ptr<c10d::Store> store = store_;
    while (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
      store = prefixed->getUnderlyingStore();
    }
    const auto* tcp = dynamic_cast<const c10d::TCPStore*>(store.get());
    return tcp != nullptr ? tcp->getHost() : "";
  }
  // Whether a key has been written or read.
  bool is_used() const { return is_used_; }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  std::chrono::milliseconds timeout_;
  bool is_used_ = false;
};

}  // namespace shoal::pytorch
