#include "elastic/checkpoint.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "base/process.h"
#include "base/scope_exit.h"
#include "net/user.h"
#include "store/backend.h"

namespace ddpffi {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCheckpointFormat = "ddpffi-job";
constexpr const char* kCheckpointVersion = "1";
constexpr std::string_view kStepPrefix = "step-";
constexpr std::string_view kExtension = ".safetensors";
constexpr std::string_view kRankPrefix = "#rank ";

// The number between `prefix` and the first `end` of a name.
std::optional<int64_t> number_in(std::string_view name, std::string_view prefix, char end) {
  if (!name.starts_with(prefix)) return std::nullopt;
  name.remove_prefix(prefix.size());
  return parse_integer(name.substr(0, name.find(end)));
}

std::string checkpoint_name(int64_t step) {
  return std::string(kStepPrefix) + std::to_string(step) + std::string(kExtension);
}

// The checkpoints and the unfinished ones, with their steps.
std::map<std::string, int64_t> list_checkpoints(const std::string& folder) {
  std::map<std::string, int64_t> steps;
  std::error_code error;
  for (const fs::directory_entry& file : fs::directory_iterator(folder, error)) {
    const std::string name = file.path().filename();
    const auto step = number_in(name, kStepPrefix, '.');
    if (!step) continue;
    const std::string whole = checkpoint_name(*step);
    if (name == whole || (name.starts_with(whole + '.') && name.ends_with(".partial"))) {
      steps[file.path()] = *step;
    }
  }
  if (error) throw system_error(error.value(), {"cannot list ", folder, ": ", error.message()});
  return steps;
}

void sync_to_disk(const Fd& file, const std::string& path) {
  if (fsync(file.get()) != 0) fail_errno("write " + path + " to disk");
}

void sync_folder(const std::string& path) {
  sync_to_disk(Fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), "open " + path), path);
}

Tensor view_of(OwnEntries::Entry& entry) {
  return plain_tensor(entry.bytes.data(), entry.form.dtype, entry.form.shape);
}

}  // namespace

OwnEntries OwnEntries::of(const JobState& state, const std::set<std::string>& names) {
  OwnEntries own;
  for (const JobState::Entry& entry : state.entries()) {
    if (!names.contains(entry.name)) continue;
    own.entries.push_back({entry.form(), std::string(entry.tensor.size_in_bytes(), '\0')});
    copy_values(view_of(own.entries.back()), entry.tensor);
  }
  return own;
}

void OwnEntries::put_into(JobState& state) {
  for (Entry& entry : entries) state.set({entry.form.name, view_of(entry)});
}

CheckpointFolder::CheckpointFolder(const std::string& path) {
  require(!path.empty(), "the checkpoints' folder has an empty name");
  // The program may change its working folder later.
  path_ = fs::absolute(path);
  const std::string action = "keep checkpoints in " + path_;
  if (make_private_folders(path_, action)) sync_folder(path_ + "/..");
  // With the dot, a file that is no folder fails too.
  if (access((path_ + "/.").c_str(), W_OK | X_OK) != 0) fail_errno(action);
}

int64_t CheckpointFolder::newest_step() const {
  int64_t newest = -1;
  for (const auto& [path, step] : list_checkpoints(path_)) {
    if (path.ends_with(kExtension)) newest = std::max(newest, step);
  }
  return newest;
}

std::string CheckpointFolder::path_of(int64_t step) const {
  return fs::path(path_) / checkpoint_name(step);
}

void CheckpointFolder::save(int64_t step, JobState state, std::vector<OwnEntries> by_rank) const {
  for (int64_t rank = 0; OwnEntries& own : by_rank) {
    const std::string prefix = std::string(kRankPrefix) + std::to_string(rank++) + ' ';
    for (OwnEntries::Entry& entry : own.entries)
      state.add({prefix + entry.form.name, view_of(entry)});
  }
  const std::string path = path_of(step);
  // A rank that the job has left behind may still be writing the same step.
  const std::string partial = path + '.' + random_token() + ".partial";
  const Fd file(open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600),
                "write " + path);
  const ScopeExit clean_up([&] { unlink(partial.c_str()); });
  write_safetensors(file, path, state,
                    {{"format", kCheckpointFormat},
                     {"version", kCheckpointVersion},
                     {"step", std::to_string(step)},
                     {"description", state.description}});
  sync_to_disk(file, path);
  if (rename(partial.c_str(), path.c_str()) != 0) fail_errno("write " + path);
  sync_folder(path_);
  for (const auto& [other, other_step] : list_checkpoints(path_)) {
    if (other_step < step) unlink(other.c_str());
  }
}

Checkpoint::Checkpoint(const std::string& path) : file_(path) {
  Metadata metadata = file_.metadata();
  require(metadata["format"] == kCheckpointFormat, path, " is not a checkpoint of an elastic job");
  if (metadata["version"] != kCheckpointVersion) {
    fail(DDP_ERROR_UNSUPPORTED, path, " has version ", quote(metadata["version"]),
         " of the checkpoint format, which needs a later release of ddpffi");
  }
  manifest_.description = metadata["description"];
  for (EntryForm form : file_.entries()) {
    if (const auto rank = number_in(form.name, kRankPrefix, ' ')) {
      const std::string stored_name = form.name;
      form.name.erase(0, stored_name.find(' ', kRankPrefix.size()) + 1);
      by_rank_[stored_name] = {*rank, std::move(form)};
    } else {
      manifest_.entries.push_back(std::move(form));
    }
  }
}

std::set<std::string> Checkpoint::differing_names() const {
  std::set<std::string> names;
  for (const auto& [stored_name, entry] : by_rank_) names.insert(entry.second.name);
  return names;
}

std::vector<OwnEntries> Checkpoint::read_by_rank(int64_t size) const {
  std::vector<OwnEntries> all(size);
  for (const auto& [stored_name, entry] : by_rank_) {
    const auto& [rank, form] = entry;
    if (rank < 0 || rank >= size) continue;
    all[rank].entries.push_back({form, std::string(form.tensor().size_in_bytes(), '\0')});
    file_.read(stored_name, view_of(all[rank].entries.back()));
  }
  return all;
}

}  // namespace ddpffi
