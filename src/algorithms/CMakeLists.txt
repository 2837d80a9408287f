shoal_layer(SOURCES hierarchical.cpp mesh.cpp nhr.cpp preference.cpp registry.cpp rhd.cpp ring.cpp
            USES shoal_schedule)
