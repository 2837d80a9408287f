#include "moe/moe_runner.hpp"

#include <variant>

namespace shoal::detail {

MoeRunner::MoeRunner(const MoeSetting& setting)
    : route_(make_route(setting)),
      dispatch_(make_dispatch(setting)),
      combine_(make_combine(setting)),
      agreement_(setting) {}

void MoeRunner::start(const Call& call, std::uint64_t number) {
  op_ = std::holds_alternative<RouteArguments>(*call.fusion)      ? route_.get()
        : std::holds_alternative<DispatchArguments>(*call.fusion) ? dispatch_.get()
                                                                  : combine_.get();
  flow_ = &agreement_;
  finished_flows_ = 0;
  const CommonArguments arguments = op_->common_arguments(call);
  try {
    agreement_.start(arguments, "", op_->start(call, number));
  } catch (const Error& error) {
    // It starts with the call's name and a colon, which the refusal's title has too.
    const std::string_view text = error.what();
    agreement_.start(arguments, text.substr(text.find(": ") + 2), {});
  }
}

bool MoeRunner::advance() {
  const bool has_advanced = flow_->advance();
  if (!flow_->is_finished()) return has_advanced;
  if (flow_ == &agreement_) {
    refusal_ = agreement_.find_refusal(*op_);
  } else {
    ++finished_flows_;
  }
  flow_ = refusal_ ? nullptr : op_->next_flow(finished_flows_, agreement_);
  return true;
}

}  // namespace shoal::detail
