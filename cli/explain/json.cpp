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
          {"bytes_reduced", candidate.bytes_reduced}};
}

// A peer is its rank, and a buffer is its name.
Json json_of(const std::vector<Explanation::End>& ends) {
  Json list = Json::array();
  for (const Explanation::End& end : ends) {
    list.push_back(end.place == Explanation::Place::peer ? Json(end.peer)
                                                         : Json(name_of(end.place)));
  }
  return list;
}

Json json_of(const Explanation::Step& step) {
  Json json;
  json["round"] = step.round;
  json["slices"]["first"] = step.first_slice;
  json["slices"]["count"] = step.slice_count;
  json["slices"]["stride"] = step.slice_stride;
  json["from"] = json_of(step.sources);
  json["to"] = json_of(step.destinations);
  json["completes"] = step.completes;
  return json;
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

// An element a line, so that a quarter of a million steps never exist as one document.
template <class Element>
void print_list(const char* key, const std::vector<Element>& elements, const char* after) {
  fmt::print("  \"{}\": [", key);
  const char* separator = "";
  for (const Element& element : elements) {
    fmt::print("{}\n    {}", separator, json_of(element).dump());
    separator = ",";
  }
  fmt::print("\n  ]{}\n", after);
}

}  // namespace

void print_explanation_as_json(const Answer& answer) {
  const auto& [request, explanation, hosts, notes] = answer;
  const Json head = {{"collective", to_string(request.collective)},
                     {"ranks", request.ranks},
                     {"hosts", hosts},
                     {"bytes", request.bytes},
                     {"priced_bytes", explanation.priced_bytes},
                     {"type", to_string(request.type)},
                     {"root", answer.has_root() ? Json(request.root) : Json()},
                     {"rank", request.rank},
                     {"forced", text_or_null(explanation.forced)},
                     {"reproducible", explanation.reproducible},
                     {"notes", notes},
                     {"choice", explanation.chosen().algorithm},
                     {"pictured_ranks", explanation.pictured_ranks}};
  fmt::print("{{\n");
  for (const auto& member : head.items()) {
    fmt::print("  \"{}\": {},\n", member.key(), member.value().dump());
  }
  print_list("candidates", explanation.candidates, ",");
  print_list("pictured_rounds", explanation.pictured_rounds, ",");
  print_list("steps", explanation.steps, "");
  fmt::print("}}\n");
}

}  // namespace shoal::cli
