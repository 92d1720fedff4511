#include "transport/shm/peer_memory.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

#include "base/process.h"
#include "base/wire.h"
#include "net/host.h"

namespace ddpffi {
namespace {

bool is_wanted() {
  if (const char* setting = getenv("DDPFFI_READ_PEER_MEMORY")) {
    return std::string_view(setting) != "0";
  }
#ifdef __x86_64__
  // AMD's cores pass lines to each other faster than the kernel pins pages.
  return !__builtin_cpu_is("amd");
#else
  return true;
#endif
}

}  // namespace

std::unique_ptr<PeerMemory> PeerMemory::probe(const Team& team, Watch& watch) {
  const std::string pid_space = is_wanted() ? pid_space_identity() : "";
  const std::string sample = random_token();
  Writer mine;
  mine.text(pid_space).number(getpid()).text(sample);
  mine.number(reinterpret_cast<intptr_t>(sample.data()));

  auto memory = std::make_unique<PeerMemory>();
  bool works = !pid_space.empty();
  for (int64_t rank = 0; const std::string& text : team.all_gather(mine.bytes(), watch)) {
    Reader theirs(text);
    works = theirs.text() == pid_space && works;
    memory->process_ids_.push_back(theirs.number());
    const std::string expected = theirs.text();
    std::string found(expected.size(), '\0');
    works = works &&
            memory->read(std::as_writable_bytes(std::span(found)), rank++, theirs.number()) &&
            found == expected;
  }
  const auto verdicts = team.all_gather(works ? "yes" : "no", watch);
  return std::ranges::count(verdicts, "no") == 0 ? std::move(memory) : nullptr;
}

bool PeerMemory::read(Bytes to, int64_t peer, uintptr_t address) const {
  const iovec local{to.data(), to.size()};
  const iovec remote{reinterpret_cast<void*>(address), to.size()};
  return to.empty() || process_vm_readv(static_cast<pid_t>(process_ids_[peer]), &local, 1, &remote,
                                        1, 0) == std::ssize(to);
}

}  // namespace ddpffi
