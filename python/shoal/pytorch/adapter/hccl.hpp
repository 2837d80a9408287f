// The backend "hccl" of the torch_npu stand-in: Shoal's, with what torch_npu adds and refuses.
#pragma once

#include <map>
#include <variant>

#include "ascend_name.hpp"
#include "backend.hpp"

namespace shoal::pytorch {

struct HcclOptions final : c10d::Backend::Options {
  explicit HcclOptions(Milliseconds timeout = kBackendDefaultTimeout) : Options("hccl", timeout) {}
  // NOLINTNEXTLINE(modernize-use-override): only newer versions of PyTorch have it.
  c10::intrusive_ptr<Options> clone() const { return c10::make_intrusive<HcclOptions>(*this); }

  // Only "group_name" has an effect. The rest tunes the chip's library.
  std::map<std::string, std::variant<std::int64_t, std::string>> hccl_config;
};

class HcclBackend final : public Backend {
 public:
  static c10::intrusive_ptr<Backend> make(int rank, int size, std::string name, StorePointer store,
                                          Milliseconds timeout);
  using Backend::Backend;

  // Whether torch_npu's logger "torch.distributed" shows messages of level INFO.
  static inline std::atomic<bool> logs = false;

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "hccl"; }
  // Must precede the group's first use.
  void configure(const HcclOptions& given);
  // The name by which operators find the group.
  std::string comm_name() const;
  // Whether the group has made a call, or given out its name.
  bool is_used() const { return is_used_; }
  void mark_used();
  // Makes `comm_name` work in the Ascend library, for threads that use `device`.
  void share_with_c(const std::string& library, int device);

  Pointer split(const StorePointer& store, const std::vector<int>& ranks,
                const c10::intrusive_ptr<Options>& options) override;
  void abort() override;
  void admit(const char* call, at::TensorList inputs, at::TensorList results) override;
  ReduceSpec reduction_for(Collective collective, const char* call, const c10d::ReduceOp& op,
                           at::ScalarType scalar) const override;

  WorkPointer reduce_scatter(Tensors& outputs, TensorLists& inputs,
                             const c10d::ReduceScatterOptions& options) override;
  WorkPointer all_to_all_single(at::Tensor& output, at::Tensor& input, Sizes& output_rows,
                                Sizes& input_rows, const c10d::AllToAllOptions& options) override;
  WorkPointer recvAnysource(Tensors& tensors, int tag) override;
  // `rows` has each rank's share of the whole's dimension 0, or is empty for equal shares.
  WorkPointer reduce_scatter_uneven(const at::Tensor& part, const at::Tensor& whole,
                                    const Sizes& rows, const c10d::ReduceScatterOptions& options);
  WorkPointer all_gather_uneven(const at::Tensor& whole, const at::Tensor& part, const Sizes& rows,
                                const c10d::AllgatherOptions& options);

 private:
  Factory factory() const override { return &make; }
  void on_close() override;
  HcclOptions& own_options() const { return static_cast<HcclOptions&>(*options()); }

  std::atomic<bool> is_used_ = false;
  std::mutex names_mutex_;
  std::optional<Communicator> for_c_;
  std::map<int, AscendName> names_;  // By device.
};

}  // namespace shoal::pytorch
