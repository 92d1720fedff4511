// The file store: c10d's log of (key, value) records, read and written under flock.
//
// Each open store of ours also holds a shared lock on a second file, the lock file, which the
// kernel drops when the process dies. A log that counts open stores, while nobody holds that lock,
// is a dead job's. The lock file is separate because NFS has only one kind of lock, and the log
// uses that.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <limits>

#include "base/error.h"
#include "base/fd.h"
#include "base/scope_exit.h"
#include "net/host.h"
#include "net/user.h"
#include "store/store.h"
#include "store/table_backend.h"
#include "store/wire.h"

namespace ddpffi {
namespace {

// Counters in the log. c10d keeps the first two, and every log starts with the first.
constexpr char kOpenKey[] = "refcount/";
constexpr char kClosedKey[] = "cleanup/";
constexpr char kOursOpenKey[] = "ddpffi/";
// Nonzero if the lock file existed before our stores did, and so is not ours to remove.
constexpr char kBorrowedKey[] = "ddpffi/borrowed";
// Nonzero if a store with no world_size made the file, whose values then always stay.
constexpr char kPermanentKey[] = "ddpffi/permanent";
// How many of our stores one host has open. Its boot id, a slash and its name follow.
constexpr std::string_view kHostKeyStart = "ddpffi/host/";
// A record whose key starts with this deletes the key that follows.
constexpr char kDeleteMark = '-';
// How long closing waits for a stopped process's lock.
constexpr Millis kCloseTimeout{3000};

void put_record(std::string& log, std::string_view key, std::string_view value) {
  require(value.size() <= std::numeric_limits<uint32_t>::max(),
          "a value in a file store cannot grow to 4 GiB");
  wire::put_sized<uint32_t>(log, key);
  wire::put_sized<uint32_t>(log, value);
}

bool try_flock(const Fd& file, int kind, const std::string& path) {
  if (flock(file.get(), kind | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK && errno != EINTR) fail_errno("lock " + path);
  return false;
}

Fd open_or_create(const std::string& path) {
  const std::string action = "open the store's file " + path;
  Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0600), action);
  struct stat status{};
  if (fstat(file.get(), &status) != 0) fail_errno(action);
  if (S_ISREG(status.st_mode) && !is_own_file(status, path)) {
    throw system_error(EACCES, {"cannot ", action, ": it belongs to another user"});
  }
  return file;
}

class FileBackend final : public TableBackend {
 public:
  FileBackend(const std::string& path, int64_t world_size, Millis timeout)
      : TableBackend(timeout), world_size_(world_size) {
    std::error_code unresolved;  // Opening then says why.
    path_ = std::filesystem::weakly_canonical(std::filesystem::absolute(path), unresolved);
    if (unresolved) path_ = path;
    liveness_path_ = path_ + ".lock";

    StoreCall call(timeout);
    // The last store of an earlier job may remove the file between our opening and our locking it.
    while (!liveness_) {
      log_ = open_or_create(path_);
      require(S_ISREG(status().st_mode), path_, " is not a regular file");
      while_locked(LOCK_EX, call, [&] {
        if (is_linked()) record_open();
      });
      if (!liveness_ && call.expired()) {
        fail(DDP_ERROR_TIMEOUT, "the store's file ", path_, " keeps being removed");
      }
    }
  }

  ~FileBackend() override {
    try {
      StoreCall call(kCloseTimeout);
      while_locked(LOCK_EX, call, [&] { record_close(); }, /*interruptible=*/false);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the next job takes this for a death.
    }
  }

 private:
  void transact(Access access, StoreCall& call, const std::function<void()>& body) override {
    while_locked(access == Access::kRead ? LOCK_SH : LOCK_EX, call, [&] {
      catch_up();
      body();
    });
  }

  void put(Entries entries) override {
    std::string records;
    for (const auto& [key, value] : entries) put_record(records, wire::kUserMark + key, value);
    write(records);
  }

  void remove(const std::string& key) override {
    std::string record;
    put_record(record, concat(kDeleteMark, wire::kUserMark, key), "");
    write(record);
  }

