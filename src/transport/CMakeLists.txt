shoal_layer(
  SOURCES signature.cpp shm/arena.cpp shm/directory.cpp shm/heap.cpp shm/lane.cpp shm/mailbox.cpp
          shm/region.cpp shm/segment.cpp shm/station.cpp
  USES shoal_base)
