// Ranks as processes, in one host and in several.
#include "ascend/rig.hpp"
#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

// Rank 0 makes the root info, and the others read it from the folder.
HcclComm join_by_root_info(Folder& folder, int rank, int size) {
  HcclRootInfo root;
  if (rank == 0) {
    ok(HcclGetRootInfo(&root));
    folder.set("root", {root.internal, sizeof root});
  }
  folder.get("root").copy(root.internal, sizeof root);
  HcclCommConfig config = config_named("job");
  HcclComm comm = nullptr;
  ok(aclrtSetDevice(rank));
  ok(HcclCommInitRootInfoConfig(size, &root, rank, &config, &comm));
  return comm;
}

// Ranks 0 and 2 are on the first server. Each string holds a server's other keys.
std::string write_table(const Folder& folder, const std::string& first, const std::string& second) {
  std::string path = folder.path("ranks.json");
  write_file(path, text(R"({"version": "1.0", "server_list": [{)", first, R"(, "device": [)",
                        R"({"device_id": "0", "rank_id": "0"}, {"device_id": "1", "rank_id": "2"})",
                        "]}, {", second, R"(, "device": [{"device_id": "0", "rank_id": "1"}]}]})"));
  return path;
}

void check_job(HcclComm comm, int rank) {
  check_all_reduce(comm, new_stream(), {0, 1, 2});
  check_sub_communicator(comm, rank, nullptr);
  ok(HcclCommDestroy(comm));
}

TEST(HcclJobs, StartFromARankTableInOneHost) {
  const Folder folder;
  const Variable table("RANK_TABLE_FILE",
                       write_table(folder, R"("server_id": "a")", R"("server_id": "b")"));
  Job(3, [](const Job::Self& self) {
    HcclComm comm = nullptr;
    HcclCommConfig config = config_named();
    ok(aclrtSetDevice(0));
    ok(HcclCommInitClusterInfoConfig(nullptr, self.rank, &config, &comm));
    check_job(comm, self.rank);
  }).finish();
}

TEST(HcclJobs, ADeadRankIsNamedAndNobodyNeedsToCleanUp) {
  Folder folder;
  Job(3, [&](const Job::Self& self) {
    HcclComm comm = join_by_root_info(folder, self.rank, 3);
    check_all_reduce(comm, nullptr, {0, 1, 2});
    if (self.rank == 1) self.die();
    ok(HcclBarrier(comm, nullptr));
    refused(aclrtSynchronizeStream(nullptr), ACL_ERROR_INTERNAL_ERROR, {"rank 1"});
  }).finish();
}

TEST(HcclJobs, StartAcrossHostsOnTheInterfaceThatHcclsVariablesName) {
  Cluster::with({.hosts = 2, .networks = 2}, [](const Cluster& cluster) {
    for (const bool by_address : {false, true}) {
      Folder folder;
      const double before = cluster.bytes_sent(1);
      cluster
          .launch({0, 1, 0},
                  [&](const Job::Self& self) {
                    const Variable choice(by_address ? "HCCL_IF_IP" : "HCCL_SOCKET_IFNAME",
                                          by_address ? cluster.address(self.rank % 2, 1) : "=eth1");
                    check_job(join_by_root_info(folder, self.rank, 3), self.rank);
                  })
          .finish();
      EXPECT_GT(cluster.bytes_sent(1) - before, 200'000);
      EXPECT_LT(cluster.bytes_sent(0), 20'000);
    }
  });
}

TEST(HcclJobs, ATableAcrossHostsJoinsAtMasterAddrOrItsOwnAddressOrSaysWhatIsMissing) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const Folder folder;
    const auto server = [](const std::string& id) { return text(R"("server_id": ")", id, '"'); };
    const auto run = [&](const std::string& first, bool has_master, bool meets) {
      const std::string table = write_table(folder, first, server("10.*.*.*"));
      cluster
          .launch({0, 1, 0},
                  [&](const Job::Self& self) {
                    if (!has_master) unsetenv("MASTER_ADDR");
                    unsetenv("SHOAL_TIMEOUT");
                    const Variable timeout("HCCL_CONNECT_TIMEOUT", meets ? "60" : "0.2");
                    HcclComm comm = nullptr;
                    ok(aclrtSetDevice(0));
                    const int code = HcclCommInitClusterInfo(table.c_str(), self.rank, &comm);
                    if (!meets) return refused(code, HCCL_E_TIMEOUT, {"MASTER_ADDR", "host_ip"});
                    ok(code);
                    check_job(comm, self.rank);
                  })
          .finish();
    };
    run(server(cluster.address(0)), false, true);
    run(text(server("a"), R"(, "host_ip": ")", cluster.address(0), '"'), false, true);
    run(server("10.0.0.99"), true, true);
    run(server("10.*.*.*"), false, false);
  });
}

TEST(HcclJobs, DifferentSubCommunicatorIdsAreNamedAcrossHosts) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    Folder folder;
    cluster
        .launch({0, 1, 0},
                [&](const Job::Self& self) {
                  HcclComm comm = join_by_root_info(folder, self.rank, 3);
                  std::uint32_t members[] = {0, 1, 2};
                  HcclCommConfig config = config_named();
                  HcclComm sub = nullptr;
                  const std::uint64_t id = self.rank == 1 ? 4711 : 815;
                  ok(HcclCreateSubCommConfig(&comm, 3, members, id, self.rank, &config, &sub));
                  ok(HcclBarrier(sub, nullptr));
                  refused(aclrtSynchronizeStream(nullptr), ACL_ERROR_RT_PARAM_INVALID,
                          {"id 4711", "id 815"});
                  ok(HcclCommDestroy(sub));
                  check_job(comm, self.rank);
                })
        .finish();
  });
}

// Ranks that are given different algorithms disagree, and the error names them.
TEST(HcclJobs, Level1ChoosesTheAlgorithmBetweenHosts) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    for (const Placement& placement : {Placement{0, 1}, Placement{0, 1, 0}}) {
      Folder folder;
      cluster
          .launch(placement,
                  [&](const Job::Self& self) {
                    const Variable choice("HCCL_ALGO", self.rank == 1 ? "allreduce=level1:H-D_R"
                                                                      : "level0:NA;level1:ring");
                    HcclComm comm = join_by_root_info(folder, self.rank, self.size);
                    const DeviceInts data(Ints(100));
                    ok(HcclAllReduce(data, data, 100, int32, HCCL_REDUCE_SUM, comm, nullptr));
                    const std::string level = self.size == 3 ? "hierarchical " : "";
                    refused(aclrtSynchronizeStream(nullptr), ACL_ERROR_RT_PARAM_INVALID,
                            {level + "rhd", level + "ring"});
                  })
          .finish();
    }
  });
}

}  // namespace
}  // namespace shoal::test
