shoal_layer(SOURCES settings.cpp USES shoal_algorithms)
