shoal_layer(SOURCES chain.cpp hierarchical.cpp leaders.cpp mesh.cpp nhr.cpp pipeline.cpp
                    preference.cpp registry.cpp rhd.cpp ring.cpp tree.cpp
            USES shoal_schedule)
