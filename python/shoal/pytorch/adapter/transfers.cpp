// Sends and receives, and the barrier that is made of them.
#include "backend.hpp"

namespace shoal::pytorch {
namespace {

// Programs have only the tags from 0 up.
constexpr int roll_call_tag = -1;

// Programs look for these words, which are those of PyTorch's own backends.
[[noreturn]] void fail_roll_call(const std::vector<int>& absent, bool names_all_ranks,
                                 Milliseconds limit, const std::string& cause) {
  if (limit.count() == 0) {
    fail(ErrorCode::aborted, "Rank 0 timed out in monitoredBarrier after 0 ms.");
  }
  const std::string who =
      names_all_ranks ? "Ranks " + c10::Join(", ", absent) : c10::str("Rank ", absent.front());
  fail(ErrorCode::aborted, who, " failed to pass monitoredBarrier in ", limit.count(), " ms.",
       cause);
}

void call_roll(const Carrier& carrier, Milliseconds limit, bool names_all_ranks) {
  const Communicator& group = carrier.host;
  const Clock::time_point deadline = deadline_in(limit);
  std::vector<Handle> answers(group.size());
  for (int rank = 1; rank < group.size(); ++rank) {
    answers[rank] = group.async().recv(Output(), rank, roll_call_tag);
  }
  std::vector<int> absent;
  std::string cause;
  for (int rank = 1; rank < group.size(); ++rank) {
    try {
      if (!answers[rank].wait_for(deadline - Clock::now())) absent.push_back(rank);
    } catch (const Error& error) {
      absent.push_back(rank);
      cause = c10::str(" ", error.what());
    }
  }
  if (!absent.empty()) {
    carrier.abort();
    fail_roll_call(absent, names_all_ranks, limit, cause);
  }
  for (int rank = 1; rank < group.size(); ++rank) group.send(Input(), rank, roll_call_tag);
}

void answer_roll(const Communicator& group) {
  try {
    group.send(Input(), 0, roll_call_tag);
    group.recv(Output(), 0, roll_call_tag);
  } catch (const Error& error) {
    fail(ErrorCode::aborted, "Rank ", group.rank(),
         " successfully reached monitoredBarrier, but received errors while waiting for send/recv "
         "from rank 0, whose error names the absent ranks. ",
         error.what());
  }
}

}  // namespace

WorkPointer Backend::transfer(c10d::OpType type, const char* title, Tensors& tensors, int peer,
                              int tag) {
  return run({type, title, tensors, tensors}, [&](Request& request) {
    const at::Tensor& tensor = only(request.name, tensors);
    if (tag < 0) refuse(request.name, "the tag is ", tag, ", but may not be negative");
    if (type != c10d::OpType::RECVANYSOURCE && peer < 0) {
      refuse(request.name, "there is no rank ", peer);
    }
    if (type == c10d::OpType::SEND) return request.send(request.buffers().read(tensor), peer, tag);
    request.recv(request.buffers().write(tensor), peer, tag);
  });
}

WorkPointer Backend::send(Tensors& tensors, int to, int tag) {
  return transfer(c10d::OpType::SEND, "shoal:send", tensors, to, tag);
}

WorkPointer Backend::recv(Tensors& tensors, int from, int tag) {
  return transfer(c10d::OpType::RECV, "shoal:recv", tensors, from, tag);
}

WorkPointer Backend::recvAnysource(Tensors& tensors, int tag) {
  return transfer(c10d::OpType::RECVANYSOURCE, "shoal:recvAnySource", tensors, any_source, tag);
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool names_all_ranks) {
  translating([&] {
    const Carrier carrier{communicator(), accelerator_.gpu()};
    if (!sequencer::is_idle()) await_turn("monitored_barrier", options.timeout);
    const Milliseconds limit = options.timeout.count() >= 0 ? options.timeout : timeout_.load();
    // Rank 0's verdict must come before the group's own timeout.
    const Extension extension(*this, carrier, limit + timeout_.load());
    rank_ == 0 ? call_roll(carrier, limit, names_all_ranks) : answer_roll(carrier.host);
  });
}

}  // namespace shoal::pytorch
