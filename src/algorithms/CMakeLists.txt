shoal_layer(SOURCES mesh.cpp nhr.cpp registry.cpp rhd.cpp ring.cpp USES shoal_schedule)
