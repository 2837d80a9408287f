// `shoal explain --json`.
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "explain/report.hpp"

namespace shoal::cli {
namespace {

using Json = nlohmann::ordered_json;

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json json_of(const Explanation::Candidate& candidate) {
  return {{"algorithm", candidate.algorithm},
          {"excluded", text_or_null(candidate.excluded)},
          {"seconds", candidate.seconds()},
          {"waiting", candidate.waiting},
          {"moving", candidate.moving},
          {"computing", candidate.computing},
          {"slices", candidate.slices},
          {"rounds", candidate.rounds},
          {"passes", candidate.passes},
          {"messages", candidate.messages},
          {"bytes_sent", candidate.bytes_sent},
          {"bytes_received", candidate.bytes_received},
          {"bytes_reduced", candidate.bytes_reduced},
          {"link_bytes", candidate.link_bytes}};
}

// A peer is written as its rank, and a buffer as its name, with the slice if that is another.
Json json_of(const std::vector<Explanation::End>& operands) {
  Json list = Json::array();
  for (const Explanation::End& end : operands) {
    list.push_back(end.place == Explanation::Place::peer ? Json(end.peer) : Json(name_of(end)));
  }
  return list;
}

Json json_of(const Explanation::Step& step) {
  const Json strided = {
      {"first", step.first_slice}, {"count", step.slice_count}, {"stride", step.slice_stride}};
  return {{"round", step.round},
          {"slices", step.listed_slices.empty() ? strided : Json(step.listed_slices)},
          {"from", json_of(step.sources)},
          {"to", json_of(step.destinations)},
          {"completes", step.completes}};
}

Json json_of(const Explanation::Round& round) {
  Json messages = Json::array();
  for (const Explanation::Message& message : round.messages) {
    messages.push_back({{"from", message.from},
                        {"to", message.to},
                        {"slices", message.slices},
                        {"reduced", message.reduced},
                        {"count", message.count}});
  }
  return {{"round", round.number}, {"messages", messages}};
}

Json json_of(const std::vector<Explanation::Network>& networks) {
  Json list = Json::array();
  for (const auto& [interface, rate] : networks) {
    list.push_back({{"interface", text_or_null(interface)}, {"bytes_per_second", rate}});
  }
  return list;
}

// `pictured` gives the domain of each pictured rank.
Json levels_of(const ExplainReport& report) {
  const Explanation& explanation = report.explanation;
  const auto if_counted = [&](double number) {
    return explanation.levels_are_counted ? Json(number) : Json();
  };
  Json list = Json::array();
  for (const Explanation::Level& level : explanation.levels) {
    std::vector<int> pictured = explanation.pictured_ranks;
    for (int& each : pictured)
      each = level.domains.empty() ? each : report.domain_of(list.size(), each);
    list.push_back({{"name", level.name},
                    {"count", level.count},
                    {"messages", if_counted(level.messages)},
                    {"bytes", if_counted(level.bytes)},
                    {"pictured", pictured}});
  }
  return list;
}

// An interface's name need not be UTF-8.
std::string text_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// Prints one element at a time, since a quarter of a million steps would make a huge document.
template <class Element>
void print_list(const char* indent, const char* key, const std::vector<Element>& elements,
                const char* after) {
  fmt::print("{}\"{}\": [", indent, key);
  const char* separator = "";
  for (const Element& element : elements) {
    fmt::print("{}\n{}  {}", separator, indent, text_of(json_of(element)));
    separator = ",";
  }
  fmt::print("\n{}]{}\n", indent, after);
}

void print_members(const char* indent, const Json& object) {
  for (const auto& member : object.items()) {
    fmt::print("{}\"{}\": {},\n", indent, member.key(), text_of(member.value()));
  }
}

void print_lane(const Explanation::Lane& lane, bool last) {
  const char* indent = "      ";
  fmt::print("    {{\n");
  print_members(indent, {{"algorithm", lane.algorithm},
                         {"share", lane.share},
                         {"rounds", lane.rounds},
                         {"gathers", lane.gathers}});
  print_list(indent, "pictured_rounds", lane.pictured_rounds, ",");
  print_list(indent, "steps", lane.steps, "");
  fmt::print("    }}{}\n", last ? "" : ",");
}

}  // namespace

void print_explanation_as_json(const ExplainReport& report) {
  const auto& [request, explanation, notes] = report;
  std::vector<int> hosts(explanation.pictured_ranks);
  for (int& each : hosts) each = report.host_of(each);
  const Json head = {{"collective", to_string(request.collective)},
                     {"ranks", request.ranks},
                     {"hosts", explanation.hosts},
                     {"networks", json_of(explanation.networks)},
                     {"machine", text_or_null(request.machine)},
                     {"bytes", request.bytes},
                     {"priced_bytes", explanation.priced_bytes},
                     {"type", to_string(request.type)},
                     {"op", report.reduces() ? Json(to_string(request.op)) : Json()},
                     {"root", report.has_root() ? Json(request.root) : Json()},
                     {"rank", request.rank},
                     {"forced", text_or_null(explanation.forced)},
                     {"reproducible", explanation.reproducible},
                     {"notes", notes},
                     {"choice", explanation.chosen().algorithm},
                     {"levels", levels_of(report)},
                     {"pictured_ranks", explanation.pictured_ranks},
                     {"pictured_hosts", hosts}};
  fmt::print("{{\n");
  print_members("  ", head);
  print_list("  ", "candidates", explanation.candidates, ",");
  fmt::print("  \"lanes\": [\n");
  for (const auto& lane : explanation.lanes) print_lane(lane, &lane == &explanation.lanes.back());
  fmt::print("  ]\n}}\n");
}

}  // namespace shoal::cli
