// How a process group runs its requests: at once, or when their turn comes.
#include <ATen/Parallel.h>
#include <c10/core/StreamGuard.h>

#include <cstring>

#include "backend.hpp"
#include "completers.hpp"

namespace shoal::pytorch {
namespace {

void run_calls(Request& request, const Carrier& carrier, const std::optional<Streams>& streams) {
  if (request.first_step) request.first_step(request, carrier.host);
  for (const Call& call : request.calls) {
    if (!carrier.gpu) {
      carrier.host.run(call);
      continue;
    }
    // Not in the caller's stream itself, where it could overtake the group's asynchronous calls.
    cuda::Stream stream = native(streams->caller);
    interrupting(carrier, [&] { carrier.gpu->after(stream).run(call).wait(stream); });
  }
}

sequencer::Sequence sequence_of(sequencer::GroupId group, const Request& request) {
  using Kind = sequencer::Sequence::Kind;
  if (request.calls.empty()) return {group};
  const Call& call = request.calls.front();
  if (call.collective == Collective::send) return {group, Kind::sends, call.peer, call.tag};
  if (call.collective == Collective::recv) return {group, Kind::receives, call.peer, call.tag};
  return {group};
}

// An asynchronous request that blocks between its calls. It gets a thread when its turn comes.
struct BlockingRequest {
  // Has the group's turn, unless there is an `error`.
  void run(std::exception_ptr error) {
    const bool has_turn = !error;
    try {
      const c10::OptionalStreamGuard current(streams ? std::optional(streams->caller)
                                                     : std::nullopt);
      if (has_turn) run_calls(request, carrier, streams);
      if (has_turn) request.remainder.finish();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    if (has_turn) sequencer::release(job->sequence().group);
    job->start_queued({}, {}, error, /*repacks=*/false);
  }

  Request request;
  Carrier carrier;
  std::optional<Streams> streams;
  std::shared_ptr<Job> job;
};

}  // namespace

WorkPointer Backend::run(const Order& order, Plan plan) {
  return translating([&]() -> WorkPointer {
    auto work =
        c10::make_intrusive<Work>(order.type, order.title, order.inputs, order.results.vec());
    Request request(order.title + std::strlen("shoal:"));
    request.remainder.end_profile = work->take_end_of_profile();
    const bool is_profiled = request.remainder.end_profile != nullptr;
    std::optional<Hurry> hurry;
    if (const Milliseconds usual = timeout_; order.timeout.count() > 0 && order.timeout < usual) {
      hurry = {order.timeout, usual};
    }
    const bool blocks = !order.is_async && !hurry;
    const bool may_queue = !sequencer::is_idle();
    Carrier carrier{communicator()};
    std::unique_ptr<sequencer::Turn> turn;
    if (may_queue && blocks) turn = await_turn(request.name, order.timeout);
    const std::optional<Streams> streams = prepare(order, request, carrier);
    if (may_queue && !blocks) request.buffers().allow_repacking();
    plan(request);
    sequencer::note_call(c10d::isP2POp(order.type));
    if (!c10d::isP2POp(order.type)) {
      for (Call& call : request.calls) call.tag = collective_tag;
    }
    carrier.host.set_thread_limit(at::get_num_threads());
    work->number(c10d::isP2POp(order.type) ? collectives_.load() : ++collectives_);

    if (blocks) {
      const Extension extension(*this, carrier, order.timeout);
      const Jobs earlier = request.follows_earlier ? collective_jobs_->unsettled() : Jobs();
      run_calls(request, carrier, streams);
      turn.reset();
      for (const auto& job : earlier) job->wait();
      request.remainder.finish();
      if (streams) work->follow(streams->caller);
      if (is_profiled) request.remainder.end_profile();
      return work;
    }
    const auto job = request.first_step
                         ? start_on_thread(std::move(request), carrier, streams, hurry)
                         : start_job(std::move(request), carrier, streams, hurry, may_queue);
    work->follow(job);
    // Or its event would last until somebody waited.
    if (is_profiled) job->watch();
    const std::lock_guard lock(mutex_);
    if (coalescing_) coalescing_->push_back(job);
    return work;
  });
}

std::unique_ptr<sequencer::Turn> Backend::await_turn(const char* call, Milliseconds timeout) {
  auto turn = std::make_unique<sequencer::Turn>(
      call, id_, Carrier{communicator(), accelerator_.gpu()}, std::max(timeout, timeout_.load()));
  turn->wait_until(Clock::time_point::max());
  return turn;
}

std::shared_ptr<Job> Backend::start_job(Request&& request, const Carrier& carrier,
                                        const std::optional<Streams>& streams,
                                        std::optional<Hurry> hurry, bool may_queue) {
  const sequencer::Sequence sequence = sequence_of(id_, request);
  const auto& pending = sequence.is_transfer() ? transfer_jobs_ : collective_jobs_;
  auto job = std::make_shared<Job>(std::move(request.remainder), sequence, carrier, streams, hurry);
  if (!may_queue) {
    job->start(request.calls, request.follows_earlier ? pending->unsettled() : Jobs());
    pending->add(job);
    return job;
  }
  // The engine checks the peer only when the call starts.
  if (sequence.is_transfer() && (sequence.peer >= size_ || sequence.peer < any_source)) {
    refuse(request.name, "the peer is rank ", sequence.peer, ", but the ranks are 0 to ",
           size_ - 1);
  }
  job->enqueue(timeout_);
  const auto queued = std::make_shared<Request>(std::move(request));
  const auto start = [job, queued, pending](const std::exception_ptr& error, bool has_queued) {
    job->start_queued(queued->calls, queued->follows_earlier ? pending->unsettled() : Jobs(), error,
                      has_queued);
    pending->add(job);
    return false;
  };
  sequencer::submit({queued->name, sequence, carrier, timeout_, start});
  return job;
}

std::shared_ptr<Job> Backend::start_on_thread(Request&& request, const Carrier& carrier,
                                              const std::optional<Streams>& streams,
                                              std::optional<Hurry> hurry) {
  const char* const name = request.name;
  Remainder profile(name);
  profile.end_profile = std::exchange(request.remainder.end_profile, nullptr);
  // Its results are new memory, which PyTorch's allocator must know as that of the caller's stream.
  const auto only_caller =
      streams ? std::optional(Streams{streams->caller, streams->caller}) : std::nullopt;
  auto job = std::make_shared<Job>(std::move(profile), sequencer::Sequence{id_}, carrier,
                                   only_caller, hurry);
  job->enqueue(timeout_);
  const auto start = [blocking = std::make_shared<BlockingRequest>(
                          BlockingRequest{std::move(request), carrier, streams, job}),
                      pending = collective_jobs_](const std::exception_ptr& error,
                                                  bool /*has_queued*/) {
    pending->add(blocking->job);
    // Its tensors go with it, since releasing them may take the GIL.
    completers::post([own = std::make_shared<BlockingRequest>(std::move(*blocking)), error] {
      own->run(error);
    });
    return !error;
  };
  sequencer::submit({name, {id_}, carrier, timeout_, start});
  return job;
}

std::optional<Streams> Backend::prepare(const Order& order, Request& request, Carrier& carrier) {
  const at::TensorList tensors = order.inputs.empty() ? order.results : order.inputs;
  if (tensors.empty() || tensors.front().is_cpu()) return std::nullopt;
  const c10::Device device = tensors.front().device();
  const Streams streams = accelerator_.prepare(request.name, device, carrier, timeout_);
  request.buffers().expect(device, carrier.gpu.has_value());
  return streams;
}

void Backend::startCoalescing() {
  const std::lock_guard lock(mutex_);
  coalescing_.emplace();
}

WorkPointer Backend::endCoalescing() {
  std::unique_lock lock(mutex_);
  Jobs jobs = std::exchange(coalescing_, std::nullopt).value_or(Jobs());
  lock.unlock();
  auto work = c10::make_intrusive<Work>(c10d::OpType::COALESCED, "shoal:coalesced",
                                        at::TensorList(), Tensors());
  if (const auto end_profile = work->take_end_of_profile()) end_profile();
  work->follow(std::make_shared<Job>(std::move(jobs)));
  return work;
}

}  // namespace shoal::pytorch
