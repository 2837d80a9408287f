// Records, resets and waits take effect in the order in which the program makes them.
#include "event.hpp"

#include <deque>

#include "device.hpp"
#include "handles.hpp"
#include "settings.hpp"
#include "stream.hpp"

namespace shoal::ascend {
namespace {

class AclEvent {
 public:
  static constexpr std::string_view kind = "event";

  AclEvent(Backend& backend, bool is_sync) : backend_(backend), is_sync_(is_sync) {}

  void record(AclStream& stream) {
    check_backend(stream);
    const std::lock_guard lock(mutex_);
    forget_abandoned_waits();
    stream.add({}, [&](Queue& queue) { mark_ = queue.record(true); });
    if (waits_.empty()) return;
    waits_.front().gate->open(*mark_);
    if (waits_.front().is_reset_after) mark_ = nullptr;
    waits_.pop_front();
  }

  // A reset that follows a wait for a record to come also follows that record.
  void reset() {
    const std::lock_guard lock(mutex_);
    mark_ = nullptr;
    if (!waits_.empty()) waits_.back().is_reset_after = true;
  }

  void hold_up(const std::shared_ptr<AclStream>& stream) {
    check_backend(*stream);
    const std::lock_guard lock(mutex_);
    forget_abandoned_waits();
    stream->add({}, [&](Queue& queue) {
      if (mark_) return queue.wait(*mark_);
      if (!is_sync_) return;
      if (waits_.empty() || waits_.back().is_reset_after) {
        waits_.push_back({backend_.make_gate(), execution_timeout()});
      }
      waits_.back().streams.push_back(stream);
      queue.wait(waits_.back().gate->mark());
    });
  }

  // Null unless it is recorded.
  std::shared_ptr<const Mark> mark() {
    const std::lock_guard lock(mutex_);
    return mark_;
  }

  void expire() {
    const std::lock_guard lock(mutex_);
    forget_abandoned_waits();
    if (waits_.empty() || Clock::now() - waits_.front().began < waits_.front().limit) return;
    fail_waits({ErrorCode::timeout,
                fmt::format("timed out after {:g} s: the stream waits for an event that nobody has "
                            "recorded.",
                            waits_.front().limit.count())});
  }

  void destroy() {
    const std::lock_guard lock(mutex_);
    fail_waits({ErrorCode::aborted,
                "the stream waited for an event that was destroyed before it was recorded."});
  }

 private:
  // For a record that has not been made yet.
  struct Wait {
    std::unique_ptr<Gate> gate;
    Seconds limit;
    Clock::time_point began = Clock::now();
    bool is_reset_after = false;
    std::vector<std::weak_ptr<AclStream>> streams{};
  };

  void check_backend(const AclStream& stream) const {
    if (&stream.device->backend == &backend_) return;
    refuse(Fault::unfit, "the event and the stream were made under different SHOAL_DEVICE.");
  }
  // A stream that has gone must not take the record that a later one waits for.
  void forget_abandoned_waits() {
    std::erase_if(waits_, [](const Wait& wait) {
      for (const auto& each : wait.streams) {
        if (const auto stream = each.lock(); stream && !stream->is_gone()) return false;
      }
      wait.gate->fail({ErrorCode::aborted, "the stream was aborted."});
      return true;
    });
  }
  void fail_waits(const Error& error) {
    for (; !waits_.empty(); waits_.pop_front()) waits_.front().gate->fail(error);
  }

  Backend& backend_;
  const bool is_sync_;
  std::mutex mutex_;
  std::shared_ptr<const Mark> mark_;
  std::deque<Wait> waits_;
};

void create_event(aclrtEvent* handle, std::uint32_t flag) {
  require(handle, "event");
  if ((flag & ~(ACL_EVENT_SYNC | ACL_EVENT_TIME_LINE)) != 0) {
    refuse(Fault::invalid, "{:#x} is not a valid flag. Use ACL_EVENT_SYNC and ACL_EVENT_TIME_LINE.",
           flag);
  }
  *handle = Handles<AclEvent>::add(std::make_shared<AclEvent>(Context::current()->device->backend,
                                                              (flag & ACL_EVENT_SYNC) != 0));
}

std::shared_ptr<const Mark> reached_mark(aclrtEvent event, std::string_view which) {
  std::shared_ptr<const Mark> mark = Handles<AclEvent>::get(event)->mark();
  if (mark && mark->wait_for(Seconds(0))) return mark;
  refuse(Fault::unfit, "the {} event has not {}.", which, mark ? "completed" : "been recorded");
}

}  // namespace

void expire_event_waits() {
  for (const auto& event : Handles<AclEvent>::all()) event->expire();
}

}  // namespace shoal::ascend

using namespace shoal::ascend;

aclError aclrtCreateEvent(aclrtEvent* event) {
  return acl_call(__func__, [&] { create_event(event, ACL_EVENT_TIME_LINE); });
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t flag) {
  return acl_call(__func__, [&] { create_event(event, flag); });
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  return acl_call(__func__, [&] { Handles<AclEvent>::remove(event)->destroy(); });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return acl_call(__func__,
                  [&] { Handles<AclEvent>::get(event)->record(*AclStream::get(stream)); });
}

aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream) {
  return acl_call(__func__, [&] {
    const auto found = Handles<AclEvent>::get(event);
    AclStream::get(stream);
    found->reset();
  });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  return acl_call(__func__,
                  [&] { Handles<AclEvent>::get(event)->hold_up(AclStream::get(stream)); });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return acl_call(__func__, [&] {
    const std::shared_ptr<const Mark> mark = Handles<AclEvent>::get(event)->mark();
    if (mark) wait_in_turns(*mark, Seconds::max());
  });
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  return acl_call(__func__, [&] {
    require(status, "status") = ACL_EVENT_RECORDED_STATUS_NOT_READY;
    const std::shared_ptr<const Mark> mark = Handles<AclEvent>::get(event)->mark();
    if (mark && mark->wait_for(Seconds(0))) *status = ACL_EVENT_RECORDED_STATUS_COMPLETE;
  });
}

aclError aclrtEventElapsedTime(float* ms, aclrtEvent start, aclrtEvent end) {
  return acl_call(__func__, [&] {
    require(ms, "ms");
    const std::shared_ptr<const Mark> first = reached_mark(start, "start");
    *ms = static_cast<float>(reached_mark(end, "end")->since(*first).count() * 1e3);
  });
}
