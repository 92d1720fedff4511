// Both ends of the store's protocol. The input's first byte says which end reads the rest.
#include "base/warning.h"
#include "fuzz.h"
#include "store/admission.h"
#include "store/connection.h"
#include "store/service.h"

using namespace ddpffi;
using namespace ddpffi::tcp;

namespace {

constexpr std::string_view kSecret = "what a stock client must never see or change";

struct Caller {
  Caller(bool has_all_keys, std::pair<Fd, Fd> ends)
      : client{Channel(std::move(ends.first)), has_all_keys, true},
        far_end(std::move(ends.second)) {}

  // Returns the answers.
  std::string ask(Service& service, std::string_view bytes) {
    if (is_gone) return "";
    send_all(far_end, bytes);
    client.channel.receive();
    is_gone = !is_accepted([&] {
      while (service.answer_next(client)) {
      }
    });
    if (is_gone) service.cancel_wait(client);
    service.take_woken();
    return std::exchange(client.channel.outbox(), {});
  }

  Client client;
  Fd far_end;
  bool is_gone = false;
};

std::string request(wire::Query query, std::initializer_list<std::string_view> fields) {
  std::string bytes;
  wire::put(bytes, query);
  for (const std::string_view field : fields) wire::put_sized(bytes, field);
  return bytes;
}

// Two stock clients take turns, each with a piece of the input whose size the byte before it gives.
void fuzz_service(std::string_view input) {
  const bool knows_secret = input.find(kSecret.substr(0, 8)) != std::string_view::npos;
  Service service;
  Caller launcher(true, socket_pair());
  launcher.ask(service, request(wire::Query::kSet, {"/ddpffi/a", kSecret}));
  std::array callers{Caller(false, socket_pair()), Caller(false, socket_pair())};
  while (!input.empty()) {
    const uint8_t header = take_byte(input);
    const std::string_view piece = input.substr(0, header / 2);
    input.remove_prefix(piece.size());
    const std::string answers = callers[header % 2].ask(service, piece);
    if (!knows_secret && answers.find(kSecret) != std::string::npos) abort();
  }
  const std::string kept = launcher.ask(service, request(wire::Query::kGet, {"/ddpffi/a"}));
  if (wire::Reader(kept).sized() != kSecret) abort();
}

// No bytes can let in a stranger from another host.
void fuzz_admission(std::string_view input) {
  const Key::Settings settings{"DDPFFI_KEY", std::string(32, 'k'), "", ""};
  Admission admission(std::make_shared<Key>(settings), SocketAddress::abstract(""), false);
  auto [near_end, far_end] = socket_pair();
  PendingConnection stranger{Channel(std::move(near_end)), "192.0.2.1"};
  send_all(far_end, input);
  stranger.channel.receive();
  const Verdict verdict = admission.judge(stranger);
  if (verdict != Verdict::kUndecided && verdict != Verdict::kRefused) abort();
}

// A client reads the input as the answers to one query of each shape.
void fuzz_client(std::string_view input) {
  auto [near_end, far_end] = socket_pair();
  send_all(far_end, input);
  shutdown(far_end.get(), SHUT_WR);
  Connection connection(std::move(near_end), {}, std::make_shared<Key>(Key::Settings()));
  using enum wire::Query;
  QueryBatch batch;
  batch.ask(kListKeys).ask(kCheck).ask(kGet).ask(kAdd).ping();
  StoreCall call(kForever);
  is_accepted([&] { connection.exchange(batch, call); });
}

}  // namespace

void fuzz(std::string_view input) {
  set_warning_handler(
      std::make_shared<WarningHandler>([](void*, int32_t, const char*) {}, nullptr, nullptr));
  constexpr std::array kEnds{fuzz_service, fuzz_admission, fuzz_client};
  const uint8_t choice = take_byte(input);
  kEnds[choice % kEnds.size()](input);
}
