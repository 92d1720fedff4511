#include "elastic/state.h"

#include <cstring>

#include "base/hash.h"
#include "tensor/layout.h"

namespace ddpffi {
namespace {

class StateInMemory final : public StateSource {
 public:
  explicit StateInMemory(const JobState& state) : state_(state) {}

  void read(size_t index, const Tensor& target) override {
    const Tensor& values = state_.entries()[index].tensor;
    if (target.data != values.data) copy_values(target, values);
  }

 private:
  const JobState& state_;
};

std::string_view take_line(std::string_view& text) {
  if (text.empty()) return "nothing more";
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

}  // namespace

uint64_t JobState::Entry::hash() const {
  const Tensor dense = !tensor.gpu() && is_dense(tensor) ? tensor : dense_cpu_copy(tensor);
  Hash hash = Hash().add(name).add(tensor.describe());
  for (auto rest = bytes_of(dense); !rest.empty();) {
    uint64_t word = 0;
    const size_t size = std::min(rest.size(), sizeof word);
    std::memcpy(&word, rest.data(), size);
    hash.add(word);
    rest = rest.subspan(size);
  }
  return hash.value();
}

void JobState::add(Entry entry) {
  require(find(entry.name) == nullptr, "the state has two entries called ", quote(entry.name));
  if (entry.tensor.sparse || (entry.tensor.data == nullptr && entry.tensor.count > 0)) {
    fail(DDP_ERROR_UNSUPPORTED, "the state's entry ", quote(entry.name), " is no dense tensor");
  }
  keep_alive(entry.tensor);
  set(std::move(entry));
}

void JobState::set(Entry entry) {
  const auto [place, is_new] = indices_.try_emplace(entry.name, entries_.size());
  (is_new ? entries_.emplace_back() : entries_[place->second]) = std::move(entry);
}

const JobState::Entry* JobState::find(const std::string& name) const {
  const auto place = indices_.find(name);
  return place == indices_.end() ? nullptr : &entries_[place->second];
}

Manifest JobState::manifest() const {
  Manifest manifest{description, {}};
  for (const Entry& entry : entries_) manifest.entries.push_back(entry.form());
  return manifest;
}

size_t JobState::size_in_bytes() const {
  size_t total = 0;
  for (const Entry& entry : entries_) total += entry.tensor.size_in_bytes();
  return total;
}

void JobState::copy_from(const JobState& other) {
  JobState copy;
  copy.description = other.description;
  for (const Entry& entry : other.entries_) {
    const EntryForm form = entry.form();
    const Entry* old = find(entry.name);
    Tensor tensor =
        old != nullptr && form.fits(old->tensor) ? old->tensor : empty_like(form.tensor());
    copy_values(tensor, entry.tensor);
    copy.set({entry.name, std::move(tensor), entry.flags});
  }
  *this = std::move(copy);
}

bool Differences::keeps(const JobState::Entry& own, bool is_new) {
  if (!is_new) return names.contains(own.name);
  const auto start = start_hashes.find(own.name);
  if (start != start_hashes.end() && start->second != own.hash()) {
    names.insert(own.name);
    return true;
  }
  // Such values may differ only by rounding, as an average of the weights can. Another rank's are
  // then far better than the initial ones.
  const DtypeClass kind = dtype_class(own.tensor.dtype);
  return names.contains(own.name) && (is_integer(own.tensor.dtype) || kind == DtypeClass::kBool);
}

void require_same_lines(const std::string& own, const std::string& theirs, const Text& owner,
                        const Text& other) {
  for (std::string_view ours = own, others = theirs; !ours.empty() || !others.empty();) {
    const std::string_view line = take_line(ours);
    if (const std::string_view other_line = take_line(others); line != other_line) {
      Ranks ranks;
      for (const Text::Mention& mention : owner.mentions) ranks.push_back(mention.rank);
      throw Error(DDP_ERROR_MISMATCH, {owner, " has ", line, ", but ", other, " has ", other_line},
                  ranks);
    }
  }
}

void load_state(const StateCallbacks& runtime, const JobState& own, const Manifest& manifest,
                StateSource& source, const std::function<bool(const JobState::Entry&)>& keeps) {
  JobState loaded;
  for (const JobState::Entry& entry : own.entries()) {
    if (keeps(entry)) loaded.set(entry);
  }
  for (size_t index = 0; const EntryForm& form : manifest.entries) {
    const JobState::Entry* old = own.find(form.name);
    const bool is_kept = loaded.find(form.name) != nullptr;
    const bool fits = old != nullptr && !old->tensor.read_only && form.fits(old->tensor);
    Tensor target = fits && !is_kept ? old->tensor : empty_like(form.tensor());
    source.read(index++, target);
    if (!is_kept) loaded.set({form.name, std::move(target)});
  }
  source.finish();
  runtime.load(loaded);
}

void load_state(const StateCallbacks& runtime, const JobState& own, const JobState& values) {
  StateInMemory source(values);
  load_state(runtime, own, values.manifest(), source, [](const JobState::Entry&) { return false; });
}

}  // namespace ddpffi
