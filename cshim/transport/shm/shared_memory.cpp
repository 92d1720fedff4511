#include "transport/shm/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

namespace ddpffi {
namespace {

Fd create_file(size_t part_size, int64_t parts) {
  // The kernel would try, and kill some process when it runs out.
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

// Now, so that running out is an error here and not a SIGBUS later; and by the rank that will write
// it, so that it lies near that rank's core.
void allocate_part(const Fd& file, size_t part_size, int64_t rank) {
  const auto size = static_cast<off_t>(part_size);
  while (fallocate(file.get(), 0, size * rank, size) != 0 && errno != EOPNOTSUPP) {
    if (errno != EINTR) fail_errno("allocate shared memory");
  }
}

}  // namespace

std::shared_ptr<SharedMemory> SharedMemory::share(Watch& watch, size_t part_size,
                                                  std::string& why_not) {
  Mesh& mesh = watch.mesh();
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  part_size = (std::max<size_t>(part_size, 1) + page - 1) / page * page;

  Fd file;
  std::shared_ptr<SharedMemory> memory;
  std::string problem;
  if (mesh.rank() != 0) file = std::move(mesh.receive({0}, Topic::kCall, watch)[0].attachment);
  try {
    if (mesh.rank() == 0) file = create_file(part_size, mesh.size());
    if (!file) fail(DDP_ERROR_SYSTEM, "it received no memory from rank 0");
    allocate_part(file, part_size, mesh.rank());
    memory = std::make_shared<SharedMemory>(file, part_size, mesh.size());
  } catch (const Error& error) {
    problem = concat("on rank ", mesh.rank(), ", ", error.what());
  }
  if (mesh.rank() == 0) {
    for (const int64_t peer : mesh.others()) mesh.send(peer, Topic::kCall, {}, file.get());
  }
  for (const std::string& reported : mesh.all_gather(problem, watch)) {
    if (!reported.empty()) {
      why_not = reported;
      return nullptr;
    }
  }
  return memory;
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
