#include "net/user.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "net/address.h"

namespace ddpffi {
namespace {

// The kernel's record of the TCP socket that is bound to `from` and connected to `to`.
std::optional<inet_diag_msg> find_socket(const Fd& netlink, const SocketAddress& from,
                                         const SocketAddress& to) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header = {sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0};
  const std::string source = from.host().substr(0, from.host().find('%'));
  const std::string destination = to.host().substr(0, to.host().find('%'));
  const int family = source.find(':') == std::string::npos ? AF_INET : AF_INET6;
  request.body.sdiag_family = family;
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = htons(from.port());
  id.idiag_dport = htons(to.port());
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  if (from.family() == AF_INET6) {
    id.idiag_if = reinterpret_cast<const sockaddr_in6*>(from.get())->sin6_scope_id;
  }
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  // The kernel answers during the send. recv drops the attributes that do not fit.
  const bool is_found = inet_pton(family, source.c_str(), id.idiag_src) == 1 &&
                        inet_pton(family, destination.c_str(), id.idiag_dst) == 1 &&
                        send(netlink.get(), &request, sizeof request, 0) == sizeof request &&
                        recv(netlink.get(), &reply, sizeof reply, MSG_DONTWAIT) == sizeof reply &&
                        reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
  // With no such connection, the kernel gives whatever listens on that port.
  if (!is_found || reply.body.idiag_state == TCP_LISTEN) return std::nullopt;
  return reply.body;
}

}  // namespace

SocketOwners::SocketOwners() {
  const int created = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  if (created >= 0) netlink_ = Fd(created, "open a netlink socket");
}

PeerUser SocketOwners::peer_of(const Fd& socket) const {
  const std::optional<SocketAddress> peer = SocketAddress::peer_of(socket);
  if (!peer) return PeerUser::kOther;
  // net/socket.h connects Unix sockets to the same user only.
  if (peer->family() == AF_UNIX) return PeerUser::kSame;
  if (const auto found = find_socket(netlink_, *peer, SocketAddress::bound_to(socket))) {
    const bool is_same = found->idiag_inode != 0 && found->idiag_uid == geteuid();
    return is_same ? PeerUser::kSame : PeerUser::kOther;
  }
  // A socket of this host that has reset its connection has left no record.
  return SocketAddress::peer_of(socket) ? PeerUser::kUnknown : PeerUser::kOther;
}

bool is_own_file(const struct stat& status, const std::string& path) {
  if (status.st_uid == geteuid()) return true;
  // Some file systems map users, as NFS does with root.
  std::string name = path + ".XXXXXX";
  const int created = mkostemp(name.data(), O_CLOEXEC);
  if (created < 0) return false;
  struct stat sample{};
  const bool is_alike = fstat(created, &sample) == 0 && sample.st_uid == status.st_uid;
  close(created);
  unlink(name.c_str());
  return is_alike;
}

bool make_private_folders(const std::string& path, const std::string& action) {
  bool was_missing = false;
  std::filesystem::path folder;
  for (const auto& part : std::filesystem::path(path)) {
    folder /= part;
    if (access(folder.c_str(), F_OK) == 0) continue;
    was_missing = true;
    if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) fail_errno(action);
  }
  return was_missing;
}

}  // namespace ddpffi
