#include "elastic/witnesses.h"

#include "store/tcp_store.h"

namespace ddpffi {

std::map<int64_t, std::string> Witnesses::ask(const PeerTable& table, const Ranks& ranks) {
  const Ranks& in_mesh = table.global_ranks();
  const PeerInfo& mine = table.info(table.rank());
  std::map<int64_t, std::string> records;
  std::optional<std::string> host_lines;
  std::map<Launcher, std::set<std::string>> questions;
  for (const int64_t rank : ranks) {
    const PeerInfo& info = table.info(rank);
    const std::string voter = VoteLog::voter_name(info.secret);
    const bool is_local = table.topology().share_host(in_mesh[rank], in_mesh[table.rank()]);
    if (is_local && !host_lines) host_lines = table.mesh().vote_log().read_host_file();
    const std::string& lines = is_local ? *host_lines : from_launchers_[voter];
    if (auto record = VoteLog::last_record(lines, voter, table.lineage())) {
      records[rank] = std::move(*record);
    } else if (!is_local && info.witness_port != 0) {
      questions[{info.address, info.witness_port}].insert(voter);
      if (mine.witness_port != 0) questions[{mine.address, mine.witness_port}].insert(voter);
    }
  }
  for (const auto& [launcher, voters] : questions) ask_launcher(launcher, voters);
  return records;
}

void Witnesses::ask_launcher(const Launcher& launcher, const std::set<std::string>& voters) {
  constexpr Millis kPauseBetweenQueries{20};
  if (const auto known = queries_.find(launcher); known != queries_.end()) {
    Query& query = known->second;
    if (!query.answer.is_ready() || Clock::now() - query.started < kPauseBetweenQueries) return;
    for (auto& [voter, lines] : query.answer.get()) from_launchers_[voter] = std::move(lines);
    queries_.erase(known);
    return;
  }
  queries_[launcher].answer.start("ddpffi-witness", [launcher, voters] {
    Lines found;
    // A launcher that cannot be asked is no witness.
    catch_error([&] {
      TcpOptions options;
      std::tie(options.host, options.port) = launcher;
      options.timeout = Millis(1000);
      const auto store = open_tcp_store(options);
      for (const std::string& voter : voters) {
        if (auto lines = store->try_get("ddpffi-run/exited/" + voter))
          found[voter] = std::move(*lines);
      }
    });
    return found;
  });
}

}  // namespace ddpffi
