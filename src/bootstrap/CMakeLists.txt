shoal_layer(SOURCES door.cpp host.cpp interfaces.cpp launcher.cpp meeting.cpp packet.cpp socket.cpp
                    token.cpp
            USES shoal_base)
