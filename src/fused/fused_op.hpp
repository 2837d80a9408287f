// A fusion is a hook on the steps of an ordinary collective, so it runs over every algorithm and
// link. The engine asks it before reading the input, and hands it each finished piece of output.
#pragma once

#include <array>
#include <cstddef>
#include <memory>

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
    int cores;         // That this rank has to itself.
    bool small_tiles;  // Worth it only where the transfer goes on while this rank computes.
  };
  // The collective's buffers. With no `out`, the engine keeps only what it has to pass on.
  struct Bindings {
    const std::byte* in;
    std::byte* out;
    bool takes_output = false;  // By `deliver`.
    bool works = false;         // By `work`.
  };
  struct Piece {
    std::size_t offset;  // In the output.
    const std::byte* from;
    std::size_t bytes;
    std::byte* keep;     // Where the hook must copy it to, or null.
    RecvSend recv_send;  // To be made too, over `from`. A hook that `works` gets none.
  };

  explicit FusedOp(const Setting& setting) : setting(setting) {}
  virtual ~FusedOp() = default;

  // The call has passed `check_fused`.
  virtual Bindings start(const Call& call, int thread_limit) = 0;
  // Whether those bytes of the input have been made. If not, `work` will make them.
  virtual bool has_input(std::size_t /*offset*/, std::size_t /*bytes*/) { return true; }
  // Gets each byte of the output once, in any order.
  virtual void deliver(const Piece& /*piece*/) {}
  // Whether `work` can go on without the transfer. Once that has ended, false means finished.
  virtual bool has_work() const { return false; }
  // A share of the arithmetic, small enough that the links do not run dry meanwhile.
  virtual void work() {}

 protected:
  const Setting setting;
};

}  // namespace shoal::detail
