// HCCL's functions that create, query and destroy communicators.
#include "hccl/communicator.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <system_error>

#include "acl/allocations.hpp"
#include "acl/context.hpp"
#include "settings.hpp"
#include "shoal/init.hpp"
#include "shoal/rank_table.hpp"

namespace shoal::ascend {
namespace {

// The first bytes of a `HcclCommConfig`.
struct ConfigHeader {
  std::size_t size;
  std::uint32_t magic;
  std::uint32_t version;
  std::uint64_t zero;
};
static_assert(sizeof(ConfigHeader) == sizeof(HcclCommConfig::reserved));
static_assert(sizeof(RootInfo) <= sizeof(HcclRootInfo));

constexpr std::uint32_t unset = 0xFFFFFFFF;
// Callers check for this value before they set hcclWorldRankID and hcclJobID.
constexpr std::uint32_t config_capability = 7;

struct CommConfig {
  std::string name{};
  std::optional<bool> deterministic{};
};

// Level 2 asks for a strict order, which level 1 already gives here.
bool is_deterministic(std::int64_t level) {
  if (level < 0 || level > 2) {
    refuse(codes::invalid, "{} is not a valid deterministic setting. Give 0, 1 or 2.", level);
  }
  return level != 0;
}

// The caller's structure may be shorter than ours.
CommConfig read_config(const HcclCommConfig* given) {
  require(given, "config");
  ConfigHeader header{};
  std::memcpy(&header, given, sizeof header);
  if (header.magic != HCCL_COMM_CONFIG_MAGIC_WORD || header.size < sizeof header) {
    refuse(codes::invalid, "the config has no valid head. Fill it in with HcclCommConfigInit.");
  }
  HcclCommConfig all;
  HcclCommConfigInit(&all);
  std::memcpy(&all, given, std::min(header.size, offsetof(HcclCommConfig, hcclUdi)));
  CommConfig config{{all.hcclCommName, strnlen(all.hcclCommName, COMM_NAME_MAX_LENGTH)}};
  if (config.name.size() == COMM_NAME_MAX_LENGTH) {
    refuse(codes::invalid, "hcclCommName does not end within {} bytes.", COMM_NAME_MAX_LENGTH);
  }
  if (all.hcclDeterministic != unset) {
    config.deterministic = is_deterministic(all.hcclDeterministic);
  }
  return config;
}

// Makes a name that is the same on all ranks, and differs each time that a rank reuses the seed.
std::string make_name(std::string_view kind, const std::string& seed, int rank) {
  static std::mutex mutex;
  static auto& uses = *new std::map<std::pair<std::size_t, int>, int>;
  const std::size_t hash = std::hash<std::string>()(seed);
  const std::lock_guard lock(mutex);
  return fmt::format("{}_{:x}_{}", kind, hash, uses[{hash, rank}]++);
}

// Runs `start`, and rewords an error about SHOAL_SOCKET_IFNAME for the variable that was set.
template <class Start>
auto with_hccl_names(const Start& start) {
  try {
    return start();
  } catch (const Error& error) {
    constexpr std::string_view shoal_name = "SHOAL_SOCKET_IFNAME";
    const std::string_view text = error.what();
    if (!text.starts_with(shoal_name)) throw;
    refuse(codes::invalid, "{}{}", interface_variable(), text.substr(shoal_name.size()));
  }
}

// `start` takes the options, and returns the group.
template <class Start>
HcclComm join(const CommConfig& config, const std::string& default_name, const Start& start) {
  const std::shared_ptr<AclContext> context = AclContext::find_current();
  DeviceBackend& backend = context ? context->device->backend : chosen_backend();
  Chip::from_environment();
  Options options = hccl_options(config.deterministic);
  options.name = config.name.empty() ? default_name : config.name;
  return HandleTable<Comm>::add(
      std::make_shared<Comm>(with_hccl_names([&] { return start(options); }), options.name, backend,
                             context ? context->device->id : DeviceBackend::host));
}

int checked_number(std::uint32_t number, std::string_view name) {
  if (number > INT32_MAX) refuse(codes::invalid, "{} is {}; was it negative?", name, number);
  return static_cast<int>(number);
}

void join_by_root_info(std::uint32_t ranks, const HcclRootInfo* info, std::uint32_t rank,
                       const CommConfig& config, HcclComm* comm) {
  require(comm, "comm");
  RootInfo root{};
  std::memcpy(&root, require(info, "rootInfo").internal, sizeof root);
  const int size = checked_number(ranks, "nRanks");
  const int own = checked_number(rank, "rank");
  *comm = join(config, make_name("root", {info->internal, sizeof root}, own),
               [&](const Options& options) { return init(root, own, size, options); });
}

void join_by_table(const char* given, std::uint32_t rank, const CommConfig& config,
                   HcclComm* comm) {
  require(comm, "comm");
  const auto path = given != nullptr && *given != '\0' ? given : variable("RANK_TABLE_FILE");
  if (!path) {
    refuse(given == nullptr ? codes::null : codes::invalid,
           "the rank table's path is null or empty, and RANK_TABLE_FILE is not set.");
  }
  if (access(path->c_str(), R_OK) != 0) {
    refuse(codes::file, "cannot read the rank table {}: {}.", *path,
           std::generic_category().message(errno));
  }
  // The name comes from the table's contents, since ranks may read their own copies.
  const RankTable table = read_rank_table(*path);
  std::string seed;
  for (const auto& each : table.ranks) {
    seed += fmt::format("{}:{},", table.hosts[each.host].id, each.device);
  }
  const int own = checked_number(rank, "rank");
  *comm = join(config, make_name("table", seed, own),
               [&](const Options& options) { return init_from_rank_table(*path, own, options); });
}

void make_all(std::span<const std::int32_t> devices, HcclComm* comms) {
  std::set<int> seen;
  for (const int device : devices) {
    check_device(device);
    if (!seen.insert(device).second) refuse(codes::invalid, "device {} is listed twice.", device);
  }
  Options options = hccl_options();
  options.name = make_name("all", std::to_string(getpid()), 0);
  const int size = static_cast<int>(devices.size());
  std::vector<std::shared_ptr<Comm>> made;
  for (const Communicator& group : with_hccl_names([&] { return init_all(size, options); })) {
    made.push_back(
        std::make_shared<Comm>(group, options.name, chosen_backend(), devices[group.rank()]));
  }
  for (int rank = 0; rank < size; ++rank) comms[rank] = HandleTable<Comm>::add(made[rank]);
}

HcclComm make_sub(const Comm& parent, std::span<const std::uint32_t> members, std::uint64_t id,
                  std::uint32_t own, const CommConfig& config) {
  std::vector<int> ranks;
  std::string seed = fmt::format("{}/{}", parent.name, id);
  for (const std::uint32_t member : members) {
    ranks.push_back(parent.checked_rank(member, "a member"));
    seed += fmt::format(",{}", member);
  }
  if (own >= ranks.size()) {
    refuse(codes::invalid, "subCommRankId is {}, but rankNum is {}.", own, ranks.size());
  }
  if (ranks[own] != parent.rank) {
    refuse(codes::invalid,
           "rankIds[{}] is {}, but this is rank {} of the parent. Only members call, each with its "
           "own place in the list.",
           own, ranks[own], parent.rank);
  }
  Options options{.name = config.name, .id = id};
  if (!variable("SHOAL_REPRODUCIBLE")) options.reproducible = config.deterministic;
  const Communicator group = parent.group->subgroup(ranks, options);
  return HandleTable<Comm>::add(std::make_shared<Comm>(
      group, config.name.empty() ? make_name("sub", seed, group.rank()) : config.name,
      parent.backend, parent.device));
}

}  // namespace

Comm::Comm(const Communicator& group, std::string name, DeviceBackend& backend, int device)
    : group(group),
      rank(group.rank()),
      size(group.size()),
      name(std::move(name)),
      backend(backend),
      device(device),
      comm_backend(backend.make_comm(group, device)) {}

Comm::Comm(Adopted group, std::string name, int device)
    : rank(group.rank),
      size(group.size),
      name(std::move(name)),
      backend(cpu_backend()),
      device(device),
      comm_backend(std::move(group.backend)) {}

std::shared_ptr<Comm> Comm::named(const char* name) {
  require(name, "group");
  const std::shared_ptr<AclContext> context = AclContext::find_current();
  std::vector<std::shared_ptr<Comm>> found = HandleTable<Comm>::all();
  std::erase_if(found, [&](const auto& each) { return each->name != name; });
  if (found.empty()) {
    refuse(codes::invalid,
           "no communicator is called \"{:.128}\". HcclGetCommName gives the group, or in PyTorch "
           "get_hccl_comm_name.",
           name);
  }
  // A process that is one rank of a PyTorch job need not have told PyTorch its device.
  if (found.size() == 1 && found[0]->is_adopted() && found[0]->chip == nullptr) return found[0];
  if (context) {
    const int device = context->device->id;
    std::erase_if(found, [&](const auto& each) {
      return each->device != device && each->device != DeviceBackend::host;
    });
    if (found.empty()) refuse(codes::invalid, "\"{}\" has no rank on device {}.", name, device);
  }
  if (found.size() > 1) {
    std::erase_if(found,
                  [](const auto& each) { return each->creator != std::this_thread::get_id(); });
  }
  if (found.size() == 1) return found.front();
  refuse(
      codes::invalid,
      "several communicators of this process are called \"{}\", and the thread's device does not "
      "tell them apart.",
      name);
}

AddressRange Comm::checked(std::string_view what, Input buffer) const {
  return checked_buffer(what, buffer.data, buffer.count * size_of(buffer.type), chip, device);
}

int Comm::checked_rank(std::uint32_t number, std::string_view role) const {
  if (number < static_cast<std::uint32_t>(size)) return static_cast<int>(number);
  refuse(codes::invalid, "{} is rank {}, but the ranks are 0 to {}.", role, number, size - 1);
}

std::shared_ptr<AclStream> Comm::checked_stream(aclrtStream handle) const {
  std::shared_ptr<AclStream> stream = find_stream(handle);
  if (!stream) return nullptr;
  if (&stream->device->backend != &backend) {
    refuse(codes::unusable,
           "the stream and the communicator were made under different SHOAL_DEVICE.");
  }
  if (chip != nullptr && device != DeviceBackend::host && stream->device->id != device) {
    refuse(codes::unusable,
           "the stream is on device {}. {}, which SHOAL_SOC names, needs it on the communicator's, "
           "{}.",
           stream->device->id, chip->name, device);
  }
  return stream;
}

// A program that has stopped waiting for a call is cleaning up, and must not be made to wait again.
void Comm::close() const {
  constexpr Seconds grace_after_timeout{2};
  const bool has_given_up = std::ranges::any_of(
      AclStream::all(), [&](const auto& each) { return each->has_given_up_on(*comm_backend); });
  comm_backend->close(has_given_up ? grace_after_timeout : Seconds::max());
  release_freed_memory();
}

}  // namespace shoal::ascend

