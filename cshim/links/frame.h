// How a message lies on a link: a header, and then its body.
#pragma once

#include <cstring>

#include "base/error.h"
#include "links/message.h"
#include "net/channel.h"

namespace ddpffi {

struct FrameHeader {
  // Whom the message is for: see Mesh::attach.
  uint64_t id;
  uint32_t size;
  uint16_t topic;
  uint16_t has_attachment;
};

struct Frame {
  uint64_t id;
  Message message;
};

// `attachment` is a descriptor, or -1.
inline void put_frame(Channel& link, uint64_t id, Topic topic,
                      std::initializer_list<std::string_view> body, int attachment) {
  size_t size = 0;
  for (const std::string_view part : body) size += part.size();
  require(size <= UINT32_MAX, "a message between ranks cannot hold 4 GiB");
  const FrameHeader header{id, static_cast<uint32_t>(size), static_cast<uint16_t>(topic),
                           attachment >= 0};
  if (attachment >= 0) link.attach(attachment);
  link.outbox().append(reinterpret_cast<const char*>(&header), sizeof header);
  for (const std::string_view part : body) link.outbox().append(part);
}

// Returns nothing until a whole frame has arrived.
inline std::optional<Frame> take_frame(Channel& link) {
  FrameHeader header{};
  if (link.unread().size() < sizeof header) return std::nullopt;
  std::memcpy(&header, link.unread().data(), sizeof header);
  if (link.unread().size() - sizeof header < header.size) return std::nullopt;
  Frame frame{header.id,
              {static_cast<Topic>(header.topic),
               std::string(link.unread().substr(sizeof header, header.size)),
               header.has_attachment != 0 ? link.take_attachment() : Fd()}};
  link.consume(sizeof header + header.size);
  return frame;
}

}  // namespace ddpffi
