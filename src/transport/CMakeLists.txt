# Only UCX's headers are needed here, since the library is loaded at run time.
find_path(SHOAL_UCX_INCLUDE_DIR ucp/api/ucp.h NO_SYSTEM_ENVIRONMENT_PATH)
if(SHOAL_UCX_INCLUDE_DIR)
  set(ucx ucx/backend.cpp ucx/flow.cpp ucx/library.cpp ucx/worker.cpp)
  include_directories(SYSTEM ${SHOAL_UCX_INCLUDE_DIR})
else()
  set(ucx ucx/absent.cpp)
endif()

shoal_layer(
  SOURCES  net/backend.cpp net/connection.cpp net/departure.cpp net/net_transport.cpp
          net/frame.cpp net/handshake.cpp net/line.cpp net/liveness.cpp net/retired_groups.cpp
          net/parcel.cpp net/report.cpp net/switchboard.cpp net/tcp.cpp net/watcher.cpp
          shm/arena.cpp shm/directory.cpp shm/heap.cpp channel_set.cpp group_transport.cpp
          shm/region.cpp shm/segment.cpp shm/snapshot.cpp shm/allocator.cpp ${ucx}
  USES shoal_call shoal_settings ${CMAKE_DL_LIBS})
