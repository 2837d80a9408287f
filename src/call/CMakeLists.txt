shoal_layer(SOURCES checked_call.cpp extents.cpp signature.cpp USES shoal_algorithms shoal_fused)
