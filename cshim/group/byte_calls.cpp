#include "group/byte_calls.h"

#include <array>
#include <numeric>

namespace ddpffi {
namespace {

using Lengths = std::vector<int64_t>;

// A send of values puts only this message under the user's tag. A body that does not fit follows
// under a private tag, so that threads which share the user's tag cannot get each other's bodies.
struct ValuesHeader {
  // DLPack's opaque type.
  static constexpr Dtype kDtype = 0x14003;

  // The size of the body, which is the values' lengths and then their bytes.
  int64_t size = 0;
  int64_t body_tag = 0;
  std::array<char, 1000> body{};

  bool holds_body() const { return size <= std::ssize(body); }
  Tensor tensor() { return plain_tensor(this, kDtype, std::array<int64_t, 1>{sizeof(*this) / 8}); }
};

int64_t next_private_tag() {
  static std::atomic<uint32_t> used{0};
  return INT32_MIN + int64_t{used++ % (1U << 30)};
}

Tensor value_tensor(std::string_view bytes) {
  return plain_tensor(const_cast<char*>(bytes.data()), DDP_UINT8,
                      std::array<int64_t, 1>{std::ssize(bytes)});
}

Tensor lengths_tensor(std::span<int64_t> lengths) {
  return plain_tensor(lengths.data(), DDP_INT64, std::array<int64_t, 1>{std::ssize(lengths)});
}

Lengths lengths_of(ValueViews values) {
  Lengths lengths;
  for (const std::string_view value : values) lengths.push_back(std::ssize(value));
  return lengths;
}

int64_t total_of(const Lengths& lengths) {
  return std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
}

// Appends the values to `space` and returns that. A single value is returned with no copy.
std::string_view joined(ValueViews values, std::string& space) {
  if (values.size() == 1 && space.empty()) return values[0];
  space.reserve(space.size() + total_of(lengths_of(values)));
  for (const std::string_view value : values) space += value;
  return space;
}

std::string_view padded(std::string_view value, int64_t length, std::string& space) {
  if (std::ssize(value) >= length) return value;
  space.assign(value).resize(length);
  return space;
}

// The values lie end to end in `bytes`, from `start`.
Values split_values(const Lengths& lengths, std::string bytes, size_t start = 0) {
  Values values;
  if (lengths.size() == 1) {
    values.push_back(std::move(bytes.erase(0, start)));
    return values;
  }
  for (const int64_t length : lengths) {
    values.push_back(bytes.substr(start, length));
    start += length;
  }
  return values;
}

}  // namespace

Request ValueCall::request(Op op, const char* label, int64_t root) const {
  Request request(op);
  request.label = label;
  request.root = root;
  request.timeout = timeout_;
  return request;
}

// `fill` gives the request its tensors. Their sizes come from the peers, so it may run out of
// memory.
template <class Fill>
void ValueCall::run(Op op, const char* label, int64_t root, const Fill& fill) {
  Request step = request(op, label, root);
  group_.or_refuse([&] { fill(step); });
  group_.run(step);
}

int64_t ValueCall::transfer(Op op, Tensor tensor, int64_t peer, int64_t tag,
                            std::optional<int64_t> value_count, bool is_private) {
  Request step = request(op, op == Op::kSend ? "send_bytes" : "recv_bytes", peer);
  step.tag = tag;
  step.value_count = value_count;
  step.has_private_tag = is_private;
  (op == Op::kSend ? step.inputs : step.outputs).push_back(std::move(tensor));
  return group_.run(step);
}

Values ValueCall::collect(std::string_view mine, std::optional<int64_t> root) {
  const char* label = root ? "gather_bytes" : "all_gather_bytes";
  Lengths lengths;
  run(Op::kAllGatherIntoTensor, label, 0, [&](Request& step) {
    lengths.assign(group_.size(), std::ssize(mine));
    step.outputs.push_back(lengths_tensor(lengths));
    step.inputs.push_back(lengths_tensor({&lengths[group_.rank()], 1}));
  });

  Values values;
  std::string space;
  run(root ? Op::kGather : Op::kAllGather, label, root.value_or(0), [&](Request& step) {
    const int64_t padded_size = has_c10d_peers_ ? std::ranges::max(lengths) : 0;
    step.inputs.push_back(value_tensor(padded(mine, padded_size, space)));
    if (root && *root != group_.rank()) return;
    for (const int64_t length : lengths) values.emplace_back(std::max(length, padded_size), '\0');
    for (const std::string& value : values) step.outputs.push_back(value_tensor(value));
  });
  for (size_t rank = 0; rank < values.size(); ++rank) values[rank].resize(lengths[rank]);
  return values;
}

Values ValueCall::broadcast(ValueViews values, int64_t count, int64_t root) {
  constexpr const char* kLabel = "broadcast_bytes";
  const bool is_root = group_.rank() == root;
  Lengths lengths;
  run(Op::kBroadcast, kLabel, root, [&](Request& step) {
    lengths = is_root ? lengths_of(values) : Lengths(count);
    step.outputs.push_back(lengths_tensor(lengths));
  });
  std::string bytes;
  run(Op::kBroadcast, kLabel, root, [&](Request& step) {
    if (!is_root) bytes.resize(total_of(lengths));
    step.outputs.push_back(value_tensor(is_root ? joined(values, bytes) : bytes));
  });
  return is_root ? Values() : split_values(lengths, std::move(bytes));
}

std::string ValueCall::scatter(ValueViews values, int64_t root) {
  constexpr const char* kLabel = "scatter_bytes";
  Lengths lengths;
  int64_t length = 0;
  const auto scatter_lengths = [&] {
    run(Op::kScatter, kLabel, root, [&](Request& step) {
      lengths = lengths_of(values);
      for (int64_t& each : lengths) step.inputs.push_back(lengths_tensor({&each, 1}));
      step.outputs.push_back(lengths_tensor({&length, 1}));
    });
  };
  // Stock ranks receive the longest length first, then the values, and then their own length.
  int64_t padded_size = 0;
  if (has_c10d_peers_) {
    for (const std::string_view value : values)
      padded_size = std::max(padded_size, std::ssize(value));
    run(Op::kBroadcast, kLabel, root,
        [&](Request& step) { step.outputs.push_back(lengths_tensor({&padded_size, 1})); });
  } else {
    scatter_lengths();
  }
  std::string mine;
  Values spaces;
  run(Op::kScatter, kLabel, root, [&](Request& step) {
    spaces.resize(values.size());
    for (size_t rank = 0; rank < values.size(); ++rank) {
      step.inputs.push_back(value_tensor(padded(values[rank], padded_size, spaces[rank])));
    }
    mine.resize(std::max(length, padded_size));
    step.outputs.push_back(value_tensor(mine));
  });
  if (has_c10d_peers_) scatter_lengths();
  mine.resize(length);
  return mine;
}

void ValueCall::send(ValueViews values, int64_t destination, int64_t tag) {
  Lengths lengths;
  std::string space;
  std::string_view body;
  const auto serialize = [&] {
    lengths = lengths_of(values);
    if (!has_c10d_peers_) {
      space.assign(reinterpret_cast<const char*>(lengths.data()), lengths.size() * sizeof(int64_t));
    }
    body = joined(values, space);
  };
  Request call = request(Op::kSend, nullptr, destination);
  call.tag = tag;
  group_.or_refuse(serialize, &call);
  if (has_c10d_peers_) {
    transfer(Op::kSend, lengths_tensor(lengths), destination, tag);
    transfer(Op::kSend, value_tensor(body), destination, tag);
    return;
  }
  ValuesHeader header{std::ssize(body), next_private_tag()};
  if (header.holds_body()) std::ranges::copy(body, header.body.begin());
  transfer(Op::kSend, header.tensor(), destination, tag, std::ssize(values));
  if (header.holds_body()) return;
  transfer(Op::kSend, value_tensor(body), destination, header.body_tag, std::nullopt, true);
}

Values ValueCall::receive(int64_t count, int64_t& source, int64_t tag) {
  Lengths lengths(count);
  std::string body;
  if (has_c10d_peers_) {
    source = transfer(Op::kRecv, lengths_tensor(lengths), source, tag);
    body.resize(total_of(lengths));
    transfer(Op::kRecv, value_tensor(body), source, tag);
    return split_values(lengths, std::move(body));
  }
  ValuesHeader header;
  source = transfer(Op::kRecv, header.tensor(), source, tag, count);
  if (header.holds_body()) {
    body.assign(header.body.data(), header.size);
  } else {
    const auto no_memory = catch_error([&] { body.resize(header.size); });
    try {
      transfer(Op::kRecv, value_tensor(body), source, header.body_tag, std::nullopt, true);
    } catch (const Error& error) {
      // Without memory the receive was empty, and its mismatch has ended the peer's send.
      if (no_memory && error.code() == DDP_ERROR_MISMATCH) throw Error(*no_memory);
      throw;
    }
  }
  const size_t start = body.copy(reinterpret_cast<char*>(lengths.data()), count * sizeof(int64_t));
  return split_values(lengths, std::move(body), start);
}

}  // namespace ddpffi
