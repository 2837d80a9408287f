#include "generator.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>
#include <mutex>

#include "memory.hpp"

namespace shoal::pytorch::npu {
namespace {

class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  explicit GeneratorImpl(c10::Device device)
      : c10::GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(std::uint64_t seed) override { state_ = {seed, 0}; }
  std::uint64_t current_seed() const override { return state_.seed; }
  void set_offset(std::uint64_t offset) override { state_.offset = offset; }
  std::uint64_t get_offset() const override { return state_.offset; }
  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "an npu generator's state has ", sizeof(State),
                " bytes, not ", state.numel(), ".");
    std::memcpy(&state_, state.data(), sizeof(State));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  struct State {
    std::uint64_t seed;
    std::uint64_t offset;
  };

  GeneratorImpl* clone_impl() const override {
    auto* const copy = new GeneratorImpl(device());
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

// The output function of SplitMix64.
std::uint64_t scramble(std::uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace

at::Generator new_generator(c10::Device device) {
  return at::make_generator<GeneratorImpl>(device);
}

const at::Generator& default_generator(c10::Device device) {
  static const auto& all = *[] {
    auto* const made = new std::array<at::Generator, max_devices>;
    for (c10::DeviceIndex index = 0; index < max_devices; ++index) {
      made->at(index) = new_generator({device_type, index});
      made->at(index).seed();
    }
    return made;
  }();
  return all.at(device.index());
}

at::Generator next_host_generator(at::Generator generator) {
  std::unique_lock lock(generator.mutex());
  const std::uint64_t seed = generator.current_seed();
  const std::uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);  // PyTorch expects a multiple of 4, as Philox's are.
  lock.unlock();
  // The engine's own seeding takes 32 bits, so two of a job's operators would soon draw alike.
  thread_local const at::Generator host = at::detail::createCPUGenerator();
  auto* const impl = host.get<at::CPUGeneratorImpl>();
  thread_local at::mt19937 engine;
  at::mt19937_data_pod data;
  data.seed_ = seed;
  data.seeded_ = true;
  std::uint64_t counter = scramble(scramble(seed) + offset);
  for (std::size_t word = 0; word < data.state_.size(); word += 2) {
    // The generator wyrand, which takes one multiplication for 64 bits.
    counter += 0xa0761d6478bd642f;
    const auto product = static_cast<unsigned __int128>(counter) * (counter ^ 0xe7037ed1a0b428db);
    const auto bits = static_cast<std::uint64_t>(product ^ product >> 64);
    std::memcpy(&data.state_[word], &bits, sizeof(bits));
  }
  // The words are random already, so the engine may hand them out before its first twist.
  data.left_ = static_cast<int>(data.state_.size());
  data.next_ = 0;
  engine.set_data(data);
  impl->set_engine(engine);
  impl->set_next_float_normal_sample(std::nullopt);
  impl->set_next_double_normal_sample(std::nullopt);
  return host;
}

}  // namespace shoal::pytorch::npu
