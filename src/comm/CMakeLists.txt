shoal_layer(
  SOURCES comm_impl.cpp communicator.cpp init.cpp measure.cpp memory.cpp peer_table.cpp shrink.cpp
          startup.cpp status.cpp status_json.cpp status_text.cpp stream.cpp stream_queue.cpp
          subgroups.cpp
  USES shoal_bootstrap shoal_engine shoal_rank_table)
target_link_libraries(shoal_comm PRIVATE nlohmann_json::nlohmann_json)
