#include "control/store_meeting.h"

#include <algorithm>
#include <thread>

#include "base/process.h"
#include "base/wire.h"
#include "control/connect.h"

namespace ddpffi {
namespace {

constexpr const char* kNameKey = "ddpffi/meeting";

}  // namespace

StoreMeeting::StoreMeeting(const Store& store, int64_t rank, int64_t size, Deadline& deadline)
    : store_(store.until_closed()),
      hasty_store_(store.with_timeout(Millis(0))),
      rank_(rank),
      size_(size),
      deadline_(deadline),
      // A question about each rank, and all ranks but the first share the store's time.
      wait_(kForming, rank, size, std::chrono::microseconds(50 * size * (1 + rank))) {
  deadline_.expired();  // Starts its clock.
}

std::string StoreMeeting::round_key(const std::string& leaf) const {
  return concat("ddpffi/", name_, '/', round_, '/', leaf);
}

std::string StoreMeeting::failure_key() const { return concat("ddpffi/", name_, "/failure"); }

void StoreMeeting::publish(const std::string& key, const std::string& value) {
  published_.push_back(key);
  store_.set(key, value);
}

void StoreMeeting::pause() {
  poll_interrupt();
  presence_.look_around();
  wait_.go_on([&] { return look_for_absent(); });
  store_.rest();
  // All ranks together look about 10,000 times a second at most.
  const std::chrono::microseconds share(rank_ == 0 ? 0 : 100 * size_);
  std::this_thread::sleep_for(std::max(pause_, share));
  pause_ = std::min<std::chrono::microseconds>(pause_ * 5 / 4, Millis(25));
}

std::vector<std::string> StoreMeeting::all_gather(const std::string& mine) {
  if (++round_ == 1) presence_.arrive();
  std::vector<std::string> texts = rank_ == 0 ? collect(mine) : answer(mine);
  wait_.end();
  store_.rest();
  return texts;
}

void StoreMeeting::throw_if_given_up() const {
  if (name_.empty() || over_before_answer_) return;
  if (const auto cause = store_.try_get(failure_key())) throw Reader(*cause).error();
}

std::vector<std::string> StoreMeeting::collect(const std::string& mine) {
  if (round_ == 1) {
    name_ = random_token();
    publish(kNameKey, name_);
  }
  std::vector<std::string> texts{mine};
  std::vector<int64_t> sizes{size_};
  for (int64_t batch = size_; std::ssize(texts) < size_;) {
    Keys keys;
    for (int64_t rank = std::ssize(texts); rank < size_ && std::ssize(keys) < batch; ++rank) {
      keys.push_back(round_key(concat(rank)));
    }
    const std::optional<Values> answers = store_.try_multi_get(keys);
    for (const std::string& answer : answers.value_or(Values())) {
      Reader reader(answer);
      sizes.push_back(reader.number());
      texts.push_back(reader.text());
    }
    require_one_size(sizes);
    batch = answers ? 2 * batch : std::max<int64_t>(1, batch / 4);
    if (answers || keys.size() > 1) continue;
    throw_if_given_up();
    require_not_displaced(kNameKey, name_);
    if (deadline_.expired()) throw timeout_error(kForming, deadline_.timeout(), absent_ranks());
    pause();
  }
  Writer list;
  for (const std::string& text : texts) list.text(text);
  publish(round_key("all"), list.bytes());
  return texts;
}

// Only the ranks that every size includes are sure to come, so the others are not waited for.
void StoreMeeting::require_one_size(const std::vector<int64_t>& sizes) const {
  const auto [least, most] = std::ranges::minmax(sizes);
  if (least == most || std::ssize(sizes) < least) return;
  std::vector<std::string> texts;
  texts.reserve(sizes.size());
  for (const int64_t size : sizes) texts.push_back(concat(size, " ranks"));
  throw disagreement_error("the ranks disagree about the group", "asked for", texts);
}

// What an earlier process left was there before we wrote, so a later writer is a live twin.
void StoreMeeting::require_not_displaced(const std::string& key, const std::string& mine) const {
  if (store_.try_get(key).value_or(mine) == mine) return;
  throw Error(DDP_ERROR_MISMATCH, {"two processes came to the group as ", name_rank(rank_)},
              {rank_});
}

std::vector<std::string> StoreMeeting::answer(const std::string& mine) {
  const std::string answer = Writer().number(size_).text(mine).bytes();
  for (bool answered = false;; pause()) {
    // The name first: rank 0 takes it away only after the outcome is there to be read.
    const std::string name = round_ == 1 ? store_.try_get(kNameKey).value_or("") : name_;
    if (answered) {
      std::vector<std::string> texts;
      const std::string list = store_.try_get(round_key("all")).value_or("");
      for (Reader reader(list); !reader.at_end();) texts.push_back(reader.text());
      if (rank_ < std::ssize(texts) && texts[rank_] == mine) return texts;
      throw_if_given_up();
      require_not_displaced(round_key(concat(rank_)), answer);
    }
    if (!answered || name != name_) {
      name_ = name;
      over_before_answer_ =
          round_ == 1 && (store_.check({round_key("all")}) || store_.check({failure_key()}));
      publish(round_key(concat(rank_)), answer);
      answered = true;
    }
    if (deadline_.expired()) {
      Ranks late = absent_ranks();
      if (late.empty() || name_.empty() || over_before_answer_) late.insert(late.begin(), 0);
      // The others cannot be told why, so our answer stays, or they would blame us too.
      if (name_.empty() || over_before_answer_) published_.clear();
      throw timeout_error(kForming, deadline_.timeout(), late);
    }
  }
}

Ranks StoreMeeting::absent_ranks() const {
  Ranks absent;
  for (int64_t rank = 1; rank < size_; ++rank) {
    if (!store_.check({round_key(concat(rank))})) absent.push_back(rank);
  }
  return absent;
}

MeetingWait::Sighting StoreMeeting::look_for_absent() const {
  const bool has_host = !name_.empty() && !over_before_answer_;
  // In a large group, only the rank that speaks is worth a question about every other.
  constexpr int64_t kFewRanks = 64;
  bool speaks = rank_ == 0 || !has_host;
  for (int64_t rank = 1; speaks && rank < rank_; ++rank) {
    speaks = !store_.check({round_key(concat(rank))});
  }
  Ranks absent = speaks || size_ <= kFewRanks ? absent_ranks() : Ranks();
  if (!has_host) absent.insert(absent.begin(), 0);
  if (absent.empty()) return {name_, {}, "the other ranks", false};
  return {name_, absent,
          concat(name_ranks(absent).str(), absent.size() == 1 ? ", which has" : ", which have",
                 " not come"),
          speaks};
}

void StoreMeeting::tidy_up(bool has_met) {
  try {
    presence_.leave(hasty_store_, has_met);
    for (const std::string& key : std::exchange(published_, {})) hasty_store_.delete_key(key);
  } catch (const Error& error) {
    // Otherwise the store has gone, and its keys with it.
    if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  }
}

Error StoreMeeting::give_up(const Error& error) {
  const bool interrupted = error.code() == DDP_ERROR_INTERRUPTED;
  Error first = error;
  try {
    // Trying again would not help, so even ranks that have yet to come should hear.
    if (error.code() == DDP_ERROR_SYSTEM) {
      presence_.post_notice(hasty_store_, cause_for_peers(error, rank_));
    }
    if (!name_.empty() && !over_before_answer_) {
      // This key stays, so that the meeting is known to be over.
      const Error cause =
          error.code() == DDP_ERROR_MISMATCH ? error : cause_for_peers(error, rank_);
      const std::string ours = Writer().error(cause).bytes();
      const Store store = hasty_store_.with_timeout(interrupted ? Millis(0) : kPollInterval);
      const std::string earliest = store.compare_set(failure_key(), "", ours);
      if (earliest != ours && !interrupted) first = Reader(earliest).error();
      if (rank_ == 0) let_others_hear(first);
    }
    // A twin has written under our keys since.
    if (rank_ == 0 && hasty_store_.try_get(kNameKey) != name_) std::erase(published_, kNameKey);
    tidy_up(false);
  } catch (const Error& later) {
    if (later.code() == DDP_ERROR_INTERRUPTED) return later;
    // With the store's host dead, those that left before us could not say that this was why.
    if (later.code() == DDP_ERROR_PEER_LOST && later.ranks() == Ranks{0} &&
        first.code() == DDP_ERROR_PEER_LOST && std::ranges::count(first.ranks(), 0) > 0) {
      return later;
    }
  }
  return first;
}

// Rank 0 may take the store with it. A rank that has heard removes its answer.
void StoreMeeting::let_others_hear(const Error& cause) const {
  const bool interrupted = cause.code() == DDP_ERROR_INTERRUPTED;
  Deadline deadline(interrupted ? 2 * kPollInterval : Millis(2000));
  // Those at fault may never hear.
  Deadline for_the_blamed(2 * kPollInterval);
  const Store store = hasty_store_.with_timeout(interrupted ? Millis(0) : kPollInterval);
  for (int64_t rank = 1; rank < size_ && !deadline.expired();) {
    const bool given_up_on =
        std::ranges::count(cause.ranks(), rank) > 0 && for_the_blamed.expired();
    if (!given_up_on && store.check({round_key(concat(rank))})) {
      std::this_thread::sleep_for(Millis(2));
    } else {
      ++rank;
    }
  }
}

}  // namespace ddpffi
