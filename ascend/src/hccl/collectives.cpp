// HCCL's collectives, sends and receives, translated to Shoal's calls.
#include <array>
#include <cstring>

#include "hccl/communicator.hpp"

namespace shoal::ascend {
namespace {

using C = Collective;
using D = DataType;

// No machine holds more, and no size in bytes can then overflow.
constexpr std::uint64_t max_elements = std::uint64_t{1} << 52;

// An HCCL type. One that Shoal lacks is moved as `width` elements of another.
struct ElementType {
  static ElementType of(HcclDataType type) {
    static constexpr std::array<ElementType, HCCL_DATA_TYPE_RESERVED> types{
        {{D::int8},
         {D::int16},
         {D::int32},
         {D::float16},
         {D::float32},
         {D::int64},
         {D::uint64},
         {D::uint8},
         {D::uint16},
         {D::uint32},
         {D::float64},
         {D::bfloat16},
         {D::uint64, 2, "int128"},
         {},
         {D::uint8, 1, "hif8"},
         {D::uint8, 1, "fp8e4m3"},
         {D::uint8, 1, "fp8e5m2"},
         {D::uint8, 1, "fp8e8m0"}}};
    check_enum(type, HCCL_DATA_TYPE_RESERVED - 1, "HcclDataType");
    if (type > HCCL_DATA_TYPE_INT128 && type < HCCL_DATA_TYPE_HIF8) {
      refuse(codes::invalid, "{} is not a valid HcclDataType. HCCL_DATA_TYPE_HIF8 is 14.", +type);
    }
    return types[type];
  }
  static ElementType of(HcclDataType sent, HcclDataType received) {
    const ElementType type = of(sent);
    const ElementType other = of(received);
    if (sent == received) return type;
    refuse(codes::invalid, "sendType is {}, but recvType is {}.", type.name(), other.name());
  }

  std::string_view name() const { return foreign_name ? foreign_name : to_string(stored_as); }
  std::size_t stored_count(std::uint64_t count, std::uint64_t times = 1) const {
    std::uint64_t all = 0;
    if (__builtin_mul_overflow(count, times, &all) || all > max_elements) {
      refuse(codes::invalid, "a count or displacement is {}; was it negative?", count);
    }
    return all * width;
  }
  // The all-to-alls declare their outputs const.
  Output at(const void* data, std::uint64_t count, std::uint64_t times = 1) const {
    return {const_cast<void*>(data), stored_count(count, times), stored_as};
  }

  DataType stored_as;
  std::uint8_t width = 1;
  const char* foreign_name = nullptr;
};

std::uint64_t number_at(const void* array, std::size_t index) {
  std::uint64_t number = 0;
  std::memcpy(&number, static_cast<const std::byte*>(array) + index * sizeof number, sizeof number);
  return number;
}

// A buffer with a part for each rank. It is trimmed to the range that the parts cover, so that one
// allocation can hold both what is sent and what is received.
class UnevenBuffer {
 public:
  // Rank r has the count at `first + r * stride`. Without displacements the parts are packed.
  UnevenBuffer(const void* data, ElementType type, int ranks, const void* counts,
               const void* displacements, std::size_t first = 0, std::size_t stride = 1)
      : counts_(ranks), offsets_(ranks) {
    std::size_t begin = SIZE_MAX;
    std::size_t end = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      counts_[rank] = type.stored_count(number_at(counts, first + rank * stride));
      if (counts_[rank] == 0) continue;
      offsets_[rank] = displacements ? type.stored_count(number_at(displacements, rank)) : end;
      begin = std::min(begin, offsets_[rank]);
      end = std::max(end, offsets_[rank] + counts_[rank]);
      if (end > 4 * max_elements) refuse(codes::invalid, "the counts add up to {} or more.", end);
    }
    begin = std::min(begin, end);
    for (std::size_t& offset : offsets_) offset -= std::min(offset, begin);
    auto* const base = static_cast<std::byte*>(const_cast<void*>(data));
    whole_ = {base ? base + begin * size_of(type.stored_as) : nullptr, end - begin, type.stored_as};
  }

  Output whole() const { return whole_; }
  Parts parts() const { return {counts_, offsets_}; }

 private:
  std::vector<std::size_t> counts_;
  std::vector<std::size_t> offsets_;
  Output whole_;
};

// Gives one HCCL function the methods of `Calls`, and submits the call that it makes.
class HcclCalls : public Calls<HcclCalls> {
 public:
  HcclCalls(const char* function, const Comm& comm, aclrtStream stream)
      : comm(comm), function_(function), stream_(stream) {}

