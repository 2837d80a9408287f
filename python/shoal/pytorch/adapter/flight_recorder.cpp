#include "flight_recorder.hpp"

#include <pthread.h>
#include <pybind11/stl.h>
#include <torch/csrc/profiler/combined_traceback.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <ctime>
#include <mutex>
#include <thread>

#include "process_local.hpp"

namespace shoal::pytorch::flight_recorder {
namespace {

namespace py = pybind11;

constexpr std::size_t cache_line = 64;

struct alignas(cache_line) Record {
  std::uint64_t number = 0;
  std::shared_ptr<const GroupLabel> group;
  CallLabel call{};
  pthread_t thread{};
  std::int64_t created_ns = 0;
  std::int64_t completed_ns = 0;  // Stays 0 if the call fails.
  std::optional<float> milliseconds;
  std::uint32_t input_count = 0;
  bool is_retired = false;
  // Each input and then each output, as its type, its number of dimensions and its sizes.
  c10::SmallVector<std::int64_t, 8> tensors;
  std::shared_ptr<torch::CapturedTraceback> stack;
};

// Once it is full, a new record reuses the oldest one's memory.
class RecordRing {
 public:
  Record& add(std::size_t capacity) {
    if (next_ == capacity) next_ = 0;
    if (next_ == records_.size()) records_.emplace_back();
    Record& record = records_[next_++];
    record.number = added_++;
    // The oldest record has left the cache, and fetching it is most of what a call would cost.
    if (next_ < records_.size()) {
      const auto* const bytes = reinterpret_cast<const char*>(&records_[next_]);
      for (std::size_t at = 0; at < sizeof(Record); at += cache_line)
        __builtin_prefetch(bytes + at, 1);
    }
    return record;
  }
  // Null if the record has been overwritten.
  Record* find(std::uint64_t number) {
    const std::uint64_t age = added_ - number;
    if (age > records_.size()) return nullptr;
    return &records_[age <= next_ ? next_ - age : records_.size() + next_ - age];
  }
  std::vector<Record> oldest_first() const {
    const auto oldest = records_.begin() + static_cast<std::ptrdiff_t>(next_);
    std::vector<Record> all(oldest, records_.end());
    all.insert(all.end(), records_.begin(), oldest);
    return all;
  }
  std::vector<Record> take_all() {
    next_ = 0;
    cleared_ = added_;
    return std::exchange(records_, {});
  }
  std::uint64_t cleared() const { return cleared_; }

