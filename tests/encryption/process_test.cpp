// Shoal shares OpenSSL with the program that it runs in, through its forks and to its exit.
#include <dlfcn.h>

#include <cstdlib>
#include <optional>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

void use_tls() {
  setenv("SHOAL_TRANSPORT", "tcp", 1);
  setenv("SHOAL_ENCRYPT", "1", 1);
  setenv("SHOAL_TOKEN", "a token that is long enough", 1);
}

template <class Function>
Function* openssl(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libssl.so.3", RTLD_NOW), name));
}

void check_all_reduce(const Communicator& world) {
  run_case(world, {.count = 100'003, .floats = Floats::exact});
}

TEST(OpenSsl, IsLoadedOnlyOnRequest) {
  isolated([] {
    use_tls();
    for (const int encrypts : {0, 1}) {
      set_variable("SHOAL_ENCRYPT", encrypts);
      on_threads(2, check_all_reduce);
      EXPECT_EQ(dlopen("libssl.so.3", RTLD_NOW | RTLD_NOLOAD) != nullptr, encrypts == 1);
    }
  });
}

TEST(OpenSsl, ErrorsOfTheProgramsOwnDoNotFailACall) {
  isolated([] {
    use_tls();
    on_threads(2, [](const Communicator& world) {
      const auto first_error = openssl<unsigned long()>("ERR_peek_error");
      check_all_reduce(world);
      EXPECT_EQ(first_error(), 0U);
      openssl<void*(const char*, const char*)>("BIO_new_file")("/proc/absent", "r");
      ASSERT_NE(first_error(), 0U);
      check_all_reduce(world);
    });
  });
}

// OpenSSL's exit handler is newer than Shoal's first one, and than the communicator's destructor.
TEST(OpenSsl, ThatTheProgramInitialisedCleansUpOnlyAfterTheRankHasLeft) {
  Job(2, [told = Latch()](const Job::Self& self) {
    static const Latch peer_is_told = told;
    static std::optional<Communicator> world;
    init_all(1);
    openssl<int(std::uint64_t, void*)>("OPENSSL_init_ssl")(0, nullptr);
    openssl<int(void (*)())>("OPENSSL_atexit")([] { peer_is_told.wait(); });
    use_tls();
    world = self.join({.timeout = 10s});
    check_all_reduce(*world);
    if (self.rank == 0) return;
    EXPECT_TRUE(throws([&] { world->barrier(); }, ErrorCode::peer_left, {"rank 0 left"}));
    told.arrive();
  }).finish();
}

TEST(OpenSsl, ServesAChildThatIsForkedDuringTraffic) {
  Job(2, [](const Job::Self& self) {
    use_tls();
    const Communicator world = self.join({.timeout = 20s});
    std::vector<int> data(mib, 1);
    for (int turn = 1; turn <= 3; ++turn) {
      const Handle work = world.async().all_reduce(data, data);
      if (self.rank == 0) isolated([] { on_threads(2, check_all_reduce); });
      work.wait();
      EXPECT_TRUE(data == std::vector<int>(mib, 1 << turn));
    }
  }).finish();
}

}  // namespace
}  // namespace shoal::test
