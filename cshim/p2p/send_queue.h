// Sends the p2p engine's packets in order: through the shm FIFO to ranks of this host, and over
// links to the others. The engine's lock guards it.
#pragma once

#include "transport/shm/fifo.h"

namespace ddpffi {

class SendQueue {
 public:
  SendQueue(PeerTable& peer_table, Fifo* fifo) : peer_table_(peer_table), fifo_(fifo) {}

  bool is_local(int64_t peer) const { return fifo_ != nullptr && fifo_->reaches(peer); }

  // Sends `header` and a body, which `write_body` writes at the address that it is given. Returns 0
  // if the packet has left this process, and otherwise a number for has_sent.
  template <class Header, class Write>
  uint64_t send(int64_t peer, const Header& header, size_t body_size, const Write& write_body) {
    const size_t size = sizeof header + body_size;
    const auto write = [&](std::byte* packet) {
      write_body(std::copy_n(reinterpret_cast<const std::byte*>(&header), sizeof header, packet));
    };
    const bool goes_first = is_local(peer) && (held_.empty() || !held_.contains(peer));
    if (std::byte* slot = goes_first ? fifo_->reserve(peer, size) : nullptr) {
      write(slot);
      fifo_->post(peer, Header::kTopic, size);
      return 0;
    }
    std::string packet(size, '\0');
    write(reinterpret_cast<std::byte*>(packet.data()));
    if (!is_local(peer)) return peer_table_.send(peer, Header::kTopic, packet);
    held_[peer].push_back({++last_number_, Header::kTopic, std::move(packet)});
    return last_number_;
  }
  template <class Header>
  uint64_t send(int64_t peer, const Header& header, std::string_view body = {}) {
    return send(peer, header, body.size(),
                [&](std::byte* to) { std::ranges::copy(body, reinterpret_cast<char*>(to)); });
  }

  // Whether this process could exit without losing that packet.
  bool has_sent(int64_t peer, uint64_t number) const {
    if (!is_local(peer)) return peer_table_.has_sent(peer, number);
    return !held_.contains(peer) || held_.at(peer)[0].number > number;
  }

  bool holds_packets() const { return !held_.empty(); }
  // Posts the held packets for which the FIFO now has space. Returns whether there were any.
  bool flush() {
    bool posted_any = false;
    for (auto& [peer, packets] : held_) {
      for (; !packets.empty(); packets.pop_front(), posted_any = true) {
        const std::string& body = packets[0].body;
        std::byte* slot = fifo_->reserve(peer, body.size());
        if (slot == nullptr) break;
        body.copy(reinterpret_cast<char*>(slot), body.size());
        fifo_->post(peer, packets[0].topic, body.size());
      }
    }
    std::erase_if(held_, [](const auto& entry) { return entry.second.empty(); });
    return posted_any;
  }

 private:
  // A packet that found the FIFO full.
  struct Held {
    uint64_t number;
    Topic topic;
    std::string body;
  };

  PeerTable& peer_table_;
  Fifo* const fifo_;
  std::map<int64_t, std::deque<Held>> held_;
  uint64_t last_number_ = 0;
};

}  // namespace ddpffi
