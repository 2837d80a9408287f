// ACL's events. Records, resets and waits take effect in the order in which the program makes them.
#include <deque>
#include <optional>

#include "acl/context.hpp"
#include "acl/stream.hpp"
#include "settings.hpp"

namespace shoal::ascend {
namespace {

class AclEvent {
 public:
  static constexpr std::string_view kind = "event";

  AclEvent(DeviceBackend& backend, bool is_sync) : backend_(backend), is_sync_(is_sync) {}

  void record(AclStream& stream) {
    check_backend(stream);
    const std::lock_guard lock(mutex_);
    forget_abandoned_waits();
    stream.add({}, [&](DeviceQueue& queue) { record_ = queue.record(); });
    if (waits_.empty()) return;
    waits_.front().event.resolve(record_->event);
    if (waits_.front().is_reset_after) record_.reset();
    waits_.pop_front();
  }

  // If streams still wait for a future record, the reset takes effect after that record.
  void reset() {
    const std::lock_guard lock(mutex_);
    record_.reset();
    if (!waits_.empty()) waits_.back().is_reset_after = true;
  }

  void make_wait(const std::shared_ptr<AclStream>& stream) {
    check_backend(*stream);
    const std::lock_guard lock(mutex_);
    forget_abandoned_waits();
    stream->add({}, [&](DeviceQueue& queue) {
      if (record_) return queue.wait(record_->event);
      if (!is_sync_) return;
      if (waits_.empty() || waits_.back().is_reset_after) {
        waits_.push_back({execution_timeout()});
      }
      waits_.back().streams.push_back(stream);
      queue.wait(waits_.back().event);
    });
  }

  std::optional<EventRecord> last_record() {
    const std::lock_guard lock(mutex_);
    return record_;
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
  // A record that streams wait for, but that the program has not made yet.
  struct PendingEvent {
    void fail(const Error& error) const {
      event.resolve(event_with(std::make_exception_ptr(error)));
    }

    Seconds limit;
    Event event = Event::pending();
    Clock::time_point began = Clock::now();
    bool is_reset_after = false;
    std::vector<std::weak_ptr<AclStream>> streams{};
  };

  void check_backend(const AclStream& stream) const {
    if (&stream.device->backend == &backend_) return;
    refuse(codes::unusable, "the event and the stream were made under different SHOAL_DEVICE.");
  }
  // A destroyed stream must not use up the record that a later stream waits for.
  void forget_abandoned_waits() {
    std::erase_if(waits_, [](const PendingEvent& wait) {
      for (const auto& each : wait.streams) {
        if (const auto stream = each.lock(); stream && !stream->is_gone()) return false;
      }
      wait.fail({ErrorCode::aborted, "the stream was aborted."});
      return true;
    });
  }
  void fail_waits(const Error& error) {
    for (; !waits_.empty(); waits_.pop_front()) waits_.front().fail(error);
  }

  DeviceBackend& backend_;
  const bool is_sync_;
  std::mutex mutex_;
  std::optional<EventRecord> record_;
  std::deque<PendingEvent> waits_;
};

void create_event(aclrtEvent* handle, std::uint32_t flag) {
  require(handle, "event");
  if ((flag & ~(ACL_EVENT_SYNC | ACL_EVENT_TIME_LINE)) != 0) {
    refuse(codes::invalid, "{:#x} is not a valid flag. Use ACL_EVENT_SYNC and ACL_EVENT_TIME_LINE.",
           flag);
  }
  *handle = HandleTable<AclEvent>::add(std::make_shared<AclEvent>(
      AclContext::current()->device->backend, (flag & ACL_EVENT_SYNC) != 0));
}

Clock::time_point time_of(aclrtEvent event, std::string_view which) {
  const auto record = object_of<AclEvent>(event)->last_record();
  if (record && record->event.test()) return *record->time;
  refuse(codes::unusable, "the {} event has not {}.", which,
         record ? "completed" : "been recorded");
}

}  // namespace

void expire_event_waits() {
  for (const auto& event : HandleTable<AclEvent>::all()) event->expire();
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
  return acl_call(__func__, [&] { remove_object<AclEvent>(event)->destroy(); });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return acl_call(__func__, [&] { object_of<AclEvent>(event)->record(*get_stream(stream)); });
}

aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream) {
  return acl_call(__func__, [&] {
    const auto found = object_of<AclEvent>(event);
    get_stream(stream);
    found->reset();
  });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  return acl_call(__func__, [&] {
    object_of<AclEvent>(event)->make_wait(get_stream(stream));
    finish_framework_stream(stream);
  });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return acl_call(__func__, [&] {
    const auto record = object_of<AclEvent>(event)->last_record();
    if (record) wait_with_timeouts(record->event);
  });
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  return acl_call(__func__, [&] {
    require(status, "status") = ACL_EVENT_RECORDED_STATUS_NOT_READY;
    const auto record = object_of<AclEvent>(event)->last_record();
    if (record && record->event.test()) *status = ACL_EVENT_RECORDED_STATUS_COMPLETE;
  });
}

aclError aclrtEventElapsedTime(float* ms, aclrtEvent start, aclrtEvent end) {
  return acl_call(__func__, [&] {
    require(ms, "ms");
    const auto first = time_of(start, "start");
    *ms = static_cast<float>(shoal::Seconds(time_of(end, "end") - first).count() * 1e3);
  });
}
