#include "signatures.hpp"

namespace shoal::python {

constexpr std::array<Signature, collective_count> signatures{{
    {Collective::all_reduce,
     "all_reduce($self, /, data, out=None, op='sum', quantization=None)\n--\n\n"
     "Reduces all ranks' `data` into every rank's `out`, or else in place. With a `quantization` "
     "of 'int8' or 'fp8', values cross between hosts in that form.",
     1,
     {{{"data", Role::in},
       {"out", Role::out},
       {"op", Role::op},
       {"quantization", Role::quantization}}}},
    {Collective::reduce,
     "reduce($self, /, data, out=None, root=0, op='sum')\n--\n\n"
     "Reduces all ranks' `data` into the root's `out`, or else into the root's `data`.",
     1,
     {{{"data", Role::in}, {"out", Role::out}, {"root", Role::peer}, {"op", Role::op}}}},
    {Collective::broadcast,
     "broadcast($self, /, data, root=0)\n--\n\n"
     "Copies the root's `data` into every other rank's.",
     1,
     {{{"data", Role::in}, {"root", Role::peer}}}},
    {Collective::all_gather,
     "all_gather($self, /, part, whole)\n--\n\n"
     "Fills every rank's `whole` with all ranks' parts, in rank order.",
     2,
     {{{"part", Role::in}, {"whole", Role::out}}}},
    {Collective::reduce_scatter,
     "reduce_scatter($self, /, whole, part, op='sum')\n--\n\n"
     "Reduces all ranks' `whole`, and gives each rank its equal part of the result.",
     2,
     {{{"whole", Role::in}, {"part", Role::out}, {"op", Role::op}}}},
    {Collective::gather,
     "gather($self, /, part, whole, root=0)\n--\n\n"
     "Fills the root's `whole` with all ranks' parts. The other ranks may pass None for it.",
     2,
     {{{"part", Role::in}, {"whole", Role::out}, {"root", Role::peer}}}},
    {Collective::scatter,
     "scatter($self, /, whole, part, root=0)\n--\n\n"
     "Gives each rank its equal part of the root's `whole`. The others may pass None for it.",
     2,
     {{{"whole", Role::in}, {"part", Role::out}, {"root", Role::peer}}}},
    {Collective::all_to_all,
     "all_to_all($self, /, data, out=None)\n--\n\n"
     "Part j of `data` becomes this rank's part of rank j's `out`, or else of its `data`.",
     1,
     {{{"data", Role::in}, {"out", Role::out}}}},
    {Collective::barrier,
     "barrier($self, /)\n--\n\nCompletes once every rank has called it.",
     0,
     {}},
    {Collective::all_gather_v,
     "all_gather_v($self, /, part, whole, counts, offsets=None)\n--\n\n"
     "An all_gather with a count of elements for each rank, and optionally an offset.",
     3,
     {{{"part", Role::in},
       {"whole", Role::out},
       {"counts", Role::out_counts},
       {"offsets", Role::out_offsets}}}},
    {Collective::reduce_scatter_v,
     "reduce_scatter_v($self, /, whole, counts, part, op='sum', offsets=None)\n--\n\n"
     "A reduce_scatter with a count of elements for each rank, and optionally an offset.",
     3,
     {{{"whole", Role::in},
       {"counts", Role::in_counts},
       {"part", Role::out},
       {"op", Role::op},
       {"offsets", Role::in_offsets}}}},
    {Collective::all_to_all_v,
     "all_to_all_v($self, /, data, counts, out, out_counts, offsets=None, out_offsets=None)\n--\n\n"
     "An all_to_all with counts of elements for each rank, and optionally offsets.",
     4,
     {{{"data", Role::in},
       {"counts", Role::in_counts},
       {"out", Role::out},
       {"out_counts", Role::out_counts},
       {"offsets", Role::in_offsets},
       {"out_offsets", Role::out_offsets}}}},
    {Collective::send,
     "send($self, /, data, to, tag=0)\n--\n\n"
     "Completes when `data` may be reused, which over 64 KiB may take the matching recv.",
     2,
     {{{"data", Role::in}, {"to", Role::peer}, {"tag", Role::tag}}}},
    {Collective::recv,
     "recv($self, /, data, source=None, tag=0)\n--\n\n"
     "Receives into `data` from `source`, or else from any rank. If it blocks, it returns the "
     "sender.",
     1,
     {{{"data", Role::out}, {"source", Role::peer}, {"tag", Role::tag}}}},
}};

static_assert([] {
  for (std::size_t index = 0; index < signatures.size(); ++index) {
    if (static_cast<std::size_t>(signatures[index].collective) != index) return false;
  }
  return true;
}());

namespace {

template <class... Values>
[[noreturn]] void refuse(const Signature& signature, const char* format, Values... values) {
  PyErr_Format(PyExc_TypeError, format, to_string(signature.collective).data(), values...);
  throw PythonError();
}

}  // namespace

Arguments::Arguments(Collective collective, PyObject* const* values, Py_ssize_t count,
                     PyObject* keywords)
    : signature_(signatures[static_cast<std::size_t>(collective)]) {
  const auto& parameters = signature_.parameters;
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (i == std::ssize(parameters) || parameters[i].name.empty()) {
      refuse(signature_, "%s() takes at most %zd arguments (%zd given)", i, count);
    }
    at(parameters[i].role) = values[i];
  }
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
    take_keyword(PyTuple_GET_ITEM(keywords, i), values[count + i]);
  }
  for (Py_ssize_t i = count; i < signature_.required; ++i) {
    if (at(parameters[i].role) == nullptr) {
      refuse(signature_, "%s() missing required argument '%s'", parameters[i].name.data());
    }
  }
}

void Arguments::take_keyword(PyObject* keyword, PyObject* value) {
  const std::string_view text = Argument{}.to_text(keyword);
  for (const auto& [name, role] : signature_.parameters) {
    if (name.empty() || name != text) continue;
    if (at(role) != nullptr)
      refuse(signature_, "%s() got multiple values for argument '%s'", name.data());
    at(role) = value;
    return;
  }
  refuse(signature_, "%s() got an unexpected keyword argument '%U'", keyword);
}

Argument Arguments::argument(Role role) const {
  const auto* parameter = signature_.parameters.data();
  while (parameter->role != role) ++parameter;
  return {to_string(collective()), parameter->name};
}

}  // namespace shoal::python
