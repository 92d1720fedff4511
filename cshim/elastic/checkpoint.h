// A job's checkpoints: files called step-N.safetensors in one folder. docs/elastic.md has the
// format.
#pragma once

#include "elastic/safetensors.h"

namespace ddpffi {

// One rank's values of the entries that differ by rank, in a form that can be sent.
struct OwnEntries {
  struct Entry {
    auto fields() { return std::tie(form, bytes); }

    EntryForm form;
    std::string bytes;
  };
  auto fields() { return std::tie(entries); }

  static OwnEntries of(const JobState& state, const std::set<std::string>& names);
  // The tensors that this adds to `state` borrow this object's memory.
  void put_into(JobState& state);

  std::vector<Entry> entries;
};

class CheckpointFolder {
 public:
  // Makes the folder, for this user alone, if it is missing, and checks that it can be written to.
  explicit CheckpointFolder(const std::string& path);

  // Returns -1 if there is no checkpoint.
  int64_t newest_step() const;
  std::string path_of(int64_t step) const;
  // Returns once the file is on disk, and has then removed the older ones. A failure, or a kill,
  // leaves those as they were. `by_rank` may be empty.
  void save(int64_t step, JobState state, std::vector<OwnEntries> by_rank) const;

 private:
  std::string path_;
};

class Checkpoint final : public StateSource {
 public:
  // Refuses a file that is damaged, or has a later version.
  explicit Checkpoint(const std::string& path);

  const Manifest& manifest() const { return manifest_; }
  void read(size_t index, const Tensor& target) override {
    file_.read(manifest_.entries[index].name, target);
  }
  // The names of the entries that differed by rank.
  std::set<std::string> differing_names() const;
  // For the first `size` ranks.
  std::vector<OwnEntries> read_by_rank(int64_t size) const;

 private:
  SafetensorsFile file_;
  Manifest manifest_;
  // By the name in the file: the rank, and the form with the entry's own name.
  std::map<std::string, std::pair<int64_t, EntryForm>> by_rank_;
};

}  // namespace ddpffi