  // A blocking flock could be neither interrupted nor timed.
  void while_locked(int kind, StoreCall& call, const std::function<void()>& body,
                    bool interruptible = true) {
    const RunningTime asked = running_time();
    const auto try_body = [&] {
      if (const std::lock_guard lock(mutex_); try_flock(log_, kind, path_)) {
        const ScopeExit unlock([&] { flock(log_.get(), LOCK_UN); });
        body();
        return true;
      }
      if (interruptible) call.poll_failures();
      if (!call.overdue(asked)) return false;
      fail(DDP_ERROR_TIMEOUT, "timed out after ", describe(call.timeout()),
           " waiting for another process to unlock the store's file ", path_);
    };
    poll_until(kForever, try_body, Backoff(Micros(100), Millis(10)));
  }

  void record_open() {
    require_log();
    // Stock stores and older releases let everyone read the file. This fails only on a file system
    // that has no modes.
    if ((status().st_mode & (S_IRWXG | S_IRWXO)) != 0) fchmod(log_.get(), 0600);
    catch_up();
    const bool is_borrowed = counters_[kOursOpenKey] > 0
                                 ? counters_[kBorrowedKey] != 0
                                 : access(liveness_path_.c_str(), F_OK) == 0;
    Fd liveness = open_or_create(liveness_path_);
    if (!keeps_values() && counters_[kOursOpenKey] > 0 &&
        try_flock(liveness, LOCK_EX, liveness_path_)) {
      start_fresh();
    }
    if (!try_flock(liveness, LOCK_SH, liveness_path_)) fail_errno("lock " + liveness_path_);
    const bool is_new = read_to_ == 0;
    add_to_counters({{kOpenKey, 1}, {kOursOpenKey, 1}, {host_key_.c_str(), 1}});
    if (is_new && world_size_ == 0) add_to_counters({{kPermanentKey, 1}});
    if (const int64_t change = (is_borrowed ? 1 : 0) - counters_[kBorrowedKey]; change != 0) {
      add_to_counters({{kBorrowedKey, change}});
    }
    liveness_ = std::move(liveness);
  }

  bool keeps_values() { return world_size_ == 0 || counters_[kPermanentKey] != 0; }

  // The name of another host that has stores open, by the log. Its locks may not be visible here,
  // as with NFS's nolock or Lustre's localflock. A host that has rebooted keeps its name.
  std::optional<std::string> other_open_host() const {
    for (const auto& [key, open] : counters_) {
      if (open <= 0 || !key.starts_with(kHostKeyStart)) continue;
      std::string name = key.substr(key.find('/', kHostKeyStart.size()) + 1);
      if (name != host_name() && !key.starts_with(concat(kHostKeyStart, boot_id(), '/')))
        return name;
    }
    return std::nullopt;
  }

  void start_fresh() {
    if (const auto host = other_open_host()) {
      fail(DDP_ERROR_SYSTEM, "the store's file ", path_, " is open on the host ", *host,
           ", which holds no lock on it. If that job has died, the file is stale: remove it. If "
           "not, this file system keeps its locks local to each host: use a TCP store");
    }
    // Stock stores hold no lock, so one may be alive, and it would misread a truncated log.
    if (counters_[kOpenKey] > counters_[kOursOpenKey]) {
      fail(DDP_ERROR_SYSTEM, "the store's file ", path_,
           " is stale: a job with stock torch.distributed ranks died with it open. Remove it");
    }
    cut_to(0);
    read_to_ = 0;
    table_.clear();
    counters_.clear();
  }

  void record_close() {
    if (!is_linked()) return;
    catch_up();
    add_to_counters({{kOpenKey, -1}, {kOursOpenKey, -1}, {host_key_.c_str(), -1}, {kClosedKey, 1}});
    const bool last_of_ours = try_flock(liveness_, LOCK_EX, liveness_path_);
    flock(liveness_.get(), LOCK_UN);
    liveness_ = Fd();
    if (!last_of_ours || other_open_host()) return;
    struct stat lock_file{};
    if (counters_[kBorrowedKey] == 0 && stat(liveness_path_.c_str(), &lock_file) == 0 &&
        lock_file.st_size == 0) {
      unlink(liveness_path_.c_str());
    }
    const bool stock_is_open = counters_[kOpenKey] > counters_[kOursOpenKey];
    const bool some_died = counters_[kOursOpenKey] > 0;
    const bool all_came = counters_[kClosedKey] >= world_size_;
    if (!keeps_values() && !stock_is_open && (some_died || all_came)) unlink(path_.c_str());
  }

