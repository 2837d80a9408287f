shoal_layer(SOURCES chunks.cpp cost.cpp explain.cpp levels.cpp network_chunks.cpp picture.cpp
                    profile.cpp samples.cpp selector.cpp topology.cpp
            USES shoal_settings)
# Only some processors fuse a multiply with an add, and ranks must make the same choices.
target_compile_options(shoal_select PRIVATE -ffp-contract=off)
