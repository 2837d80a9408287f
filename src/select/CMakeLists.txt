shoal_layer(SOURCES cost.cpp selector.cpp USES shoal_algorithms)
