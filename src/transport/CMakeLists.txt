shoal_layer(
  SOURCES signature.cpp net/carrier.cpp net/connection.cpp net/exchange.cpp net/frame.cpp
          net/parcel.cpp net/report.cpp net/switchboard.cpp net/tcp.cpp net/watcher.cpp
          shm/arena.cpp shm/directory.cpp shm/heap.cpp lane.cpp mailbox.cpp
          shm/region.cpp shm/segment.cpp shm/station.cpp
  USES shoal_base)
