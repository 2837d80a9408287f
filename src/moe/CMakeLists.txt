shoal_layer(SOURCES agreement.cpp checks.cpp combine.cpp dispatch.cpp flow.cpp messages.cpp moe_runner.cpp
                    relay_tree.cpp route.cpp routing_table.cpp
            USES shoal_fused shoal_schedule)
