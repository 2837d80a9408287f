// One rank, the executor, runs a call's kernel for all. The others lend it their buffers:
//
//   lender                              executor
//   stream: signal "ready"
//   host:   send an offer         ->    host:   claim the offers, open their buffers
//                                       stream: wait for "ready", run the kernel, signal "done"
//   host:   receive the answer    <-    host:   answer
//   stream: wait for "done"
//
// A signal is an event within a process, and a flag between processes. No stream is ever made to
// wait for a signal that is not already in another stream. So nothing spins, the driver may order
// streams as it likes, and only a rank that has gone can leave one stuck.
//
// Another process is lent only memory that `IpcMemory` owns. Other buffers are staged in such.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>

#include "cuda/site.hpp"

namespace shoal::detail::gpu {

using Buffers = std::array<Buffer, role::count>;
// Memory that stands in for some of them.
using Stages = std::array<std::shared_ptr<std::byte>, role::count>;

// One rank's valid call.
struct Request {
  const AddRmsNormArguments* norm() const {
    return fusion ? std::get_if<AddRmsNormArguments>(&*fusion) : nullptr;
  }
  float epsilon() const { return norm() != nullptr ? norm()->epsilon : 0; }

  Label label;
  Buffers buffers;
  std::optional<Fusion> fusion;
  std::vector<Extent> extents;
  Stream stream;
};

// Of the output, only the slices are copied, and not the gaps between them.
void copy_inputs(Device& device, const Request& request, const Stages& to);
void copy_outputs(Device& device, const Request& request, const Stages& from);

// Lives with the lender, and is the executor's while that holds the claim.
struct Events {
  SharedEvent ready;
  SharedEvent done;
};

// Travels as bytes.
struct Offer {
  Signature signature;
  int rank;
  int answer_tag;
  bool needs_host;
  Uuid gpu;
  Ticket ticket;
  Events* events;
  Buffers buffers;
  float epsilon;
};

class Loan {
 public:
  Loan(Site& site, const Request& request, int executor);
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  const Offer& offer() const { return offer_; }
  // Whether no executor has claimed it yet.
  bool is_offered() const { return site_.board.slot(offer_.ticket).claim == Claim::offered; }
  // Ends the loan, whatever has happened, so call it before destruction. If a kernel uses the
  // buffers, the stream follows it.
  void settle();

 private:
  bool export_buffers();
  bool stage(int role);
  Claim take_back();

  Site& site_;
  const Request& request_;
  int executor_;
  Offer offer_{};
  Events events_;
  Stages stages_;
  bool raises_ready_ = false;
};

// A lender has failed, and taken its offer back.
struct Withdrawn {};

struct Lender {
  const Offer* offer;
  std::span<const Extent> extents;
};

// In the flows, the executor is rank 0 and the lenders follow. False, with nothing enqueued, if
// some buffer is out of reach, or no kernel fits. Throws `Withdrawn` and `UnequalParts`.
bool execute(Site& site, const Request& request, std::span<const Flow> flows,
             std::span<const Lender> lenders);

}  // namespace shoal::detail::gpu
