// Sends and receives, and monitored_barrier, in which every rank reports to rank 0 by a send.
#include "backend.hpp"

namespace shoal::pytorch {
namespace {

// Programs may not use negative tags, so this one cannot clash.
constexpr int barrier_tag = -1;

// The wording is that of PyTorch's own backends, since programs match on it.
[[noreturn]] void fail_barrier(const std::vector<int>& absent, bool names_all_ranks,
                               Milliseconds limit, const std::string& cause) {
  if (limit.count() == 0) {
    fail(ErrorCode::aborted, "Rank 0 timed out in monitoredBarrier after 0 ms.");
  }
  const std::string who =
      names_all_ranks ? "Ranks " + c10::Join(", ", absent) : c10::str("Rank ", absent.front());
  fail(ErrorCode::aborted, who, " failed to pass monitoredBarrier in ", limit.count(), " ms.",
       cause);
}

void monitor_barrier(const Communicators& comms, Milliseconds limit, bool names_all_ranks) {
  const Communicator& group = comms.host;
  const Clock::time_point deadline = deadline_after(limit);
  std::vector<Handle> arrivals(group.size());
  for (int rank = 1; rank < group.size(); ++rank) {
    arrivals[rank] = group.async().recv(Output(), rank, barrier_tag);
  }
  std::vector<int> absent;
  std::string cause;
  for (int rank = 1; rank < group.size(); ++rank) {
    try {
      if (!arrivals[rank].wait_for(deadline - Clock::now())) absent.push_back(rank);
    } catch (const Error& error) {
      absent.push_back(rank);
      cause = c10::str(" ", error.what());
    }
  }
  if (!absent.empty()) {
    comms.abort();
    fail_barrier(absent, names_all_ranks, limit, cause);
  }
  for (int rank = 1; rank < group.size(); ++rank) group.send(Input(), rank, barrier_tag);
}

void join_barrier(const Communicator& group) {
  try {
    group.send(Input(), 0, barrier_tag);
    group.recv(Output(), 0, barrier_tag);
  } catch (const Error& error) {
    fail(ErrorCode::aborted, "Rank ", group.rank(),
         " successfully reached monitoredBarrier, but received errors while waiting for send/recv "
         "from rank 0, whose error names the absent ranks. ",
         error.what());
  }
}

}  // namespace

WorkPointer Backend::point_to_point(c10d::OpType type, const char* title, Tensors& tensors,
                                    int peer, int tag) {
  return run({type, title, tensors, tensors}, [&](OpRequest& request) {
    const at::Tensor& tensor = single_tensor(request.name, tensors);
    if (tag < 0) refuse(request.name, "the tag is ", tag, ", but may not be negative");
    if (type != c10d::OpType::RECVANYSOURCE && peer < 0) {
      refuse(request.name, "there is no rank ", peer);
    }
    if (type == c10d::OpType::SEND) return request.send(request.buffers().read(tensor), peer, tag);
    if (!takes_shorter_messages || !is_host_memory(tensor)) {
      return request.recv(request.buffers().write(tensor), peer, tag);
    }
    // If the tensor goes through a copy, the elements after the message must come back unchanged.
    const Output data = request.buffers().update(tensor);
    request.run({.collective = Collective::recv,
                 .out = data,
                 .peer = peer,
                 .tag = tag,
                 .takes_fewer = true});
  });
}

WorkPointer Backend::send(Tensors& tensors, int to, int tag) {
  return point_to_point(c10d::OpType::SEND, "shoal:send", tensors, to, tag);
}

WorkPointer Backend::recv(Tensors& tensors, int from, int tag) {
  return point_to_point(c10d::OpType::RECV, "shoal:recv", tensors, from, tag);
}

WorkPointer Backend::recvAnysource(Tensors& tensors, int tag) {
  return point_to_point(c10d::OpType::RECVANYSOURCE, "shoal:recvAnySource", tensors, any_source,
                        tag);
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool names_all_ranks) try {
  with_torch_errors([&] {
    const Milliseconds usual = current_timeout();
    const Communicators comms = all_comms();
    if (!sequencer::is_idle()) lock_group("monitored_barrier", options.timeout);
    const Milliseconds limit = options.timeout.count() >= 0 ? options.timeout : usual;
    // Rank 0 must be able to name the absent ranks before the group's own timeout fires.
    const auto longer_timeout = long_waits_->allow(comms, limit + usual);
    rank_ == 0 ? monitor_barrier(comms, limit, names_all_ranks) : join_barrier(comms.host);
  });
} catch (const c10::DistBackendError&) {
  run_abort_hooks_if_failed();
  throw;
}

}  // namespace shoal::pytorch
