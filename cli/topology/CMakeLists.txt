target_sources(shoal_cli PRIVATE topology.cpp)
