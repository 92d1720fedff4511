// c10d's TCPStore protocol, and the fields that its FileStore's records are made of too.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ddpffi::wire {

// A request is one of these and then its fields. Numbers are in the machine's byte order.
enum class Query : uint8_t {
  kValidate,
  kSet,
  kCompareSet,
  kGet,
  kAdd,
  kCheck,
  kWait,
  kNumKeys,
  kDelete,
  kAppend,
  kMultiGet,
  kMultiSet,
  kCancelWait,
  kPing,
  kQueuePush,
  kQueuePop,
  kQueueLength,
  kListKeys,
  kBarrier,
  // Only our server knows the rest. This has the fields of kAdd, and is answered with what the key
  // held before, or "0". It adds nothing where kAdd would hang up.
  kFetchAdd = 0x80,
  // This has the fields of kMultiGet, and is answered with a count and the values. The count is 0
  // if any key is missing.
  kGetAllOrNone,
};

inline constexpr uint32_t kMagic = 0x3C85F7CE;
// The one-byte answers to kCheck, and to kWait, kBarrier and kCancelWait.
inline constexpr uint8_t kReady = 0;
inline constexpr uint8_t kNotReady = 1;
inline constexpr uint8_t kStopWaiting = 0;
inline constexpr uint8_t kWaitCancelled = 1;

// A client's first ping tells our server what kind of client it is. A stock client sends its pid,
// which is smaller than any of these.
inline constexpr std::string_view kNonceWithKey = "ddpk";
inline constexpr std::string_view kNonceWithoutKey = "ddpn";
inline constexpr std::string_view kNonceAsStock = "ddps";
inline constexpr std::string_view kNonceOfOlderRelease = "ddp!";

// What a server sends in place of that ping's echo, before it hangs up. The last is torch's number
// 0x7F4C5352, and asks the client to come again with TLS.
inline constexpr std::string_view kNoRoom = "full";
inline constexpr std::string_view kWrongUser = "user";
inline constexpr std::string_view kTlsRequired = "RSL\x7f";
// The fatal TLS alert "protocol_version", from a server that cannot answer a handshake.
inline constexpr std::string_view kTlsUnavailable{"\x15\x03\x03\x00\x02\x02\x46", 7};

// Starts each of the user's keys, which keeps them apart from the store's own.
inline constexpr char kUserMark = '/';

// Notes are facts about the server, which kCompareSet reads. Our server keeps them apart from the
// other keys, and on a stock server they are missing. These keys lack the kUserMark.
inline constexpr std::string_view kNotePrefix = "ddpffi-store/";
// Milliseconds on the server's wall clock.
inline constexpr std::string_view kClockNote = "ddpffi-store/clock";
// "a client from 10.0.0.2: it has another key", for the last that it has refused.
inline constexpr std::string_view kRefusalNote = "ddpffi-store/refusal";
// How many clients it has refused for lack of descriptors.
inline constexpr std::string_view kNoRoomNote = "ddpffi-store/no-room";
// The job that the server is part of. A client sets this one, so a stock server can have it too.
inline constexpr std::string_view kJobNote = "ddpffi-store/job";

// A launcher believes these keys, so they are used only on a server that has shown who it is.
inline bool is_launchers_key(std::string_view key) { return key.starts_with("/ddpffi-run/"); }

// The keys of our launchers and groups, under any prefix, which a stock client may not use.
inline bool is_protected_key(std::string_view key) {
  const size_t start = key.find("/ddpffi/");
  if (is_launchers_key(key) || start == 0) return true;
  if (start == std::string_view::npos) return false;
  // Under torch.distributed our ranks are stock clients themselves. Their groups' prefixes end in
  // two slashes, and the switch from Gloo notes in "has-DEVICE" which devices they have.
  return key[start - 1] != '/' && !key.substr(start).starts_with("/ddpffi/has-");
}

template <class Number>
void put(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

template <class Length = uint64_t>
void put_sized(std::string& bytes, std::string_view field) {
  put(bytes, static_cast<Length>(field.size()));
  bytes += field;
}

// Takes fields off bytes that may stop short. From there on all fields are zero or empty.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  bool complete() const { return complete_; }
  size_t used() const { return used_; }

  std::string_view take(size_t size) {
    complete_ = complete_ && size <= bytes_.size() - used_;
    if (!complete_) return {};
    used_ += size;
    return bytes_.substr(used_ - size, size);
  }

  template <class Number>
  Number number() {
    Number value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  template <class Length = uint64_t>
  std::string_view sized() {
    return take(number<Length>());
  }

 private:
  std::string_view bytes_;
  size_t used_ = 0;
  bool complete_ = true;
};

}  // namespace ddpffi::wire
