// Distributed tensors on plain buffers in host memory.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shoal/communicator.hpp"
#include "shoal/infer.hpp"

namespace shoal {

/// One rank's part of a tensor: a cheap handle to elements that Shoal never changes. A result may
/// share its input's memory, so a borrowed buffer must outlive whatever is made from it.
class SHOAL_API DistTensor {
 public:
  const TensorSpec& spec() const { return spec_; }
  const Layout& layout() const { return spec_.layout; }
  Input local() const { return {data_.get(), count_, spec_.type}; }
  /// Throws unless `T` is the element type. Valid while a copy of this handle lives.
  template <Element T>
  std::span<const T> local_as() const {
    expect_type(data_type_of<T>());
    return {static_cast<const T*>(data_.get()), count_};
  }

 private:
  friend class MeshCommunicator;
  DistTensor(TensorSpec spec, std::shared_ptr<const void> data, std::size_t count)
      : spec_(std::move(spec)), data_(std::move(data)), count_(count) {}
  void expect_type(DataType type) const;

  TensorSpec spec_;
  std::shared_ptr<const void> data_;
  std::size_t count_;
};

/// The arguments are torch's. The best always come first, which `sorted = false` allows too.
struct TopkOptions {
  int dim = -1;
  bool largest = true;
  bool sorted = true;
};

struct TopkResult {
  DistTensor values;
  DistTensor indices;  ///< int64, into the whole dimension. Ties go to the lowest.
};

struct LayerNormOptions {
  std::optional<DistTensor> weight{};
  std::optional<DistTensor> bias{};
  double eps = 1e-5;
};

/// Runs operators on distributed tensors for one rank, with a subgroup for each set of mesh axes
/// that it has used. Every rank of the mesh makes the same calls in the same order, from one thread
/// at a time. They block. A `LayoutError` is thrown before anything is sent.
class SHOAL_API MeshCommunicator {
 public:
  /// The mesh's ranks are those of `communicator`, and must include this one. Sends nothing.
  MeshCommunicator(Communicator communicator, Mesh mesh, Policy policy = Policy::automatic);

  const Mesh& mesh() const { return mesh_; }
  int rank() const { return communicator_.rank(); }
  void set_policy(Policy policy) { policy_ = policy; }
  /// The bytes from other ranks, over all of this object's calls.
  std::int64_t bytes_received() const { return bytes_received_; }

  /// This rank's part of a tensor of `shape`, without a copy. Sends nothing.
  DistTensor borrow(Input local, Extents shape, const Layout& layout) const;
  /// A copy of this rank's part of `whole`, which every rank holds. Sends nothing.
  DistTensor distribute(Input whole, Extents shape, const Layout& layout);
  /// Works under any policy, for any element type.
  DistTensor redistribute(const DistTensor& x, const Layout& to);
  /// The whole tensor, on every rank.
  DistTensor full(const DistTensor& x);

  /// `topk` and `layer_norm` take float types.
  TopkResult topk(const DistTensor& x, std::int64_t k, const TopkOptions& options = {});
  DistTensor layer_norm(const DistTensor& x, const Extents& normalized_shape,
                        const LayerNormOptions& options = {});
  /// Takes any element type. `size_or_sections` is an integer or an `Extents`.
  std::vector<DistTensor> split(const DistTensor& x, const OperatorArgument& size_or_sections,
                                int dim = 0);

 private:
  void expect_own(const Layout& layout) const;
  const Communicator& group(const std::vector<int>& axes);
  /// A tensor whose elements are yet to be written, through `memory`.
  DistTensor allocate(TensorSpec spec, Output& memory) const;
  DistTensor run(const Redistribution& plan, DistTensor x);
  std::vector<std::byte> gather(const OperatorPlan::Merge& merge, std::vector<std::byte> summary);

  Communicator communicator_;
  Mesh mesh_;
  Policy policy_;
  std::vector<std::pair<std::vector<int>, Communicator>> groups_;
  std::int64_t bytes_received_ = 0;
};

}  // namespace shoal
