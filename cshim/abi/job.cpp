#include "elastic/job.h"
#include "base/variables.h"

#include <cstdlib>
#include <list>

#include "abi/boundary.h"
#include "base/scope_exit.h"
#include "gpu/devices.h"
#include "group/create.h"

namespace ddpffi::abi {

// A state for the length of a callback.
struct LentState {
  JobState state;
  bool is_writable = false;
  std::list<OwnedTensor> views{};
};

// A job, with the handle that Job_group lends.
class JobWithHandles {
 public:
  JobWithHandles(const std::shared_ptr<Store>& store, int64_t rank, int64_t size,
                 JobOptions options)
      : job(store, rank, size, std::move(options)) {}
  JobWithHandles(const JobWithHandles&) = delete;
  JobWithHandles& operator=(const JobWithHandles&) = delete;
  ~JobWithHandles() { end_loan(); }

  DdpGroup* lend_group() {
    if (lent_group_.lock() != job.group()) {
      end_loan();
      handle_ = new_handle<DdpGroup>(job.group());
      lent_group_ = job.group();
    }
    return handle_;
  }
  // So that the handle does not keep a group that the job has left.
  void end_stale_loan() {
    if (lent_group_.lock() != job.group()) end_loan();
  }

  Job job;

 private:
  void end_loan() {
    // The program may have freed it, although it should not.
    if (handle_ != nullptr) catch_error([&] { take(std::exchange(handle_, nullptr)); });
  }

  DdpGroup* handle_ = nullptr;
  std::weak_ptr<Group> lent_group_;
};

}  // namespace ddpffi::abi

using namespace ddpffi;
using namespace ddpffi::abi;

namespace {

void throw_if_failed(DdpError* returned) {
  if (returned != nullptr) throw Error(*take(returned));
}

JobState::Entry read_entry(const DdpNamedTensor& named) {
  constexpr int32_t kStateFlags = DDP_STATE_MAY_DIFFER | DDP_STATE_MAY_START_DIFFERENT;
  DdpTensor descriptor = named.tensor;
  descriptor.flags &= ~kStateFlags;
  const bool is_read_only = (descriptor.flags & DDP_TENSOR_READ_ONLY) != 0;
  JobState::Entry entry{text(named.name, "an entry's name"),
                        borrow_tensor(descriptor, is_read_only ? Access::kRead : Access::kWrite),
                        named.tensor.flags & kStateFlags};
  require(!entry.name.starts_with('#'), "an entry's name cannot start with #: ", quote(entry.name));
  if (const auto gpu = entry.tensor.gpu()) require_gpu("a job's state on a GPU", *gpu);
  entry.tensor.read_only = is_read_only;
  return entry;
}

JobState call_with_state(DdpStateCallback callback, void* user_data, LentState initial) {
  const auto lent = std::make_shared<LentState>(std::move(initial));
  auto* handle = new_handle<DdpJobState>(lent);
  const ScopeExit end_loan([&] { take(handle); });
  throw_if_failed(callback(user_data, handle));
  return std::move(lent->state);
}

StateCallbacks read_state(std::span<const DdpNamedTensor> tensors, const DdpJobOptions& given) {
  require((given.save == nullptr) == (given.load == nullptr),
          "give both save and load, or neither");
  JobState fixed;
  for (const DdpNamedTensor& named : tensors) {
    JobState::Entry entry = read_entry(named);
    require(!entry.tensor.read_only, "the job's tensor ", quote(entry.name), " is read-only");
    fixed.description += concat(entry.name, " as ", entry.tensor.describe(), '\n');
    fixed.add(std::move(entry));
  }
  return {[fixed, given] {
            return given.save ? call_with_state(given.save, given.user_data, {fixed, true}) : fixed;
          },
          [given](const JobState& state) {
            if (given.load) call_with_state(given.load, given.user_data, {state});
          }};
}

JobOptions check_job_options(const DdpJobOptions& given) {
  require(given.step >= 0 && given.min_size >= 0 && given.checkpoint_every >= 0 && given.size >= 0,
          "a job's size, step, min_size and checkpoint_every cannot be negative");
  // So that counting further steps cannot overflow.
  constexpr int64_t kMaxStep = int64_t{1} << 62;
  require(given.step <= kMaxStep, "a job's step can be at most ", kMaxStep, ", but is ",
          given.step);
  require(given.checkpoint == nullptr || *given.checkpoint != '\0',
          "the name of the checkpoints' folder is empty");
  require(given.checkpoint != nullptr || given.checkpoint_every == 0,
          "checkpoint_every needs a folder for the checkpoints");
  JobOptions options;
  options.group = check_options(read_options(given.group));
  options.step = given.step;
  options.min_size = std::max<int64_t>(1, given.min_size);
  if (given.checkpoint != nullptr) options.checkpoint = given.checkpoint;
  if (given.checkpoint_every != 0) options.checkpoint_every = given.checkpoint_every;
  if (given.settings != nullptr) options.settings = given.settings;
  options.reports_changes = given.reports_changes != 0;
  options.on_group = [given](const std::shared_ptr<Group>& group) {
    if (given.on_group == nullptr) return;
    auto* handle = new_handle<DdpGroup>(group);
    group->add_user();
    throw_if_failed(given.on_group(given.user_data, handle));
  };
  return options;
}

bool is_asked_to_join() { return variable("DDPFFI_JOIN") == "1"; }

// For a call that may change the group.
template <class Body>
DdpError* on_job(DdpJob* job, const Body& body) {
  return guard([&] {
    const auto found = lookup(job);
    const ScopeExit afterwards([&] { found->end_stale_loan(); });
    body(found->job);
  });
}

}  // namespace

