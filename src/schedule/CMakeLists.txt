shoal_layer(SOURCES schedule.cpp USES shoal_base)
