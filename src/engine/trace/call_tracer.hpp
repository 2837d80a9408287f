// Reports a group's calls to the trace file of SHOAL_TRACE, and to the log at SHOAL_LOG=debug.
#pragma once

#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/progress/request.hpp"
#include "support/trace_format.hpp"

namespace shoal::detail {

class TraceFile;
class TraceNames;

// A group has one only if either is asked for. The group's lock guards it, and no method throws.
class CallTracer {
 public:
  struct GroupInfo {
    std::uint64_t id;
    std::string_view name;
    std::span<const int> members;
    int rank;
    bool spans_hosts;
  };
  // `file` may be null.
  CallTracer(TraceFile* file, bool logs, const GroupInfo& group);
  CallTracer(const CallTracer&) = delete;
  CallTracer& operator=(const CallTracer&) = delete;
  ~CallTracer();

  void on_submit(Request& request);
  // When a collective's turn has come, and its number and algorithm are known.
  void on_begin(Request& request, std::uint64_t number, Signature signature);
  // `error` is null for a call that succeeded.
  void on_end(Request& request, const std::exception_ptr& error);

 private:
  trace_format::CallRecord record_of(const Request& request) const;
  void log(const Request& request, std::uint64_t number, trace_format::Name algorithm) const;
  int job_rank(int rank) const { return rank < 0 ? -1 : members_[rank]; }

  TraceFile* file_;
  bool logs_;
  const TraceNames& names_;
  std::uint64_t id_;
  std::string name_;
  std::vector<int> members_;
  int rank_;
  bool spans_hosts_;
  // Added at the first call, so that unused groups do not push others' names out of the file.
  trace_format::GroupRecord* group_record_ = nullptr;
};

}  // namespace shoal::detail
