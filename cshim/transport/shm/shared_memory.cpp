#include "transport/shm/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "transport/pieces.h"

namespace ddpffi {
namespace {

Fd create_file(size_t part_size, int64_t parts) {
  // The kernel would accept any size, and kill some process when memory runs out.
  struct sysinfo machine{};
  if (sysinfo(&machine) == 0 &&
      part_size / machine.mem_unit > (machine.totalram + machine.totalswap) / parts) {
    fail(DDP_ERROR_SYSTEM, parts, " times ", part_size, " bytes is more than this host's memory");
  }
  // Going past the limit on file sizes would raise SIGXFSZ.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && part_size * parts > limit.rlim_cur) {
    fail(DDP_ERROR_SYSTEM, "the limit on file sizes (ulimit -f) is too low");
  }
  Fd file(memfd_create("ddpffi", MFD_CLOEXEC), "create a memfd");
  if (ftruncate(file.get(), static_cast<off_t>(part_size) * parts) != 0) fail_errno("size a memfd");
  return file;
}

// The rank that will write the range must call this, so that the memory is near that rank's core.
void allocate_range(const Fd& file, size_t start, size_t size) {
  while (size > 0 &&
         fallocate(file.get(), 0, static_cast<off_t>(start), static_cast<off_t>(size)) != 0 &&
         errno != EOPNOTSUPP) {
    if (errno != EINTR) fail_errno("allocate shared memory");
  }
}

size_t page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace

std::shared_ptr<SharedMemory> SharedMemory::share(const Team& team, WaitContext& waiter,
                                                  size_t part_size, size_t committed,
                                                  Text& why_not) {
  part_size = divide_up(std::max<size_t>(part_size, 1), page_size()) * page_size();
  Fd file;
  std::shared_ptr<SharedMemory> memory;
  std::string problem;
  if (team.rank() != 0) file = std::move(team.receive({0}, Topic::kCall, waiter)[0].attachment);
  try {
    if (team.rank() == 0) file = create_file(part_size, team.size());
    if (!file) fail(DDP_ERROR_SYSTEM, "it received no memory from its host's first rank");
    allocate_range(file, part_size * team.rank(), committed);
    memory = std::make_shared<SharedMemory>(file, part_size, team.size());
  } catch (const Error& error) {
    // Falling back to the network would need even more descriptors.
    if (error.fields().error_number == EMFILE) throw;
    problem = error.what();
  }
  if (team.rank() == 0) {
    for (const int64_t peer : team.others()) team.send(peer, Topic::kCall, {}, waiter, file.get());
  }
  for (int64_t rank = 0; const std::string& reported : team.all_gather(problem, waiter)) {
    if (!reported.empty()) {
      why_not = {"on ", name_rank(team.in_group(rank)), ", ", reported};
      return nullptr;
    }
    ++rank;
  }
  return memory;
}

// Kernels before 5.14 do not know the advice, and back each page when it is touched.
void SharedMemory::commit(Bytes bytes) {
  constexpr int kPopulateForWriting = 23;
  const size_t before = reinterpret_cast<uintptr_t>(bytes.data()) % page_size();
  if (madvise(bytes.data() - before, before + bytes.size(), kPopulateForWriting) != 0 &&
      (errno == ENOMEM || errno == EFAULT)) {
    throw system_error(ENOMEM, {"out of memory for ", bytes.size(), " bytes of shared buffers"});
  }
}

SharedMemory::SharedMemory(const Fd& file, size_t part_size, int64_t parts)
    : part_size_(part_size),
      size_(part_size * static_cast<size_t>(parts)),
      base_(static_cast<std::byte*>(
          mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0))) {
  if (base_ == MAP_FAILED) fail_errno("map shared memory");
  madvise(base_, size_, MADV_HUGEPAGE);
}

SharedMemory::~SharedMemory() { munmap(base_, size_); }

}  // namespace ddpffi