using namespace shoal::ascend;

void(HcclCommConfigInit)(HcclCommConfig* config) {
  if (config == nullptr) return;
  // Clients that declare the structure themselves end it here, and we read nothing later.
  const ConfigHeader header{offsetof(HcclCommConfig, hcclSymWinMaxMemSizePerRank),
                            HCCL_COMM_CONFIG_MAGIC_WORD, 1, 0};
  std::memset(config, 0, header.size);
  std::memcpy(config->reserved, &header, sizeof header);
  config->hcclBufferSize = config->hcclDeterministic = unset;
  config->hcclRdmaTrafficClass = config->hcclRdmaServiceLevel = unset;
}

HcclResult HcclGetRootInfo(HcclRootInfo* rootInfo) {
  return hccl_call(__func__, [&] {
    require(rootInfo, "rootInfo") = {};
    const auto root = with_hccl_names([] { return shoal::make_root_info(hccl_options()); });
    std::memcpy(rootInfo->internal, &root, sizeof root);
  });
}

HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                                HcclComm* comm) {
  return hccl_call(__func__, [&] { join_by_root_info(nRanks, rootInfo, rank, {}, comm); });
}

HcclResult HcclCommInitRootInfoConfig(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                                      const HcclCommConfig* config, HcclComm* comm) {
  return hccl_call(__func__,
                   [&] { join_by_root_info(nRanks, rootInfo, rank, read_config(config), comm); });
}