  void run(const Call& call) const {
    AddressRange buffers = comm.checked("the send buffer", call.in);
    buffers |= comm.checked("the receive buffer", call.out);
    comm.submit(call, buffers, stream_, traits_of(call.collective).reduces ? call.out : Output());
  }
  void run(const Batch& batch) const {
    AddressRange buffers;
    for (const Call& call : batch.calls()) {
      buffers |= comm.checked("an item's buffer", call.collective == C::send ? call.in : call.out);
    }
    comm.submit(batch, buffers, stream_);
  }

  Reduce reduction(HcclReduceOp op, ElementType type) const {
    check_enum(op, HCCL_REDUCE_MIN, "HcclReduceOp");
    if (type.foreign_name != nullptr) {
      refuse(codes::unsupported, "{} can be moved, but not reduced.", type.name());
    }
    if (comm.chip != nullptr) {
      const bool is_double = type.stored_as == D::float64;
      comm.chip->check_reduces(is_double ? fmt::format("{} of fp64", function_) : function_,
                               type.stored_as);
    }
    return std::array{Reduce::sum, Reduce::prod, Reduce::max, Reduce::min}[op];
  }

  UnevenBuffer uneven(const void* data, ElementType type, const void* counts,
                      const void* displacements) const {
    if (counts == nullptr) refuse(codes::null, "an array of counts is null.");
    if (displacements == nullptr) refuse(codes::null, "an array of displacements is null.");
    return {data, type, comm.size, counts, displacements};
  }

  const Comm& comm;

 private:
  const char* function_;
  aclrtStream stream_;
};

template <class Body>
HcclResult operate(const char* function, HcclComm comm, aclrtStream stream, const Body& body) {
  return hccl_call(function, [&] {
    const std::shared_ptr<Comm> found = object_of<Comm>(comm);
    body(HcclCalls(function, *found, stream));
  });
}

}  // namespace
}  // namespace shoal::ascend

using namespace shoal::ascend;

HcclResult HcclAllReduce(void* sendBuf, void* recvBuf, uint64_t count, HcclDataType dataType,
                         HcclReduceOp op, HcclComm comm, aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    const auto type = ElementType::of(dataType);
    calls.all_reduce(type.at(sendBuf, count), type.at(recvBuf, count), calls.reduction(op, type));
  });
}

HcclResult HcclReduce(void* sendBuf, void* recvBuf, uint64_t count, HcclDataType dataType,
                      HcclReduceOp op, uint32_t root, HcclComm comm, aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    const auto type = ElementType::of(dataType);
    const int to = calls.comm.checked_rank(root, "the root");
    calls.reduce(type.at(sendBuf, count), type.at(recvBuf, to == calls.comm.rank ? count : 0), to,
                 calls.reduction(op, type));
  });
}

HcclResult HcclReduceScatter(void* sendBuf, void* recvBuf, uint64_t recvCount,
                             HcclDataType dataType, HcclReduceOp op, HcclComm comm,
                             aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    const auto type = ElementType::of(dataType);
    calls.reduce_scatter(type.at(sendBuf, recvCount, calls.comm.size), type.at(recvBuf, recvCount),
                         calls.reduction(op, type));
  });
}

HcclResult HcclReduceScatterV(void* sendBuf, const void* sendCounts, const void* sendDispls,
                              void* recvBuf, uint64_t recvCount, HcclDataType dataType,
                              HcclReduceOp op, HcclComm comm, aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    const auto type = ElementType::of(dataType);
    const UnevenBuffer in = calls.uneven(sendBuf, type, sendCounts, sendDispls);
    calls.reduce_scatter_v(in.whole(), in.parts(), type.at(recvBuf, recvCount),
                           calls.reduction(op, type));
  });
}

HcclResult HcclAllGather(void* sendBuf, void* recvBuf, uint64_t sendCount, HcclDataType dataType,
                         HcclComm comm, aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    const auto type = ElementType::of(dataType);
    calls.all_gather(type.at(sendBuf, sendCount), type.at(recvBuf, sendCount, calls.comm.size));
  });
}

HcclResult HcclAllGatherV(void* sendBuf, uint64_t sendCount, void* recvBuf, const void* recvCounts,
                          const void* recvDispls, HcclDataType dataType, HcclComm comm,
                          aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    const auto type = ElementType::of(dataType);
    const UnevenBuffer out = calls.uneven(recvBuf, type, recvCounts, recvDispls);
    calls.all_gather_v(type.at(sendBuf, sendCount), out.whole(), out.parts());
  });
}

