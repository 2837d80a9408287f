shoal_layer(SOURCES cost.cpp explain.cpp lane_cost.cpp picture.cpp selector.cpp USES shoal_algorithms)