HcclResult HcclCommInitClusterInfo(const char* clusterInfo, uint32_t rank, HcclComm* comm) {
  return hccl_call(__func__, [&] { join_by_table(clusterInfo, rank, {}, comm); });
}

HcclResult HcclCommInitClusterInfoConfig(const char* clusterInfo, uint32_t rank,
                                         HcclCommConfig* config, HcclComm* comm) {
  return hccl_call(__func__, [&] { join_by_table(clusterInfo, rank, read_config(config), comm); });
}

HcclResult HcclCommInitAll(uint32_t ndev, int32_t* devices, HcclComm* comms) {
  return hccl_call(__func__, [&] {
    require(devices, "devices");
    require(comms, "comms");
    if (const auto max = static_cast<uint32_t>(device_count()); ndev == 0 || ndev > max) {
      refuse(codes::invalid, "ndev is {}, but must be from 1 to {}; SHOAL_DEVICE_COUNT gives more.",
             ndev, max);
    }
    make_all({devices, ndev}, comms);
  });
}

HcclResult HcclCreateSubCommConfig(HcclComm* comm, uint32_t rankNum, uint32_t* rankIds,
                                   uint64_t subCommId, uint32_t subCommRankId,
                                   HcclCommConfig* config, HcclComm* subComm) {
  return hccl_call(__func__, [&] {
    require(rankIds, "rankIds");
    require(subComm, "subComm");
    const auto parent = object_of<Comm>(require(comm, "comm"));
    if (rankNum > static_cast<uint32_t>(parent->size)) {
      refuse(codes::invalid, "rankNum is {}, but the parent has {} ranks.", rankNum, parent->size);
    }
    *subComm = make_sub(*parent, {rankIds, rankNum}, subCommId, subCommRankId, read_config(config));
  });
}

