#include "bootstrap/user_secret.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <sstream>
#include <system_error>
#include <vector>

#include "base/authentication.hpp"
#include "base/fail.hpp"
#include "base/log.hpp"
#include "base/process.hpp"
#include "support/descriptor.hpp"

namespace shoal::detail {
namespace {

constexpr std::string_view secret_heading = "shoal-secret";
constexpr std::string_view secret_format = "1";
constexpr std::size_t min_secret_bytes = 16;
constexpr std::size_t max_secret_file_bytes = 4096;

[[noreturn]] void refuse_secret(ErrorCode code, const std::string& path, std::string_view problem) {
  fail(code,
       "init: a job that spans hosts needs a secret, but {} {}. Mend that, or set SHOAL_TOKEN to "
       "a secret, the same on every rank.",
       path, problem);
}

[[noreturn]] void fail_on_secret(const std::string& path, std::string_view action) {
  refuse_secret(ErrorCode::system, path,
                fmt::format("cannot be {}: {}", action, std::generic_category().message(errno)));
}

std::string home_folder() {
  if (auto home = environment("HOME")) return *home;
  std::vector<char> buffer(16384);
  passwd entry{};
  passwd* found = nullptr;
  getpwuid_r(geteuid(), &entry, buffer.data(), buffer.size(), &found);
  if (found == nullptr) refuse_secret(ErrorCode::system, "HOME", "is not set");
  return entry.pw_dir;
}

// The file appears atomically, and only if there is none, so ranks that race all read the same one.
void create_secret(const std::string& folder, const std::string& path) {
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) fail_on_secret(path, "made");
  std::string text = fmt::format("{} {}\n", secret_heading, secret_format);
  for (const std::byte each : make_nonce()) text += fmt::format("{:02x}", static_cast<int>(each));
  text += '\n';
  std::string draft = path + "-XXXXXX";
  const Descriptor file(mkostemp(draft.data(), O_CLOEXEC));
  if (!file) fail_on_secret(path, "made");
  const bool written =
      write(file.get(), text.data(), text.size()) == std::ssize(text) && fsync(file.get()) == 0;
  // NFS supports only link, and some other file systems support only RENAME_NOREPLACE.
  const bool exists = written && (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST ||
                                  renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, path.c_str(),
                                            RENAME_NOREPLACE) == 0 ||
                                  errno == EEXIST);
  const int reason = errno;
  unlink(draft.c_str());
  errno = reason;
  if (!exists) fail_on_secret(path, "made");
}

void keep_private(const Descriptor& file, const std::string& path) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) fail_on_secret(path, "read");
  if (!S_ISREG(status.st_mode)) refuse_secret(ErrorCode::invalid_argument, path, "is not a file");
  if (status.st_uid != geteuid() && status.st_uid != 0) {
    refuse_secret(ErrorCode::invalid_argument, path, "belongs to another user");
  }
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) == 0) return;
  // A copied file usually gets the default permissions, so fix them and do not fail.
  if (fchmod(file.get(), S_IRUSR | S_IWUSR) != 0) fail_on_secret(path, "made private (mode 600)");
  warn(
      fmt::format("{} was open to other users, and has been made private. If one of them may "
                  "have read it, delete it in every host.",
                  path));
}

// Ignores spacing, line ends and comments. A secret that is written by hand needs no heading.
std::string parse_secret(std::string_view text, const std::string& path) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  std::vector<std::string> words;
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream rest(line);
    for (std::string word; rest >> word && !word.starts_with('#');) words.push_back(word);
  }
  const bool has_heading = words.size() >= 2 && words[0] == secret_heading;
  if (has_heading && words[1] != secret_format) {
    refuse_secret(ErrorCode::invalid_argument, path,
                  fmt::format("has another format than {}, which this version of Shoal reads",
                              secret_format));
  }
  std::string secret;
  for (std::size_t i = has_heading ? 2 : 0; i < words.size(); ++i) secret += words[i];
  if (secret.size() < min_secret_bytes) {
    refuse_secret(ErrorCode::invalid_argument, path,
                  fmt::format("holds fewer than {} characters of one (a deleted file is made anew)",
                              min_secret_bytes));
  }
  return secret;
}

}  // namespace

std::string user_secret() {
  const std::string folder = home_folder() + "/.shoal";
  const std::string path = folder + "/secret";
  const auto open_it = [&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); };
  int number = open_it();
  if (number < 0 && errno == ENOENT) {
    create_secret(folder, path);
    number = open_it();
  }
  if (number < 0) fail_on_secret(path, "read");
  const Descriptor file(number);
  keep_private(file, path);
  std::string text(max_secret_file_bytes + 1, '\0');
  const ssize_t bytes = read(file.get(), text.data(), text.size());
  if (bytes < 0) fail_on_secret(path, "read");
  if (bytes == std::ssize(text)) {
    refuse_secret(ErrorCode::invalid_argument, path,
                  fmt::format("is longer than {} bytes", max_secret_file_bytes));
  }
  text.resize(bytes);
  return parse_secret(text, path);
}

std::string encryption_secret() {
  const std::optional<std::string> token = environment("SHOAL_TOKEN");
  if (!token) return user_secret();
  if (token->size() >= min_secret_bytes) return *token;
  fail(ErrorCode::invalid_argument,
       "init: SHOAL_ENCRYPT=1 needs a secret that nobody can guess, but SHOAL_TOKEN has fewer than "
       "{} characters. Make one with `openssl rand -hex 32`.",
       min_secret_bytes);
}

}  // namespace shoal::detail
