// The arithmetic of a fused call. It attaches to the steps of a plain collective, so it runs over
// every algorithm and transport. The engine asks it before reading the input, and hands it each
// finished piece of output.
#pragma once

#include <cstddef>

#include "kernels/kernels.hpp"
#include "shoal/call.hpp"

namespace shoal::detail {

// For one thread at a time. It keeps its memory from call to call.
class FusedOp {
 public:
  struct Setting {
    const Kernels& kernels;
    int rank;
    int ranks;
    int cores;         // How many this rank has to itself.
    bool small_tiles;  // Worth it only where the transfer goes on while this rank computes.
  };
  // The collective's buffers. With no `out`, the engine keeps only what it has to pass on.
  struct Bindings {
    const std::byte* in;
    std::byte* out;
    bool takes_output = false;  // It wants calls of `deliver`.
    bool computes = false;      // It wants calls of `work`.
  };
  struct Piece {
    std::size_t offset;  // In the output.
    const std::byte* from;
    std::size_t bytes;
    std::byte* keep;  // Unless null, the operator must also copy the piece here.
    // A copy that the operator must make too, and that may overwrite `from`. None if it `computes`.
    RecvSend recv_send;
  };

  explicit FusedOp(const Setting& setting) : setting(setting) {}
  virtual ~FusedOp() = default;

  // The call's arguments have been checked.
  virtual Bindings start(const Call& call, int thread_limit) = 0;
  // Whether those bytes of the input have been made. If not, `work` will make them.
  virtual bool has_input(std::size_t /*offset*/, std::size_t /*bytes*/) { return true; }
  // Gets each byte of the output once, in any order.
  virtual void deliver(const Piece& /*piece*/) {}
  // Whether `work` can go on without the transfer. Once that has ended, false means finished.
  virtual bool has_work() const { return false; }
  // A share of the arithmetic, small enough that the network does not go idle meanwhile.
  virtual void work() {}

 protected:
  const Setting setting;
};

}  // namespace shoal::detail
