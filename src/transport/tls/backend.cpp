#include "transport/tls/backend.hpp"

#include "transport/tls/library.hpp"
#include "transport/tls/stream.hpp"

namespace shoal::detail {
namespace {

class TlsBackend final : public NetBackend {
 public:
  TlsBackend(std::unique_ptr<NetBackend> inner, const TlsSetup& setup)
      : inner_(std::move(inner)), context_(setup) {}

  std::uint16_t listen(const Endpoint& address, double bytes_per_second) override {
    return inner_->listen(address, bytes_per_second);
  }
  void set_rate(int network, double bytes_per_second) override {
    inner_->set_rate(network, bytes_per_second);
  }
  std::unique_ptr<ByteStream> dial(int network, const Endpoint& peer) override {
    return wrap(inner_->dial(network, peer), tls::Side::dialer);
  }
  std::size_t poll(std::span<StreamTag> ready) override { return inner_->poll(ready); }
  std::unique_ptr<ByteStream> accept(int network) override {
    std::unique_ptr<ByteStream> stream = inner_->accept(network);
    return stream ? wrap(std::move(stream), tls::Side::acceptor) : nullptr;
  }
  int descriptor() const override { return inner_->descriptor(); }

 private:
  std::unique_ptr<ByteStream> wrap(std::unique_ptr<ByteStream> stream, tls::Side side) {
    return std::make_unique<tls::Stream>(std::move(stream), side, context_, pool_);
  }

  std::unique_ptr<NetBackend> inner_;
  tls::SessionContext context_;
  RecvBufferPool pool_;
};

}  // namespace

void load_tls() { tls::OpenSsl::get(); }

std::unique_ptr<NetBackend> make_tls_backend(std::unique_ptr<NetBackend> inner,
                                             const TlsSetup& setup) {
  return std::make_unique<TlsBackend>(std::move(inner), setup);
}

}  // namespace shoal::detail
