// The plug-in for the system's Gloo, which links several hosts without torch.
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/address.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include "base/text.h"
#include "loader/gloo_engine.h"

namespace ddpffi {
namespace {

// Gloo only sets keys and waits for them.
class SystemGlooStore final : public gloo::rendezvous::Store {
 public:
  explicit SystemGlooStore(std::shared_ptr<GlooStore> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::vector<char>& value) override {
    store_->set(key, {value.begin(), value.end()});
  }
  std::vector<char> get(const std::string& key) override {
    const std::string value = store_->get(key);
    return {value.begin(), value.end()};
  }
  using Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) store_->get(key);
  }

 private:
  const std::shared_ptr<GlooStore> store_;
};

class SystemGlooTransfer final : public GlooTransfer {
 public:
  SystemGlooTransfer(bool is_send, std::unique_ptr<gloo::transport::UnboundBuffer> buffer)
      : is_send_(is_send), buffer_(std::move(buffer)) {}

  bool wait(Millis timeout) override {
    return is_send_ ? buffer_->waitSend(timeout) : buffer_->waitRecv(timeout);
  }
  void wake() override { is_send_ ? buffer_->abortWaitSend() : buffer_->abortWaitRecv(); }

 private:
  const bool is_send_;
  const std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
};

class SystemGlooContext final : public GlooContext {
 public:
  explicit SystemGlooContext(const GlooSetup& setup) : context_(setup.rank, setup.size) {
    auto device = gloo::transport::tcp::CreateDevice(setup.address.c_str());
    SystemGlooStore store(setup.store);
    context_.setTimeout(setup.timeout);
    context_.connectFullMesh(store, device);
  }

  std::unique_ptr<GlooTransfer> post(bool is_send, int64_t peer, int32_t slot,
                                     std::span<std::byte> data) override {
    auto buffer = context_.createUnboundBuffer(data.data(), data.size());
    const auto rank = static_cast<int>(peer);
    is_send ? buffer->send(rank, slot) : buffer->recv(rank, slot);
    return std::make_unique<SystemGlooTransfer>(is_send, std::move(buffer));
  }

 private:
  gloo::rendezvous::Context context_;
};

// Gloo's version number has not changed with its protocol, but the size of its addresses has.
std::string name() {
  return concat("the system's Gloo (with addresses of ",
                gloo::transport::tcp::Address().bytes().size(), " bytes)");
}

std::unique_ptr<GlooContext> connect(const GlooSetup& setup) {
  return std::make_unique<SystemGlooContext>(setup);
}

constexpr GlooEngine kEngine{name, connect};

}  // namespace
}  // namespace ddpffi

extern "C" [[gnu::visibility("default")]] const void* ddpffi_start_plugin() {
  return &ddpffi::kEngine;
}