 private:
  std::vector<Record> records_;
  std::size_t next_ = 0;
  std::uint64_t added_ = 0;
  std::uint64_t cleared_ = 0;
};

// It is held for tens of nanoseconds, in which a mutex would cost as much as the work.
class SpinLock {
 public:
  void lock() {
    while (is_held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_held_ = false;
};

struct Recorder {
  std::once_flag configured;
  std::atomic<std::size_t> capacity = 0;
  bool keeps_stacks = false;
  bool keeps_cpp_stacks = false;

  SpinLock mutex;  // No stack is released under it, since that may wait for a holder of the GIL.
  std::array<RecordRing, 2> rings;  // Indexed by `RecordId::is_p2p`.
};

Recorder& recorder() { return process_local<Recorder>(); }

std::int64_t now_ns(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

void append_shapes(c10::SmallVectorImpl<std::int64_t>& words, at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    const at::IntArrayRef sizes = tensor.sizes();
    words.push_back(static_cast<std::int64_t>(tensor.scalar_type()));
    words.push_back(static_cast<std::int64_t>(sizes.size()));
    for (const std::int64_t size : sizes) words.push_back(size);
  }
}

bool has_list_of_parts(c10d::OpType type) {
  return type == c10d::OpType::ALLGATHER || type == c10d::OpType::ALLGATHER_COALESCED ||
         type == c10d::OpType::REDUCE_SCATTER;
}

py::dict record_to_python(const Record& record, std::uint64_t number) {
  py::list inputs, outputs;
  for (const auto* word = record.tensors.begin(); word != record.tensors.end();) {
    const auto* const end = word + 2 + word[1];
    (inputs.size() < record.input_count ? inputs : outputs)
        .append(py::make_tuple(c10::toString(static_cast<at::ScalarType>(word[0])),
                               std::vector(word + 2, end)));
    word = end;
  }
  py::dict call;
  call["number"] = number;
  call["group"] = to_python(*record.group);
  call["title"] = record.call.title;
  call["has_list"] = has_list_of_parts(record.call.type);
  call["is_p2p"] = c10d::isP2POp(record.call.type);
  call["collectives"] = record.call.collectives;
  call["transfers"] = record.call.transfers;
  call["peer"] = record.call.peer;
  call["timeout_ms"] = record.call.timeout.count();
  call["thread"] = record.thread;
  call["created_ns"] = record.created_ns;
  call["completed_ns"] = record.completed_ns;
  call["milliseconds"] = record.milliseconds;
  call["is_retired"] = record.is_retired;
  call["inputs"] = inputs;
  call["outputs"] = outputs;
  call["frames"] = py::list();
  return call;
}

void add_frames(const std::vector<Record>& records, const py::list& calls) {
  std::vector<torch::CapturedTraceback*> stacks;
  stacks.reserve(records.size());
  for (const Record& record : records) stacks.push_back(record.stack.get());
  const torch::SymbolizedTracebacks named = torch::symbolize(stacks);
  for (std::size_t index = 0; index < records.size(); ++index) {
    py::list frames = calls[index]["frames"];
    for (const std::uint64_t each : named.tracebacks[index]) {
      const auto& frame = named.all_frames[each];
      frames.append(py::make_tuple(frame.funcname, frame.filename, frame.lineno));
    }
  }
}

}  // namespace

void configure(std::size_t capacity, bool keeps_stacks, bool keeps_cpp_stacks) {
  Recorder& own = recorder();
  std::call_once(own.configured, [&] {
    own.keeps_stacks = keeps_stacks || keeps_cpp_stacks;
    own.keeps_cpp_stacks = keeps_cpp_stacks;
    own.capacity = capacity;
  });
}

bool is_enabled() { return recorder().capacity != 0; }

[[gnu::flatten]] RecordId add(const GroupLabel& group, const CallLabel& call, at::TensorList inputs,
                              at::TensorList outputs) {
  Recorder& own = recorder();
  std::shared_ptr<torch::CapturedTraceback> stack;
  if (own.keeps_stacks) stack = torch::CapturedTraceback::gather(true, true, own.keeps_cpp_stacks);
  const bool is_p2p = c10d::isP2POp(call.type);
  const std::lock_guard lock(own.mutex);
  Record& record = own.rings[is_p2p].add(own.capacity);
  if (record.group.get() != &group) record.group = group.shared_from_this();
  if (own.keeps_stacks) record.stack.swap(stack);
  record.call = call;
  record.thread = pthread_self();
  record.created_ns = now_ns(CLOCK_REALTIME);
  record.completed_ns = 0;
  record.milliseconds.reset();
  record.is_retired = false;
  record.input_count = inputs.size();
  record.tensors.clear();
  append_shapes(record.tensors, inputs);
  append_shapes(record.tensors, outputs);
  return {record.number, is_p2p};
}

[[gnu::flatten]] void retire(RecordId id, bool succeeded, std::optional<float> milliseconds) {
  Recorder& own = recorder();
  const std::lock_guard lock(own.mutex);
  Record* const record = own.rings[id.is_p2p].find(id.number);
  if (record == nullptr) return;
  record->is_retired = true;
  record->milliseconds = milliseconds;
  if (!succeeded) return;
  // The cheaper clock is good to a few milliseconds, which is all that a search for a hang needs.
  const bool is_precise = own.keeps_stacks || milliseconds;
  record->completed_ns =
      std::max(record->created_ns, now_ns(is_precise ? CLOCK_REALTIME : CLOCK_REALTIME_COARSE));
}

void clear() {
  Recorder& own = recorder();
  std::unique_lock lock(own.mutex);
  const std::array dropped{own.rings[0].take_all(), own.rings[1].take_all()};
  lock.unlock();
}

py::list to_python(bool with_stacks) {
  Recorder& own = recorder();
  std::unique_lock lock(own.mutex);
  std::vector<Record> records = own.rings[0].oldest_first();
  const std::vector<Record> transfers = own.rings[1].oldest_first();
  const std::array cleared{own.rings[0].cleared(), own.rings[1].cleared()};
  lock.unlock();
  for (const Record& record : transfers) {
    if (record.completed_ns == 0) records.push_back(record);
  }
  py::list calls;
  for (const Record& each : records) {
    calls.append(record_to_python(each, each.number - cleared[c10d::isP2POp(each.call.type)]));
  }
  if (with_stacks && own.keeps_stacks) add_frames(records, calls);
  return calls;
}

py::dict to_python(const GroupLabel& group) {
  py::dict label;
  label["id"] = group.id;
  label["name"] = group.name;
  label["description"] = group.description;
  label["global_ranks"] = group.global_ranks;
  label["rank"] = group.rank;
  return label;
}

}  // namespace shoal::pytorch::flight_recorder
