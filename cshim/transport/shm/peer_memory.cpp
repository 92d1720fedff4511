#include "transport/shm/peer_memory.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

#include "base/process.h"
#include "base/variables.h"
#include "net/host.h"

namespace ddpffi {
namespace {

bool is_wanted() {
  if (const auto setting = variable("DDPFFI_READ_PEER_MEMORY")) return setting != "0";
#ifdef __x86_64__
  // AMD's cores pass lines to each other faster than the kernel pins pages.
  return !__builtin_cpu_is("amd");
#else
  return true;
#endif
}

// Where the peers should find `sample` if they can read this process's memory.
struct Probe {
  auto fields() { return std::tie(pid_space, pid, sample, address); }
  std::string pid_space;
  int64_t pid;
  std::string sample;
  uintptr_t address;
};

}  // namespace

std::unique_ptr<PeerMemory> PeerMemory::probe(const Team& team, WaitContext& waiter) {
  const std::string pid_space = is_wanted() ? pid_space_identity() : "";
  const std::string sample = random_token();
  const Probe mine{pid_space, getpid(), sample, reinterpret_cast<uintptr_t>(sample.data())};
  auto memory = std::make_unique<PeerMemory>();
  bool works = !pid_space.empty();
  for (int64_t rank = 0; const Probe& theirs : team.exchange(mine, waiter)) {
    memory->process_ids_.push_back(theirs.pid);
    std::string found(theirs.sample.size(), '\0');
    works = works && theirs.pid_space == pid_space &&
            memory->read(std::as_writable_bytes(std::span(found)), rank++, theirs.address) &&
            found == theirs.sample;
  }
  const auto verdicts = team.all_gather(works ? "yes" : "no", waiter);
  return std::ranges::count(verdicts, "no") == 0 ? std::move(memory) : nullptr;
}

bool PeerMemory::read(Bytes to, int64_t peer, uintptr_t address) const {
  const iovec local{to.data(), to.size()};
  const iovec remote{reinterpret_cast<void*>(address), to.size()};
  return to.empty() || process_vm_readv(static_cast<pid_t>(process_ids_[peer]), &local, 1, &remote,
                                        1, 0) == std::ssize(to);
}

}  // namespace ddpffi