HcclResult HcclBroadcast(void* buf, uint64_t count, HcclDataType dataType, uint32_t root,
                         HcclComm comm, aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    calls.broadcast(ElementType::of(dataType).at(buf, count),
                    calls.comm.checked_rank(root, "the root"));
  });
}

HcclResult HcclScatter(void* sendBuf, void* recvBuf, uint64_t recvCount, HcclDataType dataType,
                       uint32_t root, HcclComm comm, aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    const auto type = ElementType::of(dataType);
    const int from = calls.comm.checked_rank(root, "the root");
    calls.scatter(type.at(sendBuf, recvCount, from == calls.comm.rank ? calls.comm.size : 0),
                  type.at(recvBuf, recvCount), from);
  });
}

HcclResult HcclAlltoAll(const void* sendBuf, uint64_t sendCount, HcclDataType sendType,
                        const void* recvBuf, uint64_t recvCount, HcclDataType recvType,
                        HcclComm comm, aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    const auto type = ElementType::of(sendType, recvType);
    if (sendCount != recvCount) {
      refuse(codes::invalid, "sendCount is {}, but recvCount is {}.", sendCount, recvCount);
    }
    calls.all_to_all(type.at(sendBuf, sendCount, calls.comm.size),
                     type.at(recvBuf, recvCount, calls.comm.size));
  });
}

HcclResult HcclAlltoAllV(const void* sendBuf, const void* sendCounts, const void* sendDispls,
                         HcclDataType sendType, const void* recvBuf, const void* recvCounts,
                         const void* recvDispls, HcclDataType recvType, HcclComm comm,
                         aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    const auto type = ElementType::of(sendType, recvType);
    const UnevenBuffer in = calls.uneven(sendBuf, type, sendCounts, sendDispls);
    const UnevenBuffer out = calls.uneven(recvBuf, type, recvCounts, recvDispls);
    calls.all_to_all_v(in.whole(), in.parts(), out.whole(), out.parts());
  });
}

HcclResult HcclAlltoAllVC(const void* sendBuf, const void* sendCountMatrix, HcclDataType sendType,
                          const void* recvBuf, HcclDataType recvType, HcclComm comm,
                          aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    const auto type = ElementType::of(sendType, recvType);
    if (sendCountMatrix == nullptr) refuse(codes::null, "the matrix of counts is null.");
    const int size = calls.comm.size;
    const std::size_t rank = calls.comm.rank;
    const UnevenBuffer in(sendBuf, type, size, sendCountMatrix, nullptr, rank * size);
    const UnevenBuffer out(recvBuf, type, size, sendCountMatrix, nullptr, rank, size);
    calls.all_to_all_v(in.whole(), in.parts(), out.whole(), out.parts());
  });
}

HcclResult HcclSend(void* sendBuf, uint64_t count, HcclDataType dataType, uint32_t destRank,
                    HcclComm comm, aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    calls.send(ElementType::of(dataType).at(sendBuf, count),
               calls.comm.checked_rank(destRank, "the destination"));
  });
}

HcclResult HcclRecv(void* recvBuf, uint64_t count, HcclDataType dataType, uint32_t srcRank,
                    HcclComm comm, aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    calls.recv(ElementType::of(dataType).at(recvBuf, count),
               calls.comm.checked_rank(srcRank, "the source"));
  });
}

HcclResult HcclBatchSendRecv(HcclSendRecvItem* sendRecvInfo, uint32_t itemNum, HcclComm comm,
                             aclrtStream stream) {
  return operate(__func__, comm, stream, [&](const HcclCalls& calls) {
    if (itemNum != 0) require(sendRecvInfo, "sendRecvInfo");
    shoal::Batch batch;
    for (const HcclSendRecvItem& item : std::span(sendRecvInfo, itemNum)) {
      check_enum(item.sendRecvType, HCCL_RECV, "HcclSendRecvType");
      const shoal::Output data = ElementType::of(item.dataType).at(item.buf, item.count);
      const int peer = calls.comm.checked_rank(item.remoteRank, "an item's remoteRank");
      item.sendRecvType == HCCL_SEND ? batch.send(data, peer) : batch.recv(data, peer);
    }
    calls.run(batch);
  });
}

HcclResult HcclBarrier(HcclComm comm, aclrtStream stream) {
  return operate(__func__, comm, stream, [](const HcclCalls& calls) { calls.barrier(); });
}
