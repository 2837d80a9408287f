#include "moe/routing_table.hpp"

namespace shoal {

Routing::Routing() : table_(std::make_shared<detail::RoutingTable>()) {}

std::size_t Routing::tokens() const { return table_->tokens; }
std::size_t Routing::top_k() const { return table_->top_k; }
std::size_t Routing::rows() const { return table_->origins.size(); }
std::size_t Routing::first_expert() const { return table_->first_expert; }
std::span<const std::size_t> Routing::counts() const { return table_->counts; }
std::span<const RowOrigin> Routing::origins() const { return table_->origins; }

}  // namespace shoal
