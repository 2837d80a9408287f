// A process group's life, and how its requests run.
#include "backend.hpp"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>

#include "shoal/init.hpp"
#include "store.hpp"

namespace shoal::pytorch {
namespace {

constexpr int shrink_aborts = 1;  // torch.distributed's SHRINK_ABORT.

void run_blocking(const Call& call, const Carrier& carrier, const std::optional<Streams>& streams) {
  if (!carrier.gpu) return carrier.host.run(call);
  // Not in the caller's stream itself, where it could overtake the group's asynchronous calls.
  cuda::Stream stream = native(streams->caller);
  carrier.gpu->after(stream).run(call).wait(stream);
}

}  // namespace

Backend::Backend(const Communicator& communicator, StorePointer store, Milliseconds timeout,
                 const Chip* chip)
    : c10d::Backend(communicator.rank(), communicator.size()),
      store_(std::move(store)),
      chip_(chip),
      timeout_(timeout),
      communicator_(communicator) {}

Backend::Pointer Backend::start(const StorePointer& store, int rank, int size,
                                const std::string& name, Milliseconds timeout) {
  return translating([&]() -> Pointer {
    const Chip* chip = Chip::from_environment();
    TorchStore keys(store, timeout);
    const Communicator world = shoal::init(keys, rank, size, {.name = name, .timeout = timeout});
    return c10::make_intrusive<Backend>(world, store, timeout, chip);
  });
}

Backend::Pointer Backend::derive(Backend* parent, const StorePointer& store,
                                 const std::vector<int>& ranks, int own_rank,
                                 const std::string& name, Milliseconds timeout) {
  return translating([&]() -> Pointer {
    const Chip* chip = Chip::from_environment();
    const auto source = parent != nullptr ? parent->communicator_if_any() : std::nullopt;
    TorchStore keys(store, timeout);
    const Communicator group = init_subgroup(source ? &*source : nullptr, keys, ranks, own_rank,
                                             {.name = name, .timeout = timeout});
    return c10::make_intrusive<Backend>(group, store, timeout, chip);
  });
}

Backend::Pointer Backend::split(const StorePointer& store, const std::vector<int>& ranks,
                                const c10::intrusive_ptr<Options>& options) {
  if (std::find(ranks.begin(), ranks.end(), rank_) == ranks.end()) return {};
  return derive(this, store, ranks, rank_, "group " + options->group_name, options->timeout);
}

// Not Communicator::shrink, since PyTorch may also leave out ranks that live, and those do not
// call.
Backend::Pointer Backend::shrink(const Sizes& excluded, int flags,
                                 const c10::intrusive_ptr<Options>& options) {
  std::vector<int> kept;
  for (int rank = 0; rank < size_; ++rank) {
    if (std::find(excluded.begin(), excluded.end(), rank) == excluded.end()) kept.push_back(rank);
  }
  const std::string name = translating([&] { return communicator().name(); }) + ", shrunk";
  Pointer shrunk =
      derive(this, store_, kept, rank_, name, options ? options->timeout : timeout_.load());
  if ((flags & shrink_aborts) != 0) abort();
  return shrunk;
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
}

void Backend::setTimeout(Milliseconds timeout) {
  translating([&] { Carrier{communicator(), accelerator_.gpu()}.set_timeout(timeout); });
  timeout_ = timeout;
}

Backend::Extension::Extension(const Backend& backend, const Carrier& carrier, Milliseconds limit)
    : backend_(backend) {
  if (limit <= backend.timeout_.load()) return;
  carrier.set_timeout(limit);
  extended_ = &carrier;
}

Backend::Extension::~Extension() {
  if (extended_ != nullptr) extended_->set_timeout(backend_.timeout_.load());
}

std::optional<Communicator> Backend::communicator_if_any() {
  const std::lock_guard lock(mutex_);
  return communicator_;
}

std::optional<Carrier> Backend::carrier_if_any() {
  const auto host = communicator_if_any();
  return host ? std::optional(Carrier{*host, accelerator_.gpu()}) : std::nullopt;
}

Communicator Backend::communicator() {
  if (auto present = communicator_if_any()) return *std::move(present);
  fail(ErrorCode::invalid_argument, "the process group has been destroyed.");
}

c10d::ErrorType Backend::getError() {
  const auto present = carrier_if_any();
  try {
    if (const auto error = present ? present->error() : nullptr) std::rethrow_exception(error);
    return c10d::ErrorType::SUCCESS;
  } catch (const Error& error) {
    switch (error.code()) {
      case ErrorCode::timeout: return c10d::ErrorType::TIMEOUT;
      case ErrorCode::peer_died:
      case ErrorCode::peer_left: return c10d::ErrorType::REMOTE_ERROR;
      default: return c10d::ErrorType::COMM_ERROR;
    }
  }
}

void Backend::abort() {
  if (const auto present = carrier_if_any()) translating([&] { present->abort(); });
}

// Peers count on the collectives that have begun. A receive may never be matched.
void Backend::shutdown() {
  for (const auto& job : unsettled(/*transfers=*/false)) job->wait();
  for (const auto& job : unsettled(/*transfers=*/true)) translating([&] { job->abort(); });
  accelerator_.close();
  std::unique_lock lock(mutex_);
  const auto last = std::exchange(communicator_, std::nullopt);
  lock.unlock();
}

Jobs Backend::unsettled(bool transfers) {
  Jobs jobs;
  std::unique_lock lock(mutex_);
  for (const auto& known : transfers ? transfer_jobs_ : collective_jobs_) {
    if (auto job = known.lock()) jobs.push_back(std::move(job));
  }
  lock.unlock();
  std::erase_if(jobs, [](const auto& job) { return job->is_settled(); });
  return jobs;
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
  work->follow(Job::joining(std::move(jobs)));
  return work;
}

WorkPointer Backend::run(const Order& order, Plan plan) {
  return translating([&]() -> WorkPointer {
    const bool is_transfer = c10d::isP2POp(order.type);
    auto work =
        c10::make_intrusive<Work>(order.type, order.title, order.inputs, order.results.vec());
    Request request(order.title + std::strlen("shoal:"));
    request.remainder.end_profile = work->take_end_of_profile();
    const bool is_profiled = request.remainder.end_profile != nullptr;
    Carrier carrier{communicator()};
    const std::optional<Streams> streams = prepare(order, request, carrier);
    plan(request);
    if (const int tag = collective_tag; tag != 0 && !is_transfer) {
      for (Call& call : request.calls) call.tag = tag;
    }
    carrier.host.set_thread_limit(at::get_num_threads());
    work->number(is_transfer ? collectives_.load() : ++collectives_);

    std::optional<Hurry> hurry;
    if (const Milliseconds usual = timeout_; order.timeout.count() > 0 && order.timeout < usual) {
      hurry = {order.timeout, usual};
    }
    if ((!order.is_async && !hurry) || request.must_block) {
      const Extension extension(*this, carrier, order.timeout);
      for (const Call& call : request.calls) run_blocking(call, carrier, streams);
      for (const auto& job : request.earlier) job->wait();
      request.remainder.finish();
      if (streams) work->follow(streams->caller);
      if (is_profiled) request.remainder.end_profile();
      return work;
    }
    const auto job =
        std::make_shared<Job>(std::move(request.remainder), std::move(request.earlier));
    job->start(carrier, streams, request.calls, hurry);
    remember(job, is_transfer);
    work->follow(job);
    // Or its event would last until somebody waited.
    if (is_profiled) job->watch();
    return work;
  });
}

std::optional<Streams> Backend::prepare(const Order& order, Request& request, Carrier& carrier) {
  const at::TensorList tensors = order.inputs.empty() ? order.results : order.inputs;
  if (tensors.empty() || tensors.front().is_cpu()) return std::nullopt;
  const c10::Device device = tensors.front().device();
  const Streams streams = accelerator_.prepare(request.name, device, carrier, timeout_);
  request.buffers().expect(device, carrier.gpu.has_value());
  return streams;
}

void Backend::remember(const std::shared_ptr<Job>& job, bool is_transfer) {
  const std::lock_guard lock(mutex_);
  auto& known = is_transfer ? transfer_jobs_ : collective_jobs_;
  if (known.size() == known.capacity()) {
    std::erase_if(known, [](const auto& each) { return each.expired(); });
    known.reserve(2 * known.size());
  }
  known.push_back(job);
  if (coalescing_) coalescing_->push_back(job);
}

}  // namespace shoal::pytorch
