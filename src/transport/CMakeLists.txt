# Only UCX's headers are needed here, since the library is loaded at run time.
find_path(SHOAL_UCX_INCLUDE_DIR ucp/api/ucp.h NO_SYSTEM_ENVIRONMENT_PATH)
if(SHOAL_UCX_INCLUDE_DIR)
  set(ucx ucx/channel_state.cpp ucx/channel_table.cpp ucx/context.cpp ucx/library.cpp ucx/links.cpp
          ucx/transport.cpp ucx/worker.cpp)
  include_directories(SYSTEM ${SHOAL_UCX_INCLUDE_DIR})
else()
  set(ucx ucx/absent.cpp)
endif()

# The same holds for OpenSSL, in which this header came with version 3.
find_path(SHOAL_OPENSSL_INCLUDE_DIR openssl/core.h NO_SYSTEM_ENVIRONMENT_PATH)
if(SHOAL_OPENSSL_INCLUDE_DIR)
  set(tls tls/backend.cpp tls/library.cpp tls/session.cpp tls/stream.cpp)
  include_directories(SYSTEM ${SHOAL_OPENSSL_INCLUDE_DIR})
else()
  set(tls tls/absent.cpp)
endif()

shoal_layer(
  SOURCES channel_set.cpp group_transport.cpp wait_timer.cpp
          channels/channel_table.cpp channels/send_buffers.cpp
          channels/shm_channels.cpp channels/zero_copy.cpp
          net/acceptor.cpp net/connection_manager.cpp net/connection_poller.cpp
          net/frame.cpp net/frame_stream.cpp net/graceful_shutdown.cpp
          net/handshake.cpp net/liveness.cpp net/net_progress_thread.cpp net/net_status.cpp
          net/net_transport.cpp net/recv_buffer.cpp net/retired_groups.cpp net/status_relay.cpp
          net/status_snapshot.cpp
          shm/allocator.cpp shm/arena.cpp shm/directory.cpp shm/heap.cpp shm/heap_snapshot.cpp
          shm/rank_report.cpp shm/region.cpp shm/segment.cpp
          tcp/backend.cpp tcp/channel.cpp tcp/transport.cpp
          ${tls} ${ucx}
  USES shoal_call shoal_settings ${CMAKE_DL_LIBS})
