// A ring all-reduce or a stepwise all-to-all on SimGrid's two-tier fat-tree, one actor a host.
// Usage: simgrid_peer ring|all-to-all BYTES HOSTS_PER_LEAF LEAVES SPINES BYTES_PER_S LATENCY_S
// Prints the simulated time in seconds.

#include <cstdio>
#include <simgrid/s4u.hpp>
#include <string>
#include <vector>

namespace sg = simgrid::s4u;

static std::vector<sg::Host*> hosts;

// One for each receiver and sender, so that a message cannot be taken a step early.
static sg::Mailbox* mailbox(int receiver, int offset) {
  return sg::Mailbox::by_name(std::to_string(offset * hosts.size() + receiver));
}

// As MPI_Sendrecv: a rank goes on when its own two messages are through, with no barrier.
static void run_rank(int rank, bool is_ring, double bytes) {
  static int payload;
  const int ranks = hosts.size();
  for (int step = 1; step <= (is_ring ? 2 : 1) * (ranks - 1); step++) {
    const int offset = is_ring ? 1 : step;
    sg::CommPtr sent = mailbox((rank + offset) % ranks, offset)->put_async(&payload, bytes / ranks);
    mailbox(rank, offset)->get<int>();
    sent->wait();
  }
}

int main(int argc, char** argv) {
  sg::Engine engine(&argc, argv);
  if (argc != 8) {
    std::fputs("expected seven arguments\n", stderr);
    return 2;
  }
  const bool is_ring = std::string(argv[1]) == "ring";
  const double bytes = std::stod(argv[2]);
  const unsigned per_leaf = std::stoul(argv[3]), leaves = std::stoul(argv[4]), spines = std::stoul(argv[5]);

  auto add_host = [](sg::NetZone* zone, const std::vector<unsigned long>&, unsigned long id) {
    hosts.push_back(zone->create_host("host" + std::to_string(id), 1e9)->seal());
    return std::pair<simgrid::kernel::routing::NetPoint*, simgrid::kernel::routing::NetPoint*>(
        hosts.back()->get_netpoint(), nullptr);
  };
  sg::create_fatTree_zone("fabric", nullptr, {2, {per_leaf, leaves}, {1, spines}, {1, 1}}, {add_host, {}, {}},
                          std::stod(argv[6]), std::stod(argv[7]), sg::Link::SharingPolicy::SPLITDUPLEX)
      ->seal();
  for (size_t rank = 0; rank < hosts.size(); rank++)
    sg::Actor::create("rank", hosts[rank], run_rank, rank, is_ring, bytes);
  engine.run();
  std::printf("%.12g\n", sg::Engine::get_clock());
}
