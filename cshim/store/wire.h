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
};

inline constexpr uint32_t kMagic = 0x3C85F7CE;
// The one-byte answers to kCheck, and to kWait, kBarrier and kCancelWait.
inline constexpr uint8_t kReady = 0;
inline constexpr uint8_t kNotReady = 1;
inline constexpr uint8_t kStopWaiting = 0;
inline constexpr uint8_t kWaitCancelled = 1;

// What our server sends, in place of the first ping's echo, to a client that it has no descriptor
// for.
inline constexpr std::string_view kNoRoom = "full";

// Starts each of the user's keys, which keeps them apart from the store's own.
inline constexpr char kUserMark = '/';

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
