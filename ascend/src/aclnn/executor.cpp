#include "aclnn/executor.hpp"

#include "acl/context.hpp"

namespace shoal::ascend {
namespace {

// A checked call, between an operator's two phases.
struct OpExecutor {
  static constexpr std::string_view kind = "executor";

  std::string_view function;  // The name of the second phase.
  std::weak_ptr<Comm> comm;
  OpBuilder::Submit submit;
  AddressRange buffers;
};

}  // namespace

void OpBuilder::run(const Call& call) const {
  finish([owned = std::make_shared<OwnedCall>(call)](const Comm& comm, AddressRange buffers,
                                                     aclrtStream stream) {
    comm.submit(**owned, buffers, stream, (*owned)->out);
  });
}

void OpBuilder::finish(Submit submit) const {
  const auto made =
      std::make_shared<OpExecutor>(OpExecutor{function_, comm_, std::move(submit), buffers_});
  executor_ = static_cast<aclOpExecutor*>(HandleTable<OpExecutor>::add(made));
  workspace_ = 0;
}

aclnnStatus execute(const char* function, aclOpExecutor* handle, aclrtStream stream) {
  return aclnn_call(function, [&] {
    if (const std::string_view own = object_of<OpExecutor>(handle)->function; own != function) {
      refuse(codes::unusable, "the executor is one of {}.", own);
    }
    // Check the stream first, so that a bad handle does not use the executor up.
    find_stream(stream);
    const std::shared_ptr<OpExecutor> executor = remove_object<OpExecutor>(handle);
    const std::shared_ptr<Comm> comm = executor->comm.lock();
    if (!comm) refuse(codes::unusable, "the executor's communicator has been destroyed.");
    executor->submit(*comm, executor->buffers, stream);
  });
}

}  // namespace shoal::ascend
