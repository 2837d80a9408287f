shoal_layer(SOURCES cost.cpp explain.cpp picture.cpp selector.cpp USES shoal_algorithms)
