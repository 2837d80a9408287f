shoal_layer(
  SOURCES communicator.cpp init.cpp membership.cpp memory.cpp status.cpp stream.cpp subgroups.cpp
  USES shoal_bootstrap shoal_engine shoal_rank_table)
