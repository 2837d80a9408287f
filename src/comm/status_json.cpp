// A job's status as JSON. docs/status.md lists the fields.
#include <nlohmann/json.hpp>

#include "comm/status.hpp"
#include "shoal/call.hpp"

namespace shoal::detail {
namespace {

using Json = nlohmann::ordered_json;

constexpr int status_version = 1;

Json collective_json(Signature signature, std::uint64_t number) {
  if (number == 0) return nullptr;
  if (signature == CallLog::unknown_call) return {{"number", number}};
  return {{"number", number}, {"name", signature.name()}, {"arguments", signature.arguments()}};
}

Json transfer_json(const GroupReport& group, Signature signature, int peer) {
  if (peer == no_peer) return nullptr;
  return {{"name", signature.name()},
          {"arguments", signature.arguments()},
          {"peer", peer == any_source ? Json() : Json(group.job_rank(peer))}};
}

Json member_json(const JobReport& job, const GroupReport& group, int rank) {
  const MemberReport& member = *group.members[rank];
  const MemberReport::Progress& progress = member.progress;
  const MemberWaits waits = waits_of(job, group, rank);
  std::vector<int> waits_for;
  std::ranges::set_union(waits.collective, waits.transfer, std::back_inserter(waits_for));
  Json waited = Json::object();
  for (int peer = 0; peer < group.size(); ++peer) {
    if (member.waited_ns[peer] != 0)
      waited[std::to_string(group.job_rank(peer))] =
          static_cast<double>(member.waited_ns[peer]) / 1e9;
  }
  return {
      {"name", member.name},
      {"calls", progress.started + progress.transfers},
      {"bytes", progress.bytes},
      {"current", collective_json(progress.current, member.in_collective() ? progress.started : 0)},
      {"last", collective_json(progress.last, progress.finished)},
      {"current_transfer",
       transfer_json(group, progress.open_transfer, progress.open_transfer_peer)},
      {"last_transfer", transfer_json(group, progress.last_transfer, progress.last_transfer_peer)},
      {"waits_for", waits_for},
      {"stalled_seconds", static_cast<double>(progress.stall_us) / 1e6},
      {"waited_seconds", waited},
      {"error", progress.failed != 0 ? Json(member.failure) : Json()}};
}

Json job_json(const JobStatus& status) {
  const JobReport& job = status.report;
  Json ranks = Json::array();
  for (const RankReport& rank : job.ranks) {
    ranks.push_back({{"rank", rank.rank},
                     {"state", name_of(rank.state)},
                     {"host", job.hosts[rank.rank]},
                     {"host_name", rank.pid != 0 ? Json(rank.host_name) : Json()},
                     {"pid", rank.pid != 0 ? Json(rank.pid) : Json()},
                     {"groups", Json::array()}});
  }
  Json groups = Json::array();
  for (const GroupReport* group : status.groups) {
    for (int rank = 0; rank < group->size(); ++rank) {
      if (group->members[rank] == nullptr) continue;
      Json member = member_json(job, *group, rank);
      member["group"] = groups.size();
      ranks[group->job_rank(rank)]["groups"].push_back(std::move(member));
    }
    groups.push_back({{"name", group->any->name}, {"ranks", group->any->members}});
  }
  Json stragglers = Json::array();
  for (const JobStraggler& each : status.stragglers) {
    stragglers.push_back(
        {{"rank", each.rank},
         {"group", std::ranges::find(status.groups, each.group) - status.groups.begin()},
         {"collective", to_string(each.straggler.collective)},
         {"share", each.straggler.share},
         {"lateness_seconds", each.straggler.lateness.count()},
         {"delayed_by", each.delayed_in != nullptr ? Json(each.delayed_by) : Json()}});
  }
  return {{"version", status_version},       {"ranks", ranks},
          {"awaited", status.waits.awaited}, {"deadlock", status.waits.deadlock},
          {"stragglers", stragglers},        {"groups", groups}};
}

}  // namespace

std::string status_as_json(const std::deque<JobStatus>& jobs) {
  Json top = job_json(jobs.front());
  for (std::size_t index = 1; index < jobs.size(); ++index)
    top["other_jobs"].push_back(job_json(jobs[index]));
  return top.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

}  // namespace shoal::detail
