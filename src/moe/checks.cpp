#include "moe/checks.hpp"

namespace shoal::detail {

Argument typed(const ArgumentChecker& check, std::string_view name, Input buffer, DataType type,
               std::size_t rows, std::size_t columns) {
  if (buffer.count != check.times(rows, columns)) {
    check.refuse("`{}` has {} elements, but needs {} x {}", name, buffer.count, rows, columns);
  }
  if (buffer.count == 0) return {name, {}};
  if (buffer.type != type) {
    check.refuse("`{}` is {}, but must be {}", name, to_string(buffer.type), to_string(type));
  }
  if (buffer.data == nullptr) check.refuse("`{}` is null, but has {} elements", name, buffer.count);
  return {name, buffer};
}

Input leading_rows(Input buffer, std::size_t rows, std::size_t columns) {
  if (columns == 0 || buffer.count / columns >= rows) buffer.count = rows * columns;
  return buffer;
}

const RoutingTable& checked_table(const ArgumentChecker& check, const Routing& routing,
                                  const MoeSetting& setting) {
  const RoutingTable& table = RoutingTable::of(routing);
  if (table.call == 0) check.refuse("the routing is empty: its route failed, or was never made");
  if (table.owner != setting.owner) {
    check.refuse("the routing belongs to another communicator");
  }
  return table;
}

CommonArguments row_arguments(const Routing& routing, std::size_t hidden, DataType type,
                              std::uint64_t variant) {
  return {RoutingTable::of(routing).call, hidden, static_cast<std::uint64_t>(type), variant};
}

std::string describe_rows(const CommonArguments& arguments) {
  const auto [call, hidden, type, variant] = arguments;
  return fmt::format("rows of {} x {} with {}", hidden, to_string(static_cast<DataType>(type)),
                     call == 0 ? "an empty routing" : fmt::format("the routing of call #{}", call));
}

}  // namespace shoal::detail
