#include "store/environment.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "store/launchers.h"

namespace ddpffi {
namespace {

// scheme://authority/path?query. As in torch.distributed, nothing is percent-decoded.
struct Url {
  explicit Url(const std::string& url) : quoted(quote(url)) {
    const size_t scheme_end = url.find("://");
    scheme = lower_case(url.substr(0, scheme_end));
    require(
        scheme_end != std::string::npos && (scheme == "env" || scheme == "tcp" || scheme == "file"),
        "the URL ", quoted, " must be env://, tcp://host:port or file:///path");
    const size_t start = scheme_end + 3;
    const size_t query_start = std::min(url.find('?', start), url.size());
    const size_t path_start = std::min(url.find('/', start), query_start);
    authority = url.substr(start, path_start - start);
    path = url.substr(path_start, query_start - path_start);

    std::istringstream pairs(url.substr(std::min(query_start + 1, url.size())));
    for (std::string pair; std::getline(pairs, pair, '&');) {
      const size_t equals = pair.find('=');
      query[pair.substr(0, equals)] = equals == std::string::npos ? "" : pair.substr(equals + 1);
    }
  }

  std::string quoted;
  std::string scheme;
  std::string authority;
  std::string path;
  std::map<std::string, std::string> query;
};

Setting find_setting(const Url& url, const std::string& name, int64_t argument,
                     Setting (*from_environment)()) {
  const Setting given{argument, "the argument " + name};
  if (!url.query.contains(name)) return argument == -1 ? from_environment() : given;
  Setting in_url = parse_setting(url.query.at(name), concat(name, " in the URL ", url.quoted));
  require(argument == -1 || argument == in_url.value, given.source, " is ", argument, ", but ",
          in_url.source, " is ", in_url.value);
  return in_url;
}

TcpOptions server_from_url(const Url& url, int64_t size) {
  const size_t colon = url.authority.rfind(':');
  require(colon != std::string::npos && !url.authority.ends_with(']'), "the URL ", url.quoted,
          " has no port");
  TcpOptions server;
  server.host = url.authority.substr(0, colon);
  require(server.host.starts_with('[') || server.host.find(':') == std::string::npos, "the URL ",
          url.quoted, " must have its IPv6 address in brackets, as in tcp://[::1]:29500");
  server.port =
      parse_setting(url.authority.substr(colon + 1), "the port in the URL " + url.quoted).value;
  require(server.port != 0 || size == 1, "the URL ", url.quoted,
          " has port 0, at which the ranks cannot find each other");
  return server;
}

std::shared_ptr<Store> open_store(const Url& url, int64_t rank, int64_t size, Millis timeout,
                                  bool join_stock) {
  if (url.scheme == "file") {
    // torch.distributed drops a host's name, and with it the "tmp" of file://tmp/store.
    require(!url.path.empty(), "the URL ", url.quoted,
            " needs an absolute path, as in file:///tmp/store");
    return open_file_store(url.path, size, timeout);
  }
  TcpOptions server =
      url.scheme == "tcp" ? server_from_url(url, size) : server_from_environment(size, join_stock);
  server.timeout = timeout;
  server.join_stock = join_stock;
  server.rank_0_serves = !launcher_serves_store_at(server.port);
  // The server's process probably has our limit, and then cannot hold a connection for every rank.
  server.releases_connection = !join_stock && rank != 0 && size > descriptor_limit() / 4;
  if (server.rank_0_serves && rank == 0) {
    // Stock ranks use the same keys every time, so they need a server with none left over.
    server.tenancy = join_stock ? tcp::Tenancy::kExclusive : tcp::Tenancy::kShared;
  }
  return open_tcp_store(std::move(server));
}

}  // namespace

RendezvousPoint open_rendezvous_point(const std::string& url, int64_t rank, int64_t size,
                                      Millis timeout, bool join_stock) {
  const Url parsed(url);
  const Setting own_rank = find_setting(parsed, "rank", rank, rank_from_environment);
  const Setting world_size = find_setting(parsed, "world_size", size, size_from_environment);
  require(world_size.value >= 1, world_size.source, " must be 1 or more, but is ",
          world_size.value);
  require(own_rank.value >= 0 && own_rank.value < world_size.value, own_rank.source,
          " must be 0 to ", world_size.value - 1, ", because ", world_size.source, " is ",
          world_size.value, ", but is ", own_rank.value);
  return {open_store(parsed, own_rank.value, world_size.value, timeout, join_stock), own_rank.value,
          world_size.value};
}

}  // namespace ddpffi
