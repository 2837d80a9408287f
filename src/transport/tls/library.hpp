// OpenSSL's functions, found at run time so that libshoal does not depend on them. If the process
// has libssl.so.3 already, Shoal shares it.
#pragma once

#include <openssl/err.h>
#include <openssl/ssl.h>

namespace shoal::detail::tls {

// Every call into OpenSSL is made while one of these exists. `fork` and OpenSSL's clean-up at exit
// wait for them, so that no child inherits a held lock, and nothing is freed under another thread.
// Hold one briefly, and take no lock under it, nor a second one.
class LibraryUse {
 public:
  LibraryUse();
  LibraryUse(const LibraryUse&) = delete;
  LibraryUse& operator=(const LibraryUse&) = delete;
  ~LibraryUse();

  // False once OpenSSL has cleaned up. Then nothing of it may be called.
  explicit operator bool() const { return is_allowed_; }

 private:
  bool is_allowed_;
};

class OpenSsl {
 public:
  // Loads the library on first use, for good.
  static const OpenSsl& get();
  static bool has_cleaned_up();

 private:
  struct Symbol {
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
    void* address;
  };

  OpenSsl();
  Symbol find(const char* name) const;

  void* library_;
  decltype(&OPENSSL_init_ssl) init_ = find("OPENSSL_init_ssl");
  decltype(&OPENSSL_atexit) before_clean_up_ = find("OPENSSL_atexit");

 public:
  decltype(&ERR_clear_error) clear_errors = find("ERR_clear_error");
  decltype(&ERR_peek_error) first_error = find("ERR_peek_error");
  decltype(&ERR_error_string_n) error_string = find("ERR_error_string_n");
  decltype(&BIO_meth_new) method_new = find("BIO_meth_new");
  decltype(&BIO_meth_free) method_free = find("BIO_meth_free");
  decltype(&BIO_meth_set_read) method_set_read = find("BIO_meth_set_read");
  decltype(&BIO_meth_set_write) method_set_write = find("BIO_meth_set_write");
  decltype(&BIO_meth_set_ctrl) method_set_ctrl = find("BIO_meth_set_ctrl");
  decltype(&BIO_new) bio_new = find("BIO_new");
  decltype(&BIO_set_data) bio_set_data = find("BIO_set_data");
  decltype(&BIO_get_data) bio_get_data = find("BIO_get_data");
  decltype(&BIO_set_flags) bio_set_flags = find("BIO_set_flags");
  decltype(&BIO_clear_flags) bio_clear_flags = find("BIO_clear_flags");
  decltype(&TLS_method) tls_method = find("TLS_method");
  decltype(&SSL_CTX_new) context_new = find("SSL_CTX_new");
  decltype(&SSL_CTX_free) context_free = find("SSL_CTX_free");
  decltype(&SSL_CTX_ctrl) context_ctrl = find("SSL_CTX_ctrl");
  decltype(&SSL_CTX_set_options) set_options = find("SSL_CTX_set_options");
  decltype(&SSL_CTX_clear_options) clear_options = find("SSL_CTX_clear_options");
  decltype(&SSL_CTX_set_ciphersuites) set_ciphersuites = find("SSL_CTX_set_ciphersuites");
  decltype(&SSL_CTX_set_num_tickets) set_num_tickets = find("SSL_CTX_set_num_tickets");
  decltype(&SSL_CTX_set_block_padding) set_padding = find("SSL_CTX_set_block_padding");
  decltype(&SSL_CTX_set_psk_client_callback) set_client_key =
      find("SSL_CTX_set_psk_client_callback");
  decltype(&SSL_CTX_set_psk_server_callback) set_server_key =
      find("SSL_CTX_set_psk_server_callback");
  decltype(&SSL_new) ssl_new = find("SSL_new");
  decltype(&SSL_free) ssl_free = find("SSL_free");
  decltype(&SSL_set_bio) set_bio = find("SSL_set_bio");
  decltype(&SSL_get_rbio) get_bio = find("SSL_get_rbio");
  decltype(&SSL_connect) connect = find("SSL_connect");
  decltype(&SSL_accept) accept = find("SSL_accept");
  decltype(&SSL_session_reused) has_used_shared_key = find("SSL_session_reused");
  decltype(&SSL_key_update) key_update = find("SSL_key_update");
  decltype(&SSL_read_ex) read = find("SSL_read_ex");
  decltype(&SSL_write_ex) write = find("SSL_write_ex");
  decltype(&SSL_pending) pending = find("SSL_pending");
};

}  // namespace shoal::detail::tls