DdpError* Job_New(const DdpNamedTensor* tensors, int64_t count, const DdpJobOptions* options,
                  DdpJob** job) {
  return returning(job, "job", [&] {
    const DdpJobOptions given = read_options(options);
    JobOptions checked = check_job_options(given);
    checked.state = read_state(list(tensors, count, "tensors"), given);
    RendezvousPoint point{nullptr, given.rank, given.size};
    if (given.store != nullptr) {
      point.store = lookup(given.store);
      require(given.size > 0 || given.rank == 0,
              "a size of 0 joins a job, which then chooses the rank, but the rank is ", given.rank);
    } else {
      require(given.rank == 0 && given.size == 0, "a job's rank and size need a store");
      point = open_rendezvous_point("env://", -1, -1, checked.group.timeout, false);
      if (is_asked_to_join()) point.size = 0;
    }
    return new_handle<DdpJob>(
        std::make_shared<JobWithHandles>(point.store, point.rank, point.size, std::move(checked)));
  });
}

DdpError* Job_Free(DdpJob* job) {
  return guard([&] { take(job); });
}

DdpError* Job_group(DdpJob* job, DdpGroup** group) {
  return returning(group, "group", [&] { return lookup(job)->lend_group(); });
}

DdpError* Job_step(DdpJob* job, int64_t* step) {
  return returning(step, "step", [&] { return lookup(job)->job.step(); });
}

DdpError* Job_admit(DdpJob* job) {
  return on_job(job, [](Job& found) { found.admit_if_due(); });
}

DdpError* Job_begin_step(DdpJob* job) {
  return on_job(job, [](Job& found) { found.begin_step(); });
}

DdpError* Job_end_step(DdpJob* job, DdpError* failure) {
  bool is_handled = false;
  DdpError* error = on_job(job, [&](Job& found) {
    is_handled =
        found.end_step(failure != nullptr ? std::optional(*lookup(failure)) : std::nullopt);
  });
  if (error == nullptr && !is_handled) return failure;
  Error_Free(failure);
  return error;
}

DdpError* Job_mark_changed(DdpJob* job) {
  return guard([&] { lookup(job)->job.mark_changed(); });
}

DdpError* Job_request_stop(DdpJob* job) {
  return guard([&] { lookup(job)->job.request_stop(); });
}

DdpError* Job_on_one_rank(DdpJob* job, DdpJobFunction function, void* user_data,
                          DdpBytes** result) {
  return on_job(job, [&](Job& found) {
    require(function != nullptr, "function is NULL");
    std::string bytes = found.on_one_rank([&] {
      DdpSlice returned{};
      throw_if_failed(function(user_data, &returned));
      require(returned.size == 0 || (returned.size > 0 && returned.data != nullptr),
              "the function's result is not a valid slice");
      const auto* data = static_cast<const char*>(returned.data);
      return std::string(data, data + returned.size);
    });
    if (result != nullptr)
      *result = new_handle<DdpBytes>(std::make_shared<std::string>(std::move(bytes)));
  });
}

DdpError* JobState_add(DdpJobState* state, const DdpNamedTensor* tensors, int64_t count) {
  return guard([&] {
    const auto found = lookup(state);
    require(found->is_writable, "only the save callback can add to a state");
    // A call that fails adds nothing.
    JobState added;
    for (const DdpNamedTensor& named : list(tensors, count, "tensors")) {
      JobState::Entry entry = read_entry(named);
      require(found->state.find(entry.name) == nullptr, "the state already has an entry called ",
              quote(entry.name));
      added.add(std::move(entry));
    }
    for (const JobState::Entry& entry : added.entries()) found->state.set(entry);
  });
}

DdpError* JobState_describe(DdpJobState* state, const char* lines) {
  return guard([&] {
    const auto found = lookup(state);
    require(found->is_writable, "only the save callback can describe a state");
    found->state.description += text(lines, "lines") + '\n';
  });
}

DdpError* JobState_count(DdpJobState* state, int64_t* count) {
  return returning(count, "count", [&] { return std::ssize(lookup(state)->state.entries()); });
}

DdpError* JobState_get(DdpJobState* state, int64_t index, const char** name,
                       DdpTensorView* tensor) {
  return guard([&] {
    const auto found = lookup(state);
    const std::vector<JobState::Entry>& entries = found->state.entries();
    require(index >= 0 && index < std::ssize(entries), "the state has ", entries.size(),
            " entries, so none has the index ", index);
    const char*& name_result = required(name, "name");
    required(tensor, "tensor") = found->views.emplace_back(entries[index].tensor).view();
    name_result = entries[index].name.c_str();
  });
}
