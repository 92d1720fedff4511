#include "group/byte_calls.h"

#include "abi/boundary.h"

using namespace ddpffi;
using namespace ddpffi::abi;

namespace {

// The arguments of one call, checked.
struct ValueArguments {
  std::vector<std::string_view> values;
  std::span<DdpBytes*> results;
  Millis timeout{0};

  void read(const DdpSlice* slices, int64_t count) {
    constexpr int64_t kLongest = int64_t{1} << 40;
    for (const DdpSlice& slice : list(slices, count, "the values")) {
      require(slice.size >= 0 && slice.size <= kLongest,
              "a value's size must be from 0 to 2^40, but is ", slice.size);
      require(slice.data != nullptr || slice.size == 0, "a value's data is NULL");
      values.emplace_back(static_cast<const char*>(slice.data), slice.size);
    }
  }
  void write(DdpBytes** handles, int64_t count) { results = list(handles, count, "the results"); }

  void hand_over(Values received) const {
    for (size_t index = 0; index < results.size(); ++index) {
      results[index] =
          new_handle<DdpBytes>(std::make_shared<std::string>(std::move(received[index])));
    }
  }
};

// If the arguments are refused, `place` is refused in the call's place, so that the peers are told.
template <class Read, class Run>
DdpError* call_on_values(DdpGroup* handle, const DdpCallOptions* options, const Request& place,
                         const Read& read, const Run& run) {
  return guard([&] {
    const auto group = lookup(handle);
    ValueArguments given;
    const auto read_arguments = [&] {
      if (place.has_root()) {
        require(place.root >= 0 && place.root < group->size(), "the root must be a rank from 0 to ",
                group->size() - 1, ", but is ", place.root);
      }
      read(given, *group);
      given.timeout = timeout_or(read_options(options).timeout_ms, Millis(0));
    };
    group->or_refuse(read_arguments, &place);
    given.hand_over(run(ValueCall(*group, given.timeout), given));
  });
}

Request place_of(Op op, int64_t root = 0, int64_t tag = 0) {
  Request place(op);
  place.root = root;
  place.tag = tag;
  return place;
}

void require_one_for_each_rank(const Group& group, int64_t count, int64_t root) {
  if (group.rank() == root) {
    require(count == group.size(), "the count must be the group's size, ", group.size(),
            ", but is ", count);
  } else {
    require(count == 0, "the count must be 0 except on the root, but is ", count);
  }
}

}  // namespace

DdpError* PG_allgather_bytes(DdpGroup* group, const DdpSlice* value, int64_t count,
                             const DdpCallOptions* options, DdpBytes** results) {
  return call_on_values(
      group, options, place_of(Op::kAllGather),
      [&](ValueArguments& given, const Group& found) {
        require_one_for_each_rank(found, count, found.rank());
        given.read(value, 1);
        given.write(results, count);
      },
      [](ValueCall call, const ValueArguments& given) { return call.all_gather(given.values[0]); });
}

DdpError* PG_gather_bytes(DdpGroup* group, const DdpSlice* value, int64_t count, int64_t root,
                          const DdpCallOptions* options, DdpBytes** results) {
  return call_on_values(
      group, options, place_of(Op::kGather, root),
      [&](ValueArguments& given, const Group& found) {
        require_one_for_each_rank(found, count, root);
        given.read(value, 1);
        given.write(results, count);
      },
      [&](ValueCall call, const ValueArguments& given) {
        return call.gather(given.values[0], root);
      });
}

DdpError* PG_broadcast_bytes(DdpGroup* group, const DdpSlice* values, int64_t count, int64_t root,
                             const DdpCallOptions* options, DdpBytes** results) {
  return call_on_values(
      group, options, place_of(Op::kBroadcast, root),
      [&](ValueArguments& given, const Group& found) {
        if (found.rank() == root) given.read(values, count);
        if (found.rank() != root || results != nullptr) given.write(results, count);
      },
      [&](ValueCall call, const ValueArguments& given) {
        Values received = call.broadcast(given.values, count, root);
        if (results == nullptr || given.values.empty()) return received;
        return Values(given.values.begin(), given.values.end());
      });
}

DdpError* PG_scatter_bytes(DdpGroup* group, const DdpSlice* values, int64_t count, int64_t root,
                           const DdpCallOptions* options, DdpBytes** result) {
  return call_on_values(
      group, options, place_of(Op::kScatter, root),
      [&](ValueArguments& given, const Group& found) {
        require_one_for_each_rank(found, count, root);
        given.read(values, count);
        given.write(result, 1);
      },
      [&](ValueCall call, const ValueArguments& given) {
        Values received;
        received.push_back(call.scatter(given.values, root));
        return received;
      });
}

DdpError* PG_send_bytes(DdpGroup* group, const DdpSlice* values, int64_t count, int64_t destination,
                        int64_t tag, const DdpCallOptions* options) {
  return call_on_values(
      group, options, place_of(Op::kSend, destination, tag),
      [&](ValueArguments& given, const Group&) { given.read(values, count); },
      [&](ValueCall call, const ValueArguments& given) {
        call.send(given.values, destination, tag);
        return Values();
      });
}

DdpError* PG_recv_bytes(DdpGroup* group, int64_t count, int64_t source, int64_t tag,
                        const DdpCallOptions* options, int64_t* sender, DdpBytes** results) {
  return call_on_values(
      group, options, place_of(Op::kRecv, source, tag),
      [&](ValueArguments& given, const Group&) { given.write(results, count); },
      [&](ValueCall call, const ValueArguments&) {
        Values received = call.receive(count, source, tag);
        if (sender != nullptr) *sender = source;
        return received;
      });
}

DdpError* Bytes_view(const DdpBytes* bytes, DdpSlice* view) {
  return guard([&] {
    const auto contents = lookup(bytes);
    required(view, "view") = {contents->data(), std::ssize(*contents)};
  });
}

DdpError* Bytes_Free(DdpBytes* bytes) {
  return guard([&] { take(bytes); });
}
