#include "mesh/store_meeting.h"

#include <algorithm>
#include <thread>

#include "base/process.h"
#include "base/wire.h"
#include "mesh/watch.h"

namespace ddpffi {
namespace {

constexpr const char* kNameKey = "ddpffi/meeting";
constexpr const char* kWhat = "forming the process group";

enum Outcome : int64_t { kMet, kFailed };

}  // namespace

StoreMeeting::StoreMeeting(std::shared_ptr<Store> store, int64_t rank, int64_t size,
                           Deadline& deadline)
    : store_(std::move(store)), rank_(rank), size_(size), deadline_(deadline) {}

StoreMeeting::~StoreMeeting() {
  try {
    // A stopped server must not hold up the error, or the Ctrl-C, that ended the meeting.
    const Store store = std::uncaught_exceptions() > 0 ? store_->with_timeout(Millis(0)) : *store_;
    for (const std::string& key : published_) store.delete_key(key);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the store has gone, and its keys with it
  }
}

std::string StoreMeeting::round_key(const std::string& leaf) const {
  return concat("ddpffi/", name_, '/', round_, '/', leaf);
}

void StoreMeeting::publish(const std::string& key, const std::string& value) {
  published_.push_back(key);
  store_->set(key, value);
}

void StoreMeeting::pause() {
  poll_interrupt();
  std::this_thread::sleep_for(pause_);
  pause_ = std::min<std::chrono::microseconds>(pause_ * 5 / 4, Millis(25));
}

std::vector<std::string> StoreMeeting::all_gather(const std::string& mine) {
  ++round_;
  return rank_ == 0 ? collect(mine) : answer(mine);
}

std::vector<std::string> StoreMeeting::collect(const std::string& mine) {
  if (round_ == 1) {
    name_ = random_token();
    publish(kNameKey, name_);
  }
  std::vector<std::string> texts{mine};
  while (std::ssize(texts) < size_) {
    if (const auto text = store_->try_get(round_key(concat(texts.size())))) {
      texts.push_back(*text);
    } else if (deadline_.expired()) {
      const Error error = timeout_error(kWhat, deadline_.timeout(), absent_ranks());
      // This key stays, and the pause keeps the store up, so that the others learn the cause.
      store_->set(round_key("all"), Writer().number(kFailed).error(error).bytes());
      std::this_thread::sleep_for(kPollInterval);
      throw Error(error);
    } else {
      pause();
    }
  }
  Writer list;
  list.number(kMet);
  for (const std::string& text : texts) list.text(text);
  publish(round_key("all"), list.bytes());
  return texts;
}

std::vector<std::string> StoreMeeting::answer(const std::string& mine) {
  bool answered = false;
  // Whether the outcome under this name was published before we answered, and so is not for us.
  bool over_before_answer = false;
  for (;; pause()) {
    if (const auto outcome = answered ? store_->try_get(round_key("all")) : std::nullopt) {
      Reader reader(*outcome);
      if (reader.number() == kFailed) {
        if (!over_before_answer) throw reader.error();
      } else {
        std::vector<std::string> texts;
        while (!reader.at_end()) texts.push_back(reader.text());
        if (rank_ < std::ssize(texts) && texts[rank_] == mine) return texts;
      }
    }
    // While rank 0 is missing the name is empty, and answers under it show who else has come.
    const std::string name = round_ == 1 ? store_->try_get(kNameKey).value_or("") : name_;
    if (!answered || name != name_) {
      name_ = name;
      over_before_answer = store_->try_get(round_key("all")).has_value();
      publish(round_key(concat(rank_)), mine);
      answered = true;
    }
    if (deadline_.expired()) {
      Ranks late = absent_ranks();
      if (late.empty() || name_.empty() || over_before_answer) late.push_back(0);
      std::ranges::sort(late);
      // Our answer stays, or the ranks that time out after us would blame us too.
      published_.clear();
      throw timeout_error(kWhat, deadline_.timeout(), late);
    }
  }
}

Ranks StoreMeeting::absent_ranks() {
  Ranks absent;
  for (int64_t rank = 1; rank < size_; ++rank) {
    if (!store_->try_get(round_key(concat(rank)))) absent.push_back(rank);
  }
  return absent;
}

}  // namespace ddpffi
