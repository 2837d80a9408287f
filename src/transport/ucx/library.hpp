// UCX's functions, found at run time so that libshoal does not depend on them.
#pragma once

#include <ucp/api/ucp.h>

#include <string_view>

namespace shoal::detail::ucx {

class Ucp {
 public:
  // Loads the library on first use, for good.
  static const Ucp& get();
  // Reports a failure as "UCX cannot <action>: <reason>".
  void check(ucs_status_t status, std::string_view action) const;

 private:
  struct Symbol {
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
    void* address;
  };

  Ucp();
  Symbol find(const char* name) const;

  void* library_;
  decltype(&ucs_status_string) status_string_ = find("ucs_status_string");

 public:
  decltype(&ucp_config_read) config_read = find("ucp_config_read");
  decltype(&ucp_config_modify) config_modify = find("ucp_config_modify");
  decltype(&ucp_config_release) config_release = find("ucp_config_release");
  decltype(&ucp_init_version) init_version = find("ucp_init_version");
  decltype(&ucp_cleanup) cleanup = find("ucp_cleanup");
  decltype(&ucp_worker_create) worker_create = find("ucp_worker_create");
  decltype(&ucp_worker_destroy) worker_destroy = find("ucp_worker_destroy");
  decltype(&ucp_worker_progress) worker_progress = find("ucp_worker_progress");
  decltype(&ucp_worker_get_efd) worker_get_efd = find("ucp_worker_get_efd");
  decltype(&ucp_worker_arm) worker_arm = find("ucp_worker_arm");
  decltype(&ucp_worker_set_am_recv_handler) set_am_handler = find("ucp_worker_set_am_recv_handler");
  decltype(&ucp_worker_get_address) worker_get_address = find("ucp_worker_get_address");
  decltype(&ucp_worker_release_address) worker_release_address = find("ucp_worker_release_address");
  decltype(&ucp_ep_create) ep_create = find("ucp_ep_create");
  decltype(&ucp_ep_close_nbx) ep_close_nbx = find("ucp_ep_close_nbx");
  decltype(&ucp_ep_flush_nbx) ep_flush_nbx = find("ucp_ep_flush_nbx");
  decltype(&ucp_am_send_nbx) am_send_nbx = find("ucp_am_send_nbx");
  decltype(&ucp_am_recv_data_nbx) am_recv_data_nbx = find("ucp_am_recv_data_nbx");
  decltype(&ucp_am_data_release) am_data_release = find("ucp_am_data_release");
  decltype(&ucp_request_free) request_free = find("ucp_request_free");
};

}  // namespace shoal::detail::ucx