HcclResult HcclCommDestroy(HcclComm comm) {
  return hccl_call(__func__, [&] { remove_object<Comm>(comm)->close(); });
}

HcclResult HcclGetRankSize(HcclComm comm, uint32_t* rankSize) {
  return hccl_call(__func__, [&] { require(rankSize, "rankSize") = object_of<Comm>(comm)->size; });
}

HcclResult HcclGetRankId(HcclComm comm, uint32_t* rank) {
  return hccl_call(__func__, [&] { require(rank, "rank") = object_of<Comm>(comm)->rank; });
}

HcclResult HcclGetCommName(HcclComm comm, char* commName) {
  return hccl_call(__func__, [&] {
    const auto found = object_of<Comm>(comm);
    std::memcpy(&require(commName, "commName"), found->name.c_str(), found->name.size() + 1);
  });
}

HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult* asyncError) {
  const char* const function = __func__;
  return hccl_call(function, [&] {
    require(asyncError, "asyncError");
    const std::exception_ptr error = object_of<Comm>(comm)->comm_backend->error();
    *asyncError = hccl_call(function, [&] {
      if (error) std::rethrow_exception(error);
    });
  });
}

HcclResult HcclSetConfig(HcclConfig config, HcclConfigValue configValue) {
  return hccl_call(__func__, [&] {
    check_enum(config, HCCL_DETERMINISTIC, "HcclConfig");
    set_deterministic(is_deterministic(configValue.value));
  });
}

uint32_t HcclGetCommConfigCapability() { return config_capability; }
