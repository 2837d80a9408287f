#include "array_call.hpp"

namespace shoal::python {
namespace {

using Access = Array::Access;
using Use = BufferTraits::Use;

std::vector<std::size_t> sizes_of(PyObject* sequence, std::size_t reals, const Argument& argument) {
  const Ref items = argument.to_tuple(sequence);
  std::vector<std::size_t> sizes(PyTuple_GET_SIZE(items.get()));
  // `Parts` would take an empty list of offsets for none.
  if (sizes.empty()) argument.refuse(ErrorCode::invalid_argument, {"needs an entry for each rank"});
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const Py_ssize_t size = argument.to_index(PyTuple_GET_ITEM(items.get(), i));
    if (size < 0) {
      argument.refuse(ErrorCode::invalid_argument, {"is negative for rank ", std::to_string(i)});
    }
    sizes[i] = static_cast<std::size_t>(size) * reals;
  }
  return sizes;
}

Quantization quantization_of(PyObject* name, const Argument& argument) {
  const std::string_view text = argument.to_text(name);
  if (text != "int8" && text != "fp8") {
    argument.refuse(ErrorCode::invalid_argument, {"is \"", text, "\", not int8, fp8 or None"});
  }
  return text == "int8" ? Quantization::int8 : Quantization::fp8;
}

}  // namespace

ArrayCall::ArrayCall(const Arguments& arguments, int rank, int size) {
  call_.collective = arguments.collective();
  if (call_.collective == Collective::barrier) return;
  read_scalars(arguments);
  open_arrays(arguments, rank == call_.peer);
  const ElementType type = in_.type().is_complex ? in_.type() : out_.type();
  if (type.is_complex) check_complex(arguments, type, size);
  if (traits_of(call_.collective).is_uneven) read_parts(arguments, type);
}

void ArrayCall::read_scalars(const Arguments& arguments) {
  if (PyObject* op = arguments[Role::op]) {
    call_.op = parse_reduce(arguments.argument(Role::op).to_text(op));
  }
  if (PyObject* name = arguments[Role::quantization]; is_given(name)) {
    call_.quantization = quantization_of(name, arguments.argument(Role::quantization));
  }
  if (PyObject* tag = arguments[Role::tag]) call_.tag = arguments.argument(Role::tag).to_int(tag);
  PyObject* peer = arguments[Role::peer];
  if (call_.collective != Collective::recv) {
    if (peer != nullptr) call_.peer = arguments.argument(Role::peer).to_int(peer);
    return;
  }
  call_.source = &source_;
  call_.peer = is_given(peer) ? arguments.argument(Role::peer).to_int(peer) : any_source;
  // Otherwise `rank - 1` would mean any rank on rank 0.
  if (is_given(peer) && call_.peer < 0) {
    arguments.argument(Role::peer)
        .refuse(ErrorCode::invalid_argument, {"is negative. To receive from any rank, pass None"});
  }
}

void ArrayCall::open_arrays(const Arguments& arguments, bool is_root) {
  const CollectiveTraits& traits = traits_of(call_.collective);
  const auto uses = [&](Use use) { return use == Use::always || (use == Use::on_root && is_root); };
  const bool has_in = uses(traits.input.use);
  const bool has_out = uses(traits.output.use);
  PyObject* in = arguments[Role::in];
  PyObject* out = arguments[Role::out];

  const bool may_omit_out = traits.input.has_all_parts == traits.output.has_all_parts;
  if (has_out && in != nullptr && may_omit_out && (out == in || !is_given(out))) {
    const bool only_reads = call_.collective == Collective::broadcast && is_root;
    in_.open(in, only_reads ? Access::rewrite : Access::write, arguments.argument(Role::in));
    call_.in = call_.out = in_.view();
    if (!only_reads) unpacked_ = in_.staging();
    return;
  }
  if (has_in) {
    in_.open(in, Access::read, arguments.argument(Role::in));
    call_.in = in_.view();
  }
  if (has_out) {
    out_.open(out, Access::write, arguments.argument(Role::out));
    call_.out = out_.view();
    unpacked_ = out_.staging();
  }
  if (has_in && has_out && in_.type() != out_.type()) {
    const Argument input = arguments.argument(Role::in);
    input.refuse(ErrorCode::invalid_argument,
                 {"is ", in_.type().name(), ", but `", arguments.argument(Role::out).name, "` is ",
                  out_.type().name()});
  }
}

// What would pass the library's checks, which see only reals, and then give a wrong result.
void ArrayCall::check_complex(const Arguments& arguments, ElementType type, int size) const {
  if (call_.op != Reduce::sum && call_.op != Reduce::avg) {
    arguments.argument(Role::op).refuse(
        ErrorCode::unsupported,
        {"is ", to_string(call_.op), ", but ", type.name(), " has only sum and avg"});
  }
  if (call_.collective == Collective::all_to_all && in_.count() % size != 0) {
    arguments.argument(Role::in).refuse(
        ErrorCode::invalid_argument,
        {"has ", std::to_string(in_.count()), " elements, which do not divide among ",
         std::to_string(size), " ranks"});
  }
}

void ArrayCall::read_parts(const Arguments& arguments, ElementType type) {
  parts_ = std::make_unique<decltype(parts_)::element_type>();
  std::vector<std::size_t>* sizes = parts_->data();
  for (const Role role : {Role::in_counts, Role::in_offsets, Role::out_counts, Role::out_offsets}) {
    const bool is_optional = role == Role::in_offsets || role == Role::out_offsets;
    if (is_optional ? is_given(arguments[role]) : arguments[role] != nullptr) {
      *sizes = sizes_of(arguments[role], type.reals(), arguments.argument(role));
    }
    ++sizes;
  }
  call_.in_parts = {(*parts_)[0], (*parts_)[1]};
  call_.out_parts = {(*parts_)[2], (*parts_)[3]};
}

}  // namespace shoal::python
