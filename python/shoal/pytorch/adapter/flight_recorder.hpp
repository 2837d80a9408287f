// Keeps a process's latest calls for PyTorch's flight recorder. PyTorch's own buffer is hidden from
// plug-ins before 2.16, and walks Python's stack for every call, which slows a small
// all-reduce. So the calls go here, and _recorder.py adds them to PyTorch's dumps.
#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

namespace shoal::pytorch::flight_recorder {

// A group as PyTorch knows it.
struct GroupLabel : std::enable_shared_from_this<GroupLabel> {
  std::uint64_t id = 0;
  std::string name;
  std::string description;
  std::vector<std::uint64_t> global_ranks;
  int rank = 0;
};

struct CallLabel {
  const char* title;
  c10d::OpType type;
  std::uint64_t collectives;  // How many the group has made, with this call.
  std::uint64_t transfers;    // The same for sends and receives.
  int peer;
  std::chrono::milliseconds timeout;
};

// Sends and receives are counted and kept apart, since their number differs between ranks.
struct RecordId {
  std::uint64_t number;
  bool is_p2p;
};

// Sets how many calls are kept, and whether with their stacks. Only a process's first call counts.
void configure(std::size_t capacity, bool keeps_stacks, bool keeps_cpp_stacks);
bool is_enabled();

// Takes the GIL if stacks are kept.
RecordId add(const GroupLabel& group, const CallLabel& call, at::TensorList inputs,
             at::TensorList outputs);
void retire(RecordId id, bool succeeded, std::optional<float> milliseconds);
void clear();

// These two need the GIL. Each call is a dictionary: first the collectives, oldest first, and then
// the sends and receives that have not succeeded.
pybind11::list to_python(bool with_stacks);
pybind11::dict to_python(const GroupLabel& group);

}  // namespace shoal::pytorch::flight_recorder