  // Refuses a file that is not a store's log, so that a mistyped path cannot destroy it.
  void require_log() const {
    std::string start;
    wire::put_sized<uint32_t>(start, kOpenKey);
    require(start.starts_with(read(0, std::min<off_t>(status().st_size, std::ssize(start)))), path_,
            " exists and is not a store's file");
  }

  void add_to_counters(std::initializer_list<std::pair<const char*, int64_t>> changes) {
    std::string records;
    for (const auto& [key, amount] : changes) {
      put_record(records, key, std::to_string(counters_[key] + amount));
    }
    write(records);
  }

  void catch_up() {
    const off_t size = status().st_size;
    if (size < read_to_) fail(DDP_ERROR_SYSTEM, "someone cut the store's file ", path_, " short");
    if (size > read_to_) apply(read(read_to_, size - read_to_));
    has_torn_end_ = size > read_to_;
  }

  // Stops before half a record, which is what a writer that was killed leaves.
  void apply(std::string_view records) {
    const off_t start = read_to_;
    for (wire::Reader reader(records);;) {
      const std::string_view key = reader.sized<uint32_t>();
      const std::string_view value = reader.sized<uint32_t>();
      if (!reader.complete()) return;
      if (key.starts_with(wire::kUserMark)) {
        table_[std::string(key.substr(1))] = value;
      } else if (key.starts_with(kDeleteMark) && key.size() >= 2) {
        table_.erase(std::string(key.substr(2)));
      } else {
        // The limit keeps sums from overflowing, whatever a damaged file holds.
        counters_[std::string(key)] =
            std::clamp(parse_integer(value).value_or(0), INT64_MIN / 2, INT64_MAX / 2);
      }
      read_to_ = start + static_cast<off_t>(reader.used());
    }
  }

  std::string read(off_t offset, off_t size) const {
    std::string bytes(size, '\0');
    for (off_t done = 0; done < size;) {
      const ssize_t got = pread(log_.get(), &bytes[done], size - done, offset + done);
      if (got == 0) return bytes.substr(0, done);
      if (got < 0 && errno != EINTR) fail_errno("read the store's file " + path_);
      done += std::max<ssize_t>(got, 0);
    }
    return bytes;
  }

  void write(const std::string& records) {
    if (has_torn_end_) cut_to(read_to_);
    for (off_t done = 0; done < std::ssize(records);) {
      const ssize_t wrote =
          pwrite(log_.get(), &records[done], records.size() - done, read_to_ + done);
      if (wrote < 0 && errno != EINTR) {
        const int cause = errno;
        cut_to(read_to_);
        errno = cause;
        fail_errno("write the store's file " + path_);
      }
      done += std::max<ssize_t>(wrote, 0);
    }
    apply(records);
  }

  void cut_to(off_t size) {
    if (ftruncate(log_.get(), size) != 0) fail_errno("shorten the store's file " + path_);
    has_torn_end_ = false;
  }

  struct stat status() const {
    struct stat found{};
    if (fstat(log_.get(), &found) != 0) fail_errno("examine the store's file " + path_);
    return found;
  }

  bool is_linked() const {
    struct stat named{};
    const struct stat opened = status();
    return stat(path_.c_str(), &named) == 0 && named.st_ino == opened.st_ino &&
           named.st_dev == opened.st_dev;
  }

  const int64_t world_size_;
  const std::string host_key_ = concat(kHostKeyStart, boot_id(), '/', host_name());
  std::string path_;
  std::string liveness_path_;
  std::mutex mutex_;  // flock does not keep out the threads that share a descriptor.
  Fd log_;
  Fd liveness_;
  off_t read_to_ = 0;
  bool has_torn_end_ = false;
  std::map<std::string, int64_t> counters_;
};

}  // namespace

std::shared_ptr<Store> open_file_store(const std::string& path, int64_t world_size,
                                       Millis timeout) {
  require(!path.empty(), "the store's path is empty");
  require(world_size >= 0, "world_size cannot be negative, but is ", world_size);
  return make_store<FileBackend>(path, world_size, timeout);
}

}  // namespace ddpffi
