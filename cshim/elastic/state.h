// An elastic job's state as a list of named tensors, and how a rank takes on other values for it.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "base/error.h"
#include "tensor/owned.h"

namespace ddpffi {

// All that describes an entry but its values.
struct EntryForm {
  auto fields() { return std::tie(name, dtype, shape); }

  // A tensor with this dtype and shape, and no memory.
  Tensor tensor() const { return plain_tensor(nullptr, dtype, shape); }
  bool fits(const Tensor& other) const {
    return dtype == other.dtype && std::ranges::equal(shape, other.shape);
  }

  std::string name;
  Dtype dtype = DDP_UINT8;
  std::vector<int64_t> shape;
};

struct Manifest {
  auto fields() { return std::tie(description, entries); }

  // See JobState_describe.
  std::string description;
  std::vector<EntryForm> entries;
};

class JobState {
 public:
  struct Entry {
    std::string name;
    Tensor tensor;
    // DdpStateFlag bits.
    int32_t flags = 0;

    EntryForm form() const {
      return {name, tensor.dtype, {tensor.shape.begin(), tensor.shape.end()}};
    }
    // Of its form and its values.
    uint64_t hash() const;
  };

  // Refuses a name that is taken, and a tensor that is not an array of values.
  void add(Entry entry);
  // Adds the entry, or replaces the one with its name.
  void set(Entry entry);
  const Entry* find(const std::string& name) const;
  const std::vector<Entry>& entries() const { return entries_; }
  Manifest manifest() const;
  size_t size_in_bytes() const;
  // Becomes a copy of `other` in CPU memory, and reuses its own memory for that.
  void copy_from(const JobState& other);

  std::string description;

 private:
  std::vector<Entry> entries_;
  std::map<std::string, size_t> indices_;
};

// The runtime's side: see DdpJobOptions.
struct StateCallbacks {
  std::function<JobState()> save;
  std::function<void(const JobState&)> load;
};

// What is known of the entries that differ by rank.
struct Differences {
  auto fields() { return std::tie(names, start_hashes); }

  // Whether a rank that is given a state keeps its own value of an entry. `is_new` says that it has
  // not had the job's state before. Adds the name if the entry turns out to differ.
  bool keeps(const JobState::Entry& own, bool is_new);

  std::set<std::string> names;
  // The DDP_STATE_MAY_START_DIFFERENT entries of the rank whose state the job started from.
  std::map<std::string, uint64_t> start_hashes;
};

// Where other values for the state come from.
class StateSource {
 public:
  virtual ~StateSource() = default;

  // Called for each entry of the manifest in turn. `target` has its form.
  virtual void read(size_t index, const Tensor& target) = 0;
  // Returns once all that was read has arrived.
  virtual void finish() {}
};

// Throws DDP_ERROR_MISMATCH, with the first line that differs, unless the two texts are equal.
void require_same_lines(const std::string& own, const std::string& theirs, const Text& owner,
                        const Text& other);

// Gives the runtime the source's values, written over `own` wherever they fit. Entries for which
// `keeps` holds stay as they are.
void load_state(const StateCallbacks& runtime, const JobState& own, const Manifest& manifest,
                StateSource& source, const std::function<bool(const JobState::Entry&)>& keeps);
// The same from a state in memory, keeping nothing.
void load_state(const StateCallbacks& runtime, const JobState& own, const JobState& values);

}  // namespace ddpffi
