shoal_layer(
  SOURCES communicator.cpp init.cpp measure.cpp comm_impl.cpp memory.cpp roster.cpp shrink.cpp
          start.cpp status.cpp stream.cpp subgroups.cpp survivors.cpp
  USES shoal_bootstrap shoal_engine shoal_rank_table)
