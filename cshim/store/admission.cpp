#include "store/admission.h"

#include "base/error.h"
#include "base/warning.h"
#include "store/wire.h"

namespace ddpffi::tcp {
namespace {

constexpr const char* kOtherUser = "another user of this host";

Verdict refuse_with(Channel& channel, std::string_view answer) {
  channel.outbox() += answer;
  channel.flush();
  return Verdict::kRefused;
}

}  // namespace

Admission::Admission(std::shared_ptr<Key> key, const SocketAddress& listening,
                     bool admits_stock_clients)
    : key_(std::move(key)), listening_(listening), admits_stock_clients_(admits_stock_clients) {}

std::optional<PendingConnection> Admission::receive(Fd socket) {
  const std::optional<SocketAddress> peer = SocketAddress::peer_of(socket);
  if (!peer) return std::nullopt;
  const PeerUser user = owners_.peer_of(socket);
  PendingConnection client{Channel(std::move(socket)), user == PeerUser::kSame ? "" : peer->host()};
  const bool is_open_to_all = key_->is_off() && !listening_.is_loopback();
  if (user != PeerUser::kOther || is_open_to_all) return client;
  if (key_->is_chosen()) {
    // No host has this name, so another user of this host is never let in as a stock client.
    client.host = kOtherUser;
    return client;
  }
  refuse_with(client.channel, wire::kWrongUser);
  return std::nullopt;
}

Verdict Admission::judge(PendingConnection& client) {
  Channel& channel = client.channel;
  if (!channel.has_tls() && channel.unread().starts_with(Tls::kFirstByte)) {
    if (key_->is_off()) {
      report(client, "it uses TLS. " + key_->advice());
      return refuse_with(channel, wire::kTlsUnavailable);
    }
    if (const auto error = catch_error([&] { channel.use(key_->start_tls(Tls::Role::kServer)); })) {
      report(client, error->what());
      return refuse_with(channel, wire::kTlsUnavailable);
    }
    channel.flush();
  }
  if (channel.has_tls()) return judge_handshake(client);
  if (channel.unread().empty()) return Verdict::kUndecided;
  const bool needs_no_key = key_->is_off() || (client.host.empty() && !key_->is_torchs());
  return needs_no_key ? Verdict::kAllKeys : judge_greeting(client);
}

Verdict Admission::judge_handshake(PendingConnection& client) {
  if (client.channel.ending() == Tls::kRejected) {
    report(client, "it has another key. " + key_->advice());
    return Verdict::kRefused;
  }
  if (client.channel.is_shaking_hands()) return Verdict::kUndecided;
  if (client.host != kOtherUser) hosts_with_key_.insert(client.host);
  return Verdict::kAllKeys;
}

Verdict Admission::judge_greeting(PendingConnection& client) {
  // A stock client may come a moment before what lets it in.
  constexpr Millis kTimeBeforeReport{2000};
  wire::Reader reader(client.channel.unread());
  const bool is_client = reader.number<wire::Query>() == wire::Query::kValidate &&
                         reader.number<uint32_t>() == wire::kMagic &&
                         reader.number<wire::Query>() == wire::Query::kPing;
  const std::string_view nonce = is_client ? reader.take(wire::kNonceWithKey.size()) : "";
  if (!reader.complete()) return Verdict::kUndecided;
  if (!is_client) return Verdict::kRefused;

  if (nonce == wire::kNonceWithKey) return refuse_with(client.channel, wire::kTlsRequired);
  const bool may_be_stock = !key_->is_torchs() && client.host != kOtherUser;
  if (may_be_stock && admits_stock_clients_) return Verdict::kStockKeys;
  if (nonce == wire::kNonceOfOlderRelease) {
    report(client, "it runs an older release of ddpffi, which has no key");
  } else if (nonce == wire::kNonceWithoutKey) {
    report(client, "it has DDPFFI_KEY=none. " + key_->advice());
  } else if (!may_be_stock) {
    report(client, "it does not use TLS. " + key_->advice());
  } else if (hosts_with_key_.contains(client.host)) {
    return Verdict::kStockKeys;
  } else {
    if (running_time() - client.since > kTimeBeforeReport) {
      report(client,
             "it is a stock client, and no process of its host has shown the key. Start it with "
             "ddpffi run, or on a network that you trust set DDPFFI_KEY=none here");
    }
    return Verdict::kUndecided;
  }
  return refuse_with(client.channel, wire::kTlsRequired);
}

// A refusal cannot end the job, since anyone can cause one. For the same reason few are reported.
void Admission::report(const PendingConnection& client, const std::string& reason) {
  constexpr size_t kMaxReports = 32;
  refusal_ =
      concat("a client from ", client.host.empty() ? "this host" : client.host, ": ", reason);
  const std::string text = concat("the store on port ", listening_.port(), " refused ", *refusal_);
  if (reported_.size() < kMaxReports && reported_.insert(text).second) {
    warn(DDP_WARNING_REFUSED_CLIENT, text);
  }
}

}  // namespace ddpffi::tcp
